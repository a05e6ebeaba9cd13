"""Two jobs and one folder."""

import errno
import fcntl
import multiprocessing
import os
import signal
import time
from contextlib import closing, contextmanager

import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.storage import lock
from tests.state.jobs import build

fork = multiprocessing.get_context("fork")


def no_locks(*arguments):
    raise OSError(errno.ENOSYS, "this mount has no locks")


@pytest.fixture(params=["one host", "no locks", "locks for each host"])
def mount(request, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.2)
    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", no_locks)
    if request.param == "locks for each host":
        monkeypatch.setattr(lock, "_lock_scope", lambda path: str(os.getpid()))
    return request.param


@contextmanager
def other_job(folder, meanwhile=lambda: None):
    """It has begun to save, and commits at the end of the block."""
    ours, theirs = fork.Pipe()

    def save():
        with closing(PendingCheckpoint(folder)) as transaction:
            (transaction.stage(overwrite=False) / "theirs").touch()
            theirs.send(meanwhile())
            theirs.poll(60)
            transaction.commit({})

    (job := fork.Process(target=save)).start()
    try:
        assert ours.poll(60)
        job.said = ours.recv()
        yield job
    finally:
        ours.send(None)
        job.join(60)


@pytest.mark.parametrize(
    ("first", "second"), [("last", "last"), ("checkpoint-1",) * 2, ("checkpoint-1", "checkpoint-2")]
)
def test_the_second_job_is_refused(tmp_path, mount, monkeypatch, first, second):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 60)  # the first heartbeat ends the wait
    with other_job(tmp_path / first) as job:
        with pytest.raises(ucx.CheckpointError, match=f"another job is saving there .process {job.pid} on"):
            ucx.save(tmp_path / second, build(1))
        ucx.save(tmp_path / "unrelated", build(1))
    assert job.exitcode == 0
    assert sorted(os.listdir(tmp_path)) == [first, "unrelated"]
    assert sorted(os.listdir(tmp_path / first)) == ["theirs", "ucx_manifest.json"]


def test_a_killed_job_holds_nothing_though_its_worker_lives_on(tmp_path, mount):
    def start_worker():
        if not (worker := os.fork()):
            time.sleep(60)
            os._exit(0)
        return worker

    with other_job(tmp_path / "checkpoint-1", start_worker) as job:
        try:
            job.kill()
            os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
            ucx.save(tmp_path / "checkpoint-2", build(1))
        finally:
            os.kill(job.said, signal.SIGKILL)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_a_job_that_was_suspended_and_taken_for_dead_cannot_commit(tmp_path, mount):
    with other_job(tmp_path / "c") as job:
        os.kill(job.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, job.pid, os.WSTOPPED)
        try:
            if mount == "one host":
                with pytest.raises(ucx.CheckpointError, match="another job"):
                    ucx.save(tmp_path / "c", build(1))
            else:
                ucx.save(tmp_path / "c", build(1))
        finally:
            os.kill(job.pid, signal.SIGCONT)
    assert (job.exitcode == 0) == (tmp_path / "c" / "theirs").exists() == (mount == "one host")
