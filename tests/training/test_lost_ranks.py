import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.processes import ROOT, environment, free_port, launch

HERE = ROOT / "tests" / "training"


def start_rank(stack, rank, ends, master, folder, case, interface="lo", prefix=()):
    job = {
        "PADDLE_TRAINERS_NUM": str(len(ends)),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(ends),
        "PADDLE_MASTER": master,
    }
    job |= {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": interface,
        "PADDLE_CURRENT_ENDPOINT": ends[rank],
    }
    job |= dict.fromkeys(["PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE"], str(rank))
    command = [*prefix, sys.executable, HERE / "lost_ranks.py", folder, case]
    process = stack.enter_context(
        subprocess.Popen(command, env=environment(job), stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    return process


def last_lines(tmp_path, case, survivors):
    master, *ends = (f"127.0.0.1:{free_port()}" for _ in range(4))
    with ExitStack() as stack:
        ranks = [start_rank(stack, rank, ends, master, tmp_path, case) for rank in range(3)]
        lines = [ranks[rank].communicate(timeout=150)[0].splitlines()[-1] for rank in survivors]
        assert [ranks[rank].returncode for rank in survivors] == [0] * len(survivors)
    return lines


@pytest.mark.parametrize(
    ("case", "survivors", "cause"),
    [
        ("dead before the first call", [0, 2], "rank 1 has ended"),
        ("dead while writing", [0, 1], "rank 2 has ended"),
        ("dead while rank 0 is stuck", [1], "rank 2 has ended"),
        ("rank 0 dead", [1, 2], "rank 0 has ended"),
        ("rank 0 frozen", [1, 2], "rank 0 is frozen"),
        ("late", [1], "rank 2 has not answered"),
    ],
)
def test_the_others_name_the_rank_at_fault(tmp_path, case, survivors, cause):
    for line in last_lines(tmp_path, case, survivors):
        assert int(re.fullmatch(rf"after (\d+) s: {cause}.*", line)[1]) < 30
    assert not (tmp_path / "c").exists()


def test_a_slow_disk_is_no_failure(tmp_path):
    assert last_lines(tmp_path, "slow disk", [0, 1, 2]) == ["saved"] * 3


def test_ranks_exit_with_0_whenever_the_others_hang_up(tmp_path):
    launch(HERE / "exiting_ranks.py", tmp_path, logs=tmp_path / "logs")
    assert (tmp_path / "at exit" / "ucx_manifest.json").exists()
