"""A rank that fails, dies or stalls in a step stops the others, which name it."""

import atexit
import os
import sys
import time

import paddle
import pytest
from paddle.distributed import get_rank, get_world_size

import paddle_ucx as ucx
from paddle_ucx.backend import groups
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import Comparison, dense_model, hcg, local_layers, stage_count
from tests.pipeline.jobs import DATA, FOUR, THREE, TWO, TWO_MLUS
from tests.pipeline.models import squared_error, vectors
from tests.pipeline.waiting import wait_for_file, wait_until


def _stopped(message):
    return pytest.raises(ucx.PipelineError, match=message)


@runs_on(TWO, slow=[THREE])
def test_bad_data_stops_all_ranks_for_good():
    comparison = Comparison(models.dense(stage_count()), squared_error, vectors)
    with _stopped(r"does not hold 4 micro-batches of 2"):
        comparison.model.train_batch([paddle.ones([7, models.WIDTH])] * 2, comparison.optimizer)
    with _stopped(r"rank 0 failed at 'the start of the step'"):
        comparison.model.train_batch(vectors(0, 4), comparison.optimizer)


@runs_on(TWO, THREE)
def test_a_stage_that_raises_is_named():
    layers = dense_model()
    if get_rank() == 1:
        local_layers(layers)[1].register_forward_pre_hook(lambda *_: 1 / 0)
    model = ucx.pipeline.distributed_model(layers)
    cause = "rank 1 failed at 'forward of stage 1, micro-batch 0' with ZeroDivisionError"
    with pytest.raises(ZeroDivisionError) if get_rank() == 1 else _stopped(cause):
        model.forward_backward_pipeline(vectors(0, 4))


@runs_on(TWO, slow=[THREE])
def test_ranks_with_different_accumulate_steps_stop():
    model = ucx.pipeline.distributed_model(dense_model())
    model.accumulate_steps = 5 if get_rank() == 1 else 4
    with _stopped(r"gradients of model \d+ on 5 micro-batches, while rank 0 finds .* on 4"):
        model.forward_backward_pipeline(vectors(0, 4))


@runs_on(TWO, slow=[THREE])
def test_ranks_that_call_different_models_stop():
    both = [ucx.pipeline.distributed_model(dense_model()) for _ in range(2)]
    first, second = (model._number for model in both)
    with _stopped(f"it evaluates model {second} on 4 micro-batches, while rank 0 evaluates model {first}"):
        both[get_rank() == 1].eval_batch(vectors(0, 4), compute_loss=True)


@runs_on(TWO, slow=[THREE])
def test_a_rank_that_makes_no_call_is_named_after_the_timeout():
    model = ucx.pipeline.distributed_model(dense_model(), timeout=0.5)
    if get_rank() == 0:
        with _stopped(r"rank 0 at 'wait for the .*': rank 1 has not answered in 0\.5 s"):
            model.forward_backward_pipeline(vectors(0, 4))


@runs_on(DATA)
@pytest.mark.slow
def test_a_stage_may_take_longer_than_gloo_waits():
    """One replica is slow in its first dW and the other in its last."""
    comparison = Comparison(models.dense(stage_count()), squared_error, vectors)
    naps = {0: [0, 0, 0, 45], 3: [45, 0, 0, 0]}.get(get_rank(), [0] * 4)
    local_layers(comparison.layers)[hcg().get_stage_id()].linear.weight.register_hook(
        lambda _: time.sleep(naps.pop(0))
    )
    started = time.monotonic()
    comparison.step(4)
    assert time.monotonic() - started >= 44


@pytest.mark.ends_job
@runs_on(DATA, TWO_MLUS, slow=[FOUR])
def test_a_rank_that_dies_is_named_although_its_forked_worker_lives_on(tmp_path):
    def die_in_third_pass(*_):
        if next(calls) == 2:
            os._exit(0)

    layers, victim, calls = dense_model(), get_world_size() - 1, iter(range(100))
    reports = [tmp_path / f"report of rank {rank}" for rank in range(victim)]
    model = ucx.pipeline.distributed_model(layers)
    if get_rank() == victim:
        local_layers(layers)[hcg().get_stage_id()].register_forward_pre_hook(die_in_third_pass)
        if not os.fork():  # as for a data loader's worker
            try:
                wait_until(lambda: all(path.exists() for path in reports), "the reports")
            except AssertionError:
                (tmp_path / "worker gave up").touch()
            finally:
                os._exit(0)
    with _stopped(rf"rank {get_rank()} at '.*(stage|step).*': rank {victim} has ended"):
        model.forward_backward_pipeline(vectors(0, 4))
    assert not (tmp_path / "worker gave up").exists()
    reports[get_rank()].touch()
    os._exit(0)  # a stream may still wait for the dead rank, and the watchdog's kill would fail the job


class _SlowToEnd:
    """An object that keeps Python's shutdown going while a thread might return from Paddle."""

    def __del__(self, sleep=time.sleep):
        sleep(1.5)


@pytest.mark.ends_job
@runs_on(TWO)
def test_a_rank_that_stops_inside_a_receive_exits_cleanly(tmp_path):
    """The job's exit status tells. The bytes come only once the second rank has begun to exit."""

    def post_late(endpoint, memory, post=groups.P2PEndpoint.post):
        (tmp_path / f"rank {get_rank()} posts").touch()
        if endpoint.is_sender:
            wait_for_file(tmp_path / "rank 1 exits")
            time.sleep(0.5)  # for it to reach its shutdown, if nothing holds it
        return post(endpoint, memory)

    def fail_in_second_pass(*_):
        if next(calls) == 1:
            for rank in range(2):
                wait_for_file(tmp_path / f"rank {rank} posts")
            raise ZeroDivisionError

    layers, calls = dense_model(), iter(range(100))
    model = ucx.pipeline.distributed_model(layers)
    groups.P2PEndpoint.post = post_late  # not by monkeypatch: it must outlast the test
    if get_rank() == 0:
        local_layers(layers)[0].register_forward_pre_hook(fail_in_second_pass)
    atexit.register((tmp_path / f"rank {get_rank()} exits").touch)
    sys.modules["__main__"].teardown = _SlowToEnd()
    with _stopped("ZeroDivisionError") if get_rank() else pytest.raises(ZeroDivisionError):
        model.forward_backward_pipeline(vectors(0, 4))
