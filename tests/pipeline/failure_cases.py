"""Cases in which something is wrong. Each runs on every rank of a job."""

import os
import sys
import time

import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc

import paddle_ucx as ucx
from paddle_ucx.backend import groups
from tests.pipeline import models
from tests.pipeline.comparing import Comparison, folded, grid, own_layers, stage_count, with_setting
from tests.pipeline.models import squared_error, vectors, word_loss

# Well below gloo's 30 seconds, and far above what it takes.
PROMPTLY = 15


def _rank():
    return paddle.distributed.get_rank()


def _plain():
    return folded(models.dense(stage_count()), squared_error)


def _refused(message):
    return pytest.raises(ucx.PipelineError, match=message)


def refusals_on_all_ranks(folder):
    unfolded = PipelineLayer(models.dense(stage_count()), topology=grid().topology(), loss_fn=squared_error)
    with _refused(r"not cut for DualPipeV.*use_dualpipev=True"):
        ucx.pipeline.distributed_model(unfolded if _rank() == 1 else _plain())
    with _refused("early_send: rank 0 has True and rank 1 has False"):
        ucx.pipeline.distributed_model(_plain(), early_send=_rank() != 1)
    with _refused("cuts between stages"):
        ucx.pipeline.distributed_model(folded(models.dense(stage_count() + (_rank() == 1)), squared_error))
    with _refused("trace cannot be written"):
        ucx.pipeline.distributed_model(_plain(), trace=folder / "absent" / "trace.json")
    with _refused("timeout: it is 0"):
        ucx.pipeline.distributed_model(_plain(), timeout=0)

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": 1,
        "pp_degree": 5 if _rank() else paddle.distributed.get_world_size(),
    }
    with _refused("need 5 ranks"):
        ucx.pipeline.init(strategy)

    strategy.hybrid_configs = {"dp_degree": paddle.distributed.get_world_size(), "pp_degree": 1}
    with _refused("fleet is already set up as {'pipe': 3}"):
        ucx.pipeline.init(strategy)

    local = [LocalSharedLayerDesc("table", models.Head) for _ in range(2)]
    with _refused(r"'table': the ranks that share this weight would train it apart"):
        ucx.pipeline.distributed_model(folded([*local, *models.dense(stage_count() - 2)], squared_error))
    with with_setting("dp_comm_overlap", True), _refused("tied weight gets several gradients"):
        ucx.pipeline.distributed_model(folded(models.transformer(stage_count()), word_loss))


def bad_data_stops_all_ranks(folder):
    compared = Comparison(models.dense(stage_count()), squared_error, vectors)
    with _refused(r"does not hold 4 micro-batches of 2"):
        compared.model.train_batch([paddle.ones([7, models.WIDTH])] * 2, compared.optimizer)
    with _refused(r"rank 0 failed at 'the start of the step'"):
        compared.model.train_batch(vectors(0, 4), compared.optimizer)


def failing_stage(folder):
    layers = _plain()
    if _rank() == 1:
        own_layers(layers)[1].register_forward_pre_hook(lambda *_: 1 / 0)
    model = ucx.pipeline.distributed_model(layers)
    cause = "rank 1 failed at 'forward of stage 1, micro-batch 0' with ZeroDivisionError"
    with pytest.raises(ZeroDivisionError) if _rank() == 1 else _refused(cause):
        model.forward_backward_pipeline(vectors(0, 4))


def different_calls(folder):
    model = ucx.pipeline.distributed_model(_plain())
    model.accumulate_steps = 5 if _rank() == 1 else 4
    with _refused(r"gradients of model \d+ on 5 micro-batches, while rank 0 finds .* on 4"):
        model.forward_backward_pipeline(vectors(0, 4))

    both = [ucx.pipeline.distributed_model(_plain()) for _ in range(2)]
    with _refused("it evaluates model 2 on 4 micro-batches, while rank 0 evaluates model 1"):
        both[_rank() == 1].eval_batch(vectors(0, 4), compute_loss=True)


def absent_rank(folder):
    """The first rank runs out of time, but its neighbour is only waiting for the last."""
    last = paddle.distributed.get_world_size() - 1
    model = ucx.pipeline.distributed_model(_plain(), timeout=60 if _rank() else 2)
    if _rank() != last:
        with _refused(f"rank {_rank()} at 'wait for the .*': rank {last} has not answered in 2 s"):
            model.forward_backward_pipeline(vectors(0, 4))
    paddle.distributed.barrier()


def slow_stages(folder):
    """Longer than gloo waits. One replica is slow in its first dW and the other in its last."""
    compared = Comparison(models.dense(stage_count()), squared_error, vectors)
    naps = {0: [0, 0, 0, 45], 3: [45, 0, 0, 0]}.get(_rank(), [0] * 4)
    own_layers(compared.layers)[grid().get_stage_id()].linear.weight.register_hook(
        lambda _: time.sleep(naps.pop(0))
    )
    started = time.monotonic()
    compared.step(4)
    assert time.monotonic() - started >= 44


def dead_rank(folder):
    """It must come last. The rank ends with status 0, or launch would end the others before they report."""
    layers, victim, calls = _plain(), paddle.distributed.get_world_size() - 1, iter(range(100))

    def die(*_):
        if next(calls) == 2:
            (folder / f"dead_rank.{victim}").touch()
            os._exit(0)

    model = ucx.pipeline.distributed_model(layers)
    if _rank() == victim:
        own_layers(layers)[grid().get_stage_id()].register_forward_pre_hook(die)
        if not os.fork():  # as a data loader's worker does, it outlives the rank
            time.sleep(PROMPTLY + 5)
            os._exit(0)
    started = time.monotonic()
    with _refused(rf"rank {_rank()} at '.*(stage|step).*': rank {victim} has ended"):
        model.forward_backward_pipeline(vectors(0, 4))
    assert time.monotonic() - started < PROMPTLY
    (folder / f"dead_rank.{_rank()}").touch()
    os._exit(0)  # a card's stream may still wait for the dead rank


class _SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(1.5)


def failure_in_a_transfer(folder):
    """It must come last: the job's exit status tells. The second rank ends while it is in gloo's receive."""
    layers, post, divisors = _plain(), groups.OneWay.post, [0, 1]

    def fail_the_second_time(*_):
        time.sleep(0.3)
        divmod(1, divisors.pop())

    if _rank() == 0:
        groups.OneWay.post = lambda *arguments: time.sleep(1.5) or post(*arguments)
        own_layers(layers)[0].register_forward_pre_hook(fail_the_second_time)
    sys.modules["__main__"].teardown = _SlowToEnd()
    with _refused("ZeroDivisionError") if _rank() else pytest.raises(ZeroDivisionError):
        ucx.pipeline.distributed_model(layers).forward_backward_pipeline(vectors(0, 4))


def lost_host(folder):
    """For soak.py, which cuts the wire between ranks 1 and 2 once all have begun."""

    def train():
        for _ in range(10_000):
            model.forward_backward_pipeline(vectors(0, 4))
            (folder / f"training.{_rank()}").touch()

    model = ucx.pipeline.distributed_model(_plain())
    with _refused(f"rank {2 if _rank() < 2 else 1} cannot be reached"):
        train()
    (folder / f"lost_host.{_rank()}").touch()
    time.sleep(60)  # until the others have reported
