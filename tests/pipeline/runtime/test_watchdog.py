"""The watchdog's decisions on a fake clock, and then its process."""

import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from paddle_ucx.pipeline.runtime import watchdog
from paddle_ucx.pipeline.runtime.control_plane import ControlPlane, Timeouts, Topic
from paddle_ucx.pipeline.runtime.watchdog import GRACE_SECONDS, Watchdog, announce_exit
from tests.pipeline.waiting import PATIENCE_SECONDS, connected_pair, wait_until
from tests.processes import environment, launch

STOPPED, CRASHED = "paddle_ucx: The pipeline has stopped: ", "paddle_ucx: Rank 1 has ended abnormally"
FLUSH = Topic("flush")


class TwoRanks:
    """Two ranks and their watchdogs, in this process. The tests look at the first rank's."""

    def __init__(self, clock, in_one_pipeline):
        self._clock, self._between = clock, connected_pair()
        self.ranks, self._watchdogs = [], []
        for rank, end in enumerate(self._between):
            rank_end, watchdog_end = socket.socketpair()
            pipeline = [0, 1] if in_one_pipeline else [rank]
            self.ranks.append(ControlPlane(rank, {rank: rank_end}))
            self._watchdogs.append(Watchdog(rank, pipeline, {rank: watchdog_end, 1 - rank: end}))

    def step(self, rank, *, timeout=999, is_training=True):
        return self.ranks[rank].in_step(Timeouts(timeout), is_training=is_training)

    def step_on_both(self):
        with self.step(0), self.step(1):
            pass

    def end_second(self, *, normally=True):
        if normally:
            announce_exit(self.ranks[1], 1)
        self._flush(1)
        self._between[1].shutdown(socket.SHUT_WR)
        wait_until(lambda: self._watchdogs[0]._disconnected, "the end of the connection")

    def is_killed_within(self, seconds):
        self._flush(0)
        for _ in range(seconds):
            self._clock.now += 1
            if self._watchdogs[0].poll():
                return True
        return False

    def _flush(self, rank):
        self.ranks[rank].send(rank, FLUSH, None)
        self._watchdogs[rank].recv(rank, FLUSH, in_background=True)


@pytest.fixture
def job(request, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.delattr(sys, "last_value", raising=False)  # an earlier test's failure sets it
    return TwoRanks(clock, in_one_pipeline=getattr(request, "param", "neighbor") == "neighbor")


def test_a_rank_without_progress_is_killed_after_the_grace_period(job, capsys):
    with job.step(0, timeout=10):
        assert not job.is_killed_within(10 + GRACE_SECONDS)
        assert capsys.readouterr().err.startswith(f"{STOPPED}rank 0 has been in one pass or call")
        assert job.is_killed_within(10)


def test_progress_restarts_the_timeout(job, capsys):
    with job.step(0, timeout=100):
        assert not job.is_killed_within(99)
        job.ranks[0].check()
        assert not job.is_killed_within(99)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("job", "is_training", "is_needed"),
    [("neighbor", False, True), ("replica", True, True), ("replica", False, False)],
    indirect=["job"],
)
def test_a_peer_that_left_before_the_step_stops_it_if_it_is_needed(job, capsys, is_training, is_needed):
    job.end_second()
    with job.step(0, is_training=is_training):
        assert job.is_killed_within(100) == is_needed
    expected = f"{STOPPED}rank 1 has ended. Rank 0 has not raised that yet.\n"
    assert capsys.readouterr().err == (expected if is_needed else "")


def test_a_neighbor_may_leave_after_its_last_step(job, capsys):
    with job.step(0):
        with job.step(1):
            pass
        job.end_second()
        assert not job.is_killed_within(100)
    assert not capsys.readouterr().err


def test_a_crash_between_steps_is_reported_and_kills_nothing(job, capsys):
    job.step_on_both()
    job.end_second(normally=False)
    assert not job.is_killed_within(100)
    assert capsys.readouterr().err.count(CRASHED) == 1


def test_a_rank_that_has_caught_the_error_is_left_alone_until_it_hangs_at_exit(job, capsys):
    with job.step(0):
        job.ranks[0].fail("no memory")
    assert not job.is_killed_within(100)
    assert not capsys.readouterr().err
    announce_exit(job.ranks[0], 0)
    assert job.is_killed_within(100)
    assert capsys.readouterr().err.startswith(f"{STOPPED}no memory")


# With a short grace period. These ranks are either stuck forever or in no step, so its length cannot matter.
RANK = """
import atexit, ctypes, os, signal, socket, sys, time
from paddle_ucx.pipeline.runtime import watchdog
from paddle_ucx.pipeline.runtime.control_plane import ControlPlane, Timeouts
hurry = f"import {watchdog.__name__} as module; module.GRACE_SECONDS = module.REPORT_SECONDS = 0.1"
watchdog._PROGRAM = watchdog._PROGRAM.replace("main()", f"{hurry}; main()")
rank, descriptor = map(int, sys.argv[1:])
to_watchdog = watchdog.start(rank, [0, 1], {1 - rank: socket.socket(fileno=descriptor)})
control = ControlPlane(rank, {rank: to_watchdog})
atexit.register(watchdog.announce_exit, control, rank)
"""
SIGNAL_WATCHDOG_AND_HANG = """
pid = watchdog._processes[0].pid
while len(os.listdir(f"/proc/{pid}/task")) == 1:  # it starts its threads once it has set up its signals
    time.sleep(0.01)
os.kill(pid, signal.SIGTERM)
with control.in_step(Timeouts()):
    ctypes.PyDLL(None).pause()  # holds the GIL
"""


@contextmanager
def _two_processes(*programs):
    """Yields the first. Its watchdog has its stderr too, so the pipe's end shows that both have ended."""
    with ExitStack() as stack:
        processes = []
        for rank, (end, program) in enumerate(zip(connected_pair(), programs, strict=True)):
            command = [sys.executable, "-c", RANK + program, str(rank), str(end.fileno())]
            pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            with end:
                process = subprocess.Popen(command, env=environment(), pass_fds=[end.fileno()], **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes[0]


def test_the_process_survives_a_schedulers_signal_and_kills_its_stuck_rank():
    with _two_processes(SIGNAL_WATCHDOG_AND_HANG, "") as first:
        _, log = first.communicate(timeout=PATIENCE_SECONDS)
    assert first.returncode == -signal.SIGKILL
    assert f"{STOPPED}rank 1 has ended" in log
    assert "Rank 0 is stuck, and is killed" in log


@pytest.mark.parametrize("crash", ["1 / 0", "os._exit(1)"])
def test_the_process_reports_a_neighbors_crash_and_ends_with_its_rank(crash):
    with _two_processes("sys.stdin.read()", crash) as first:
        assert first.stderr.readline().startswith(CRASHED)
        first.communicate(timeout=PATIENCE_SECONDS)
    assert first.returncode == 0


@pytest.mark.slow
def test_a_rank_that_waits_for_its_device_still_names_its_dead_peer_and_ends(plugin_env, tmp_path):
    script = Path(__file__).parents[1] / "stuck_rank.py"
    with pytest.raises(AssertionError, match=r"exit statuses \[-9, 0\]"):
        launch(script, tmp_path, logs=tmp_path, devices="0,1", env=plugin_env)
    log = (tmp_path / "workerlog.0").read_text()
    assert f"{STOPPED}rank 1 has ended. Rank 0 has not raised that yet." in log
    assert "Rank 0 is stuck, and is killed" in log
