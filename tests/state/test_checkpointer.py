"""`Checkpointer` without a signal: its resume, when it saves, and what it keeps."""

import os
import shutil
import time
from contextlib import nullcontext
from threading import current_thread
from unittest import mock

import paddle
import pytest
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.backend import network, wire
from paddle_ucx.checkpoint import manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import checkpointer, in_flight, metrics
from tests import faults
from tests.launching import CPU, runs_on
from tests.samples import DATA
from tests.state.jobs import adamw, build, train
from tests.state.layouts import DATA_PARALLEL
from tests.state.saving import buffered_bytes
from tests.state.test_background import FULL


def steps_in(folder):
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir(folder) if name[0] != ".")


def run(folder, last_step, scores=None, start=None, **options):
    model = build(1)
    optimizer, losses = adamw(model), {}
    with ucx.Checkpointer(folder, model, optimizer, **options) as checkpoints:
        for step in range(checkpoints.resume(start) + 1, last_step + 1):
            [losses[step]] = train(model, optimizer, 1)
            checkpoints.step(step)
            if step in (scores or {}):
                checkpoints.save(step, metric=scores[step])
    return losses


@runs_on(CPU, DATA_PARALLEL)
@pytest.mark.parametrize("background", [False, True])
def test_it_resumes_exactly_and_keeps_the_last_ones(tmp_path, background):
    expected = run(tmp_path / "whole", 11)
    assert steps_in(tmp_path / "whole") == []
    run(tmp_path / "run", 7, every=2, keep=2, background=background)
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-4", "checkpoint-6"]
    current_coordinator().barrier("test")
    losses = run(tmp_path / "run", 11, every=2, keep=2, background=background)
    assert losses == {step: loss for step, loss in expected.items() if step > 6}
    assert steps_in(tmp_path / "run") == [8, 10]
    assert buffered_bytes() == 0


SCORES = {1: 3.0, 2: 1.0, 3: float("nan"), 4: paddle.to_tensor(2.0), 5: 9, 7: 5.0}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"keep": 1}, [2, 8]),
        ({"keep": 2, "keep_best": 0}, [7, 8]),
        ({"keep": 2, "keep_best": 2}, [2, 4, 7, 8]),
        ({"keep": 1, "best": "max"}, [5, 8]),
        ({"keep": 3, "keep_every": 3, "keep_best": 0}, [3, 6, 7, 8]),
    ],
)
def test_retention_lasts_through_a_restart(tmp_path, options, kept):
    for last_step in 4, 8:
        run(tmp_path, last_step, SCORES, every=1, **options)
    assert steps_in(tmp_path) == kept


def test_version_1_of_the_metric_still_counts(tmp_path):
    shutil.copytree(DATA / "training" / "metric-v1", tmp_path, dirs_exist_ok=True)
    assert metrics.read(tmp_path / "checkpoint-1") == 0.25
    assert list(run(tmp_path, 3, {2: 0.5, 3: 0.3}, every=1, keep=1)) == [2, 3]
    assert steps_in(tmp_path) == [1, 3]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_the_last_finite_checkpoint_stays(tmp_path, background, value):
    state = {"w": paddle.create_parameter([5], "float32"), "mask": paddle.full([3], -float("inf"))}
    with ucx.Checkpointer(tmp_path, state, every=1, keep=1, background=background) as checkpoints:
        for step in 1, 2, 3, 4:
            state["w"].set_value(paddle.full([5], value if step > 2 else -1.0))
            checkpoints.step(step)
    assert steps_in(tmp_path) == [2, 4]
    assert [manifest.read_commit(tmp_path / f"checkpoint-{step}").finite for step in (2, 4)] == [True, False]


def test_a_rollback_rotates_the_abandoned_ones_away(tmp_path):
    expected = run(tmp_path, 6, {6: 0.0}, every=2)
    assert run(tmp_path, 3, start=tmp_path / "checkpoint-2", every=3, keep=2) == {3: expected[3]}
    assert steps_in(tmp_path) == [2, 3]


def test_it_continues_a_loop_that_called_save_and_keeps_extra(tmp_path):
    ucx.save(tmp_path / "checkpoint-5", model := build(1), extra={"tokens": 70})
    with ucx.Checkpointer(tmp_path, model) as checkpoints:
        assert (checkpoints.resume(), checkpoints.extra) == (5, {"tokens": 70})
        checkpoints.extra["tokens"] += 1
        checkpoints.save(6)
    assert ucx.resume(ucx.latest(tmp_path), model) == {"step": 6, "tokens": 71}


@runs_on(CPU, DATA_PARALLEL)
def test_saves_by_time_follow_the_clock_of_rank_0_at_one_step(tmp_path):
    clock, saved = mock.Mock(), []
    with mock.patch.object(checkpointer, "time", clock):
        clock.monotonic.return_value = 0
        with ucx.Checkpointer(tmp_path, build(1), every_seconds=45) as checkpoints:
            for step in range(1, 14):
                clock.monotonic.return_value = 10 * step * (1 - get_rank())
                current_coordinator().barrier("a step")
                saved += [step] * checkpoints.step(step)
    assert saved == steps_in(tmp_path)
    assert saved in ([6, 12], [6, 13], [7, 13], [7])  # a rank may have passed the step after the due one


def store_connections():
    return [found for found in network.connections() if found.peer_address[1] == network.master()[1]]


@runs_on(DATA_PARALLEL)
def test_a_step_calls_no_store_and_the_block_leaves_no_connection(tmp_path):
    run(tmp_path, 1)
    connections = len(store_connections())
    with ucx.Checkpointer(tmp_path, build(1), every=1000, every_seconds=1000) as checkpoints:
        listener = checkpoints._preemption.agreement._store._client
        while not listener._awaited:
            time.sleep(0.001)
        senders, encoded = set(), wire.Request.encoded
        with mock.patch.object(
            wire.Request, "encoded", lambda request: senders.add(current_thread().name) or encoded(request)
        ):
            assert not any(checkpoints.step(step) for step in range(1, 500))
        assert senders <= {"ucx-monitor"}  # which may still look after an earlier round
    assert len(store_connections()) == connections


@runs_on(CPU, DATA_PARALLEL)
def test_a_failed_save_is_raised_on_all_ranks_at_the_next_step(tmp_path):
    with ucx.Checkpointer(tmp_path, build(1), every=100) as checkpoints:
        with nullcontext() if get_rank() else mock.patch.object(storage, "create", side_effect=FULL):
            try:
                checkpoints.step(100)
                assert not in_flight.succeeds()
                current_coordinator().barrier("a step")
                checkpoints.step(101)
            except ucx.CheckpointError as error:
                cause = error.cause
        assert "No space left" in cause
        assert checkpoints.step(200)
    assert steps_in(tmp_path) == [200]


def test_the_end_of_the_block_raises_for_the_last_save(tmp_path):
    with (
        mock.patch.object(storage, "create", side_effect=FULL),
        pytest.raises(ucx.CheckpointError, match="space"),
    ):
        run(tmp_path, 2, every=2)


def test_an_error_in_the_loop_lets_the_save_finish(tmp_path):
    with pytest.raises(ZeroDivisionError), ucx.Checkpointer(tmp_path, build(1), every=1) as checkpoints:
        checkpoints.step(1) / 0
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_a_step_that_is_saved_again_keeps_its_metric(tmp_path):
    run(tmp_path, 2, {2: 0.5})
    with ucx.Checkpointer(tmp_path, build(1)) as checkpoints:
        checkpoints.save(checkpoints.resume())
    assert metrics.read(tmp_path / "checkpoint-2") == 0.5


@pytest.mark.parametrize("every", [1, 10])
def test_a_loop_that_has_not_resumed_replaces_no_run(tmp_path, every):
    run(tmp_path, 4, every=2)
    refused = pytest.raises(ucx.CheckpointError, match="holds checkpoint-4, and this job has not resumed")
    with refused, ucx.Checkpointer(tmp_path, build(2), every=every, keep=1) as checkpoints:
        checkpoints.step(1)


def test_a_second_job_is_refused_at_once(tmp_path):
    def second_job():
        with pytest.raises(ucx.CheckpointError, match="another job"):
            run(tmp_path, 1)

    with ucx.Checkpointer(tmp_path, build(1)):
        faults.in_child(second_job)


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 2.5},
        {"keep": 0},
        {"keep": True},
        {"keep_best": -1},
        {"every_seconds": "60"},
        {"every_seconds": float("nan")},
        {"best": "lowest"},
        {"state": [1]},
    ],
    ids=str,
)
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(ucx.CheckpointError, match=f"^{next(iter(options))}: it is"):
        ucx.Checkpointer(tmp_path, build(1), **options)


def test_bad_calls_are_named(tmp_path):
    checkpoints = ucx.Checkpointer(tmp_path, build(1))
    with pytest.raises(ucx.CheckpointError, match="outside its with block"):
        checkpoints.step(1)
    with checkpoints:
        with pytest.raises(ucx.CheckpointError, match=r"step: it is 1\.0"):
            checkpoints.step(1.0)
        with pytest.raises(ucx.CheckpointError, match="metric: it is"):
            checkpoints.save(1, metric={"loss": 1})
        with pytest.raises(ucx.CheckpointError, match="only one could save"):
            run(tmp_path / "other", 1)
