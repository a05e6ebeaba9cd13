import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.processes import ROOT

SHARED_MEMORY = Path("/dev/shm")


def run_rank(scenario):
    """Its status. The children share its output, so that ends only when all of them have."""
    command = [sys.executable, "-m", "tests.util.signalled_rank", scenario]
    earlier = set(SHARED_MEMORY.iterdir())  # which may be of processes with the same ids
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as rank:
        try:
            children, errors = rank.communicate(timeout=90)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
            raise
    assert "Traceback" not in errors, errors
    pids = [rank.pid, *children.split()]
    assert {file for pid in pids for file in SHARED_MEMORY.glob(f"paddle_{pid}_*")} <= earlier
    return rank.returncode


def test_workers_survive_a_preemption_and_end_with_the_script():
    assert run_rank("loaders") == 0


def test_children_survive_from_their_start_and_heed_their_parent():
    assert run_rank("other_children") == 0


def test_an_exit_while_workers_start_does_not_hang():
    assert run_rank("exit_while_starting") == 143


def test_children_end_when_the_rank_is_killed():
    assert run_rank("killed") == -signal.SIGKILL
