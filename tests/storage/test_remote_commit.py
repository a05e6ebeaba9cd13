"""Kills and rival jobs at a URL: nothing is lost, and two writers never both commit."""

import re
import sys
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.storage import connection, lease
from paddle_ucx.storage.lock import BusyError
from paddle_ucx.storage.transaction import owning_steps
from tests import processes
from tests.storage.proxy import DROP, IGNORE_CONDITION, LAND_LATE, LOSE_REPLY
from tests.storage.test_every_storage import hidden_or_spare, save, slow, version_in

JOB = Path(__file__).with_name("remote_job.py")
OTHER_HOST = "run/.ucx-lock.steps/0123456789abcdef.7.1.01234567.other-host"
CONDITIONS = {"honoured": None, "ignored": IGNORE_CONDITION, "rejected": 501}
# It takes every other job for dead at once, as it would one that is suspended.
RIVAL = """
import sys
from contextlib import closing
from paddle_ucx import storage
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.storage import lease
lease.SILENCE_SECONDS, lease._is_running = 0, lambda name: None
with closing(PendingCheckpoint(storage.as_path(sys.argv[1]))) as checkpoint:
    storage.write_file(checkpoint.stage(overwrite=False) / "model.safetensors", b"rival")
    checkpoint.commit({})
"""


@pytest.fixture
def run(s3, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE", 0.002)
    return storage.as_path(s3.url) / "run"


@pytest.mark.parametrize(("step", "stride"), [(2, 2), slow(2, 1), slow(1, 1)])
def test_a_save_that_is_cut_off_at_any_change_leaves_the_old_checkpoint_or_the_new(run, proxy, step, stride):
    outcomes = []
    for moment in count(0, stride):
        folder, changes = run / str(moment), []
        save(folder / "checkpoint-1", 1)

        def cut_off(request, moment=moment, changes=changes):
            changes += [request] * request.is_change
            return 410 if len(changes) > moment else None  # so it cannot clean up either

        proxy.fault = cut_off
        try:
            save(folder / f"checkpoint-{step}", 2)
        except ucx.CheckpointError:
            assert len(changes) > moment
        proxy.fault = lambda request: None
        outcomes.append(version_in(ucx.latest(folder)))
        save(folder / "checkpoint-3", 3)
        assert not hidden_or_spare(folder)
        assert storage.exists(folder / "checkpoint-2") == (step == outcomes[-1] == 2)
        if len(changes) <= moment:
            break
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}


def run_job(output, ranks, logs, proxy, kill_at=None):
    """Returns what each rank printed for each step. All ranks are killed at the first such request."""
    numbers, started = count(), []

    def fault(request):
        if kill_at and kill_at(request):
            for process in started:
                process.kill()
                process.wait()
            return LOSE_REPLY
        fault = {0: 503, 9: LOSE_REPLY, 18: DROP}.get(next(numbers) % 27)
        return DROP if fault and request.query == "uploads=" else fault  # or an empty upload would stay

    proxy.fault = fault
    logs.mkdir()
    with ExitStack() as stack:
        for rank, variables in enumerate(processes.rank_variables(ranks, logs) if ranks > 1 else [{}]):
            command = [sys.executable, JOB, output, 3]
            started.append(stack.enter_context(processes.running(command, logs / str(rank), variables)))
        statuses = [process.wait(200) for process in started]
    texts = [(logs / str(rank)).read_text() for rank in range(ranks)]
    assert statuses == [-9 if kill_at else 0] * ranks, texts
    return [dict(re.findall(r"step (\d): (\w+)", text)) for text in texts]


KILLS = {
    "in an upload": (lambda request: "checkpoint-2" in request.key and "partNumber=2" in request.query, "2"),
    "at the commit": (lambda request: "checkpoint-2" in request.key and request.is_commit, "3"),
}


@pytest.mark.parametrize(
    ("ranks", "kill"),
    [slow(1, "in an upload"), slow(1, "at the commit"), (2, "in an upload"), slow(2, "at the commit")],
)
def test_a_killed_job_resumes_exactly_through_faults(s3, proxy, tmp_path, ranks, kill):
    kill_at, first_step = KILLS[kill]
    before = run_job(f"{s3.url}/run", ranks, tmp_path / "killed", proxy, kill_at)
    assert bool(s3.uploads()) == (kill == "in an upload")
    after = run_job(f"{s3.url}/run", ranks, tmp_path / "resumed", proxy)
    assert [min(steps) for steps in after] == [first_step] * ranks
    if first_step == "3":  # no step was repeated, so another job tells what this one must be
        before = run_job(tmp_path / "straight", ranks, tmp_path / "logs", proxy)
    assert [steps[first_step] for steps in after] == [steps[first_step] for steps in before]
    kept = [s3.files_prefix(f"run/checkpoint-{step}") for step in (2, 3)]
    others = [key for key in s3.keys() if not key.startswith(tuple(kept))]
    assert others == [f"run/checkpoint-{step}/ucx_manifest.json" for step in (2, 3)]
    assert not s3.uploads()


def test_our_commit_whose_reply_is_lost_is_not_taken_for_a_rivals(run, proxy):
    for version in 1, 2:
        left = proxy.fail_once(lambda request: request.is_commit, LOSE_REPLY)
        save(run / "last", version)
        assert (version_in(run / "last"), left) == (version, [])
    assert not hidden_or_spare(run)


def test_a_commit_that_meets_a_conflicting_request_is_tried_again(run, proxy):
    for version in 1, 2:
        left = proxy.fail_once(lambda request: request.is_commit, 409, 409)  # S3's ConditionalRequestConflict
        save(run / "last", version)
        assert (version_in(run / "last"), left) == (version, [])


def test_our_commit_that_lands_late_and_refuses_its_own_retry_counts(run, proxy):
    save(run / "last", 1)
    proxy.fail_once(lambda request: request.is_commit, LAND_LATE)
    save(run / "last", 2)
    assert [request.is_commit for request in proxy.requests].count(True) == 3
    assert version_in(run / "last") == 2
    assert not hidden_or_spare(run)


@pytest.mark.parametrize(
    ("conditions", "moment", "has_older"),
    [
        ("honoured", "at its put", True),
        ("ignored", "at its put", True),
        ("rejected", "while it writes", True),
        slow("honoured", "at its put", False),
        slow("honoured", "while it writes", False),
        slow("ignored", "while it writes", False),
        slow("rejected", "at its put", False),
    ],
)
def test_a_job_that_was_taken_for_dead_does_not_commit_too(
    s3, run, proxy, caplog, conditions, moment, has_older
):
    def fault(request):
        if pending and request.method == "PUT" and request.key == "run/checkpoint-1/ucx_manifest.json":
            processes.python("-c", RIVAL, pending.pop())
        return CONDITIONS[conditions] if request.is_conditional else None

    path, pending, proxy.fault = run / "checkpoint-1", [], fault
    if has_older:
        save(path, 1)
    with closing(PendingCheckpoint(path)) as suspended:
        staging = suspended.stage(overwrite=False)
        processes.python("-c", RIVAL, path) if moment == "while it writes" else pending.append(path)
        storage.write_file(staging / "model.safetensors", b"suspended")
        with pytest.raises(BusyError):
            suspended.commit({})
    assert ("no conditional puts" in caplog.text) == (conditions != "honoured")
    # A store that cannot refuse the late put has both saves complete, and names the later.
    is_late_put_taken = conditions != "honoured" and moment == "at its put"
    committed = s3.read(f"{s3.files_prefix('run/checkpoint-1')}/model.safetensors")
    assert committed == (b"suspended" if is_late_put_taken else b"rival")
    assert b"rival" in [s3.read(key) for key in s3.keys() if key.endswith("/model.safetensors")]


CONTENDER = """
import sys, time
from paddle_ucx import storage
from paddle_ucx.storage.lock import BusyError
from paddle_ucx.storage.transaction import owning_steps
run = storage.as_path(sys.argv[1])
for _ in range(10):
    while True:
        try:
            with owning_steps(run):
                number = int(storage.read_bytes(run / "count"))
                time.sleep(0.02)
                storage.put(run / "count", b"%d" % (number + 1))
            break
        except BusyError:
            pass
"""


@pytest.mark.slow
def test_jobs_that_race_for_the_lock_never_hold_it_together(s3, run, proxy, tmp_path):
    proxy.fault = lambda request: IGNORE_CONDITION if request.is_conditional else None
    s3.write("run/count", b"0")
    with ExitStack() as stack:
        command = [sys.executable, "-c", CONTENDER, run]
        jobs = [stack.enter_context(processes.running(command, tmp_path / "log", {})) for _ in range(4)]
        assert [job.wait(200) for job in jobs] == [0] * 4, (tmp_path / "log").read_text()
    assert (s3.keys(), s3.read("run/count")) == (["run/count"], b"40")


def test_a_live_job_on_another_host_keeps_its_folder_and_a_dead_one_loses_it(s3, run, proxy, monkeypatch):
    def beat(request):
        s3.write(OTHER_HOST, b"%d" % len(proxy.requests))

    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    uploaded = [
        "run/checkpoint-5/0123456789abcdef/" + name for name in (".ucx-uncommitted", "model.safetensors")
    ]
    for key in uploaded:
        s3.write(key, b"")
    proxy.fault = beat
    with pytest.raises(BusyError, match="process 7 on other-host"):
        save(run / "checkpoint-1", 1)
    assert s3.keys() == [OTHER_HOST, *uploaded]
    proxy.fault = lambda request: None
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.1)
    save(run / "checkpoint-1", 1)
    assert storage.names_in(run) == ["checkpoint-1"]


def test_the_holder_beats_and_does_not_bring_back_a_lease_that_was_deleted(s3, run, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)
    with owning_steps(run) as held:
        (key,) = s3.keys()
        while int(s3.read(key) or 0) < 3:
            pass
        while held._heartbeat.is_alive():
            s3.delete(key)
        assert not s3.keys()
        with pytest.raises(BusyError):
            save(run / "checkpoint-1", 1)


def test_what_a_lost_rank_uploads_after_a_failed_save_is_no_damaged_checkpoint(s3, run):
    with closing(PendingCheckpoint(run / "checkpoint-1")) as checkpoint:
        staging = checkpoint.stage(overwrite=False)
    storage.write_file(staging / "model.rank1.safetensors", b"late")
    assert ucx.latest(run) is None
    save(run / "checkpoint-2", 2)
    assert storage.names_in(run) == ["checkpoint-2"]
