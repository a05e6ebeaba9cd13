from pathlib import Path

import pytest

from tests.distributed import lost_ranks
from tests.processes import launch

THREADS = "main", "background"
CASES = {
    "dead_before_the_first_call": ([0, 2], "rank 1 has ended"),
    "dead_while_writing": ([0, 1], "rank 2 has ended"),
    "dead_while_rank0_is_stuck": ([1], "rank 2 has ended"),
    "rank0_dead_before_the_first_call": ([1, 2], "rank 0 has ended"),
    "rank0_dead_while_writing": ([1, 2], "rank 0 has ended"),
    "rank0_frozen": ([1, 2], "rank 0 is frozen"),
    "late": ([2], "rank 1 has not answered"),
}
# Each case takes seconds to be noticed, so only one of its two threads is not slow.
RUNS = [
    pytest.param(case, thread, marks=[pytest.mark.slow] * (thread != THREADS[number % 2]))
    for number, case in enumerate(CASES)
    for thread in THREADS
]


@pytest.mark.parametrize(("case", "thread"), RUNS)
def test_the_others_name_the_rank_at_fault(tmp_path, case, thread):
    survivors, cause = CASES[case]
    for outcome in lost_ranks.outcomes(getattr(lost_ranks, case), thread, tmp_path, survivors):
        assert outcome.startswith(cause)
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("thread", ["background", pytest.param("main", marks=pytest.mark.slow)])
def test_a_slow_disk_is_no_failure(tmp_path, thread):
    assert lost_ranks.outcomes(lost_ranks.slow_disk, thread, tmp_path, [0, 1, 2]) == ["saved"] * 3


def test_ranks_exit_with_0_whenever_the_others_hang_up(tmp_path):
    launch(Path(__file__).with_name("exiting_ranks.py"), tmp_path, logs=tmp_path / "logs", launcher=True)
    assert (tmp_path / "at exit" / "ucx_manifest.json").exists()
