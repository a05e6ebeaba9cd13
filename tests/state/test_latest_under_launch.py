"""`latest` in a job: any processes may call it, and together they verify a checkpoint once."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import paddle
import paddle.distributed as dist
import pytest

import paddle_ucx as ucx
from paddle_ucx.distributed import shared_work
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import verification
from paddle_ucx.storage.board import HostBoard
from tests.launching import runs_on
from tests.processes import launch
from tests.state.jobs import flip_bit
from tests.state.layouts import DATA_PARALLEL, job
from tests.state.reads import counting

RANK, SIZE = dist.get_rank(), 20_000_000
CALL = "import sys, paddle_ucx as ucx; print(ucx.latest(sys.argv[1]).name)"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "RANGE_BYTES", 1 << 20)  # for several tasks
    for step in 1, 2:
        ucx.save(tmp_path / f"checkpoint-{step}", {"w": paddle.ones([SIZE // 4])})
    return tmp_path


def together():
    current_coordinator().barrier("test")


def damage(folder):
    current_coordinator().run_on_rank0("test", lambda: flip_bit(max(folder.glob("model-*")), 8_000_000))


@runs_on(job("data", ranks=4))
def test_the_ranks_read_it_once_and_a_later_call_sees_damage(run, caplog):
    for _ in range(2):
        with counting() as reads:
            assert ucx.latest(run) == run / "checkpoint-2"
        assert SIZE < sum(reads.by_rank()) < 1.1 * SIZE
    damage(run / "checkpoint-2")
    assert ucx.latest(run) == run / "checkpoint-1"
    assert "does not match its checksum" in caplog.text


@runs_on(DATA_PARALLEL)
def test_ranks_call_it_alone_and_at_any_time(run):
    for caller, times, expected in (1, SIZE, 2), (0, 0, 2), (1, SIZE, 2):
        with counting() as reads:
            assert caller != RANK or ucx.latest(run).name == f"checkpoint-{expected}"
        assert times < sum(reads.by_rank()) < times + 0.1 * SIZE
    damage(run / "checkpoint-2")
    assert RANK or ucx.latest(run).name == "checkpoint-1"
    ucx.save(run / "checkpoint-3", {"w": paddle.ones([1])})
    assert not RANK or ucx.latest(run).name == "checkpoint-3"


@runs_on(DATA_PARALLEL)
def test_a_caller_that_dies_is_replaced(run, monkeypatch):
    monkeypatch.setattr(shared_work, "TASK_SECONDS", 0.2)
    if RANK:
        if not (child := os.fork()):
            verification.check_ranges = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            try:
                ucx.latest(run)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    together()
    with counting() as reads:
        assert ucx.latest(run) == run / "checkpoint-2"
    assert sum(reads.by_rank()) > SIZE


@runs_on(DATA_PARALLEL)
def test_storage_that_fails_for_one_caller_is_its_error_alone(run, monkeypatch):
    def refuse(*_):
        raise ucx.errors.UnavailableError("disk", "it has failed", "Check it")

    if RANK:
        monkeypatch.setattr(verification, "check_ranges", refuse)
        with pytest.raises(ucx.CheckpointError, match="it has failed"):
            ucx.latest(run)
    together()
    assert RANK or ucx.latest(run) == run / "checkpoint-2"


@runs_on(slow=[DATA_PARALLEL])
@pytest.mark.parametrize("on_this_host", ["2", "1"])
def test_a_child_with_the_variables_of_launch_is_no_rank(run, on_this_host):
    if RANK:
        env = os.environ | {"PADDLE_LOCAL_SIZE": on_this_host}
        done = subprocess.run([sys.executable, "-c", CALL, run], env=env, capture_output=True, timeout=90)
        assert done.stdout == b"checkpoint-2\n", done.stderr.decode()
    together()


def before_init(folder):
    """The ranks have no store yet."""
    with counting() as reads:
        assert ucx.latest(folder) == folder / "checkpoint-1"
    dist.init_parallel_env()
    assert SIZE < sum(reads.by_rank()) < 1.1 * SIZE


@pytest.mark.slow
def test_before_the_ranks_have_met_those_of_a_host_share_it(tmp_path):
    ucx.save(tmp_path / "run" / "checkpoint-1", {"w": paddle.ones([SIZE // 4])})
    (script := tmp_path / "job.py").write_text(
        f"import sys, pathlib, {__name__} as tests; tests.before_init(pathlib.Path(sys.argv[1]))"
    )
    launch(script, tmp_path / "run", logs=tmp_path / "logs", env={"TMPDIR": str(tmp_path)}, launcher=True)


def test_processes_of_a_host_share_work_and_wake_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(shared_work, "TASK_SECONDS", 1000)
    done, is_waiting = [], threading.Event()

    class Noting(HostBoard):
        def get(self, key, seconds):
            is_waiting.set()
            return super().get(key, seconds)

    def task(number):
        assert number or is_waiting.wait(20)
        done.append(number)
        return number

    tasks = [partial(task, number) for number in range(10)]
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(shared_work.once, Noting("job"), "key", tasks, may_reuse=False) for _ in "ab"]
    assert [call.result() for call in calls] == [45, 45]
    assert sorted(done) == list(range(10))
