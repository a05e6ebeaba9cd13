"""Settings, models and data that cannot work are refused, on all ranks and with their cause."""

from functools import partial

import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet, get_rank
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc

import paddle_ucx as ucx
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import dense_model, hcg, pp_config, stage_count, v_shaped
from tests.pipeline.jobs import ONE, TWO
from tests.pipeline.models import WIDTH, residual_tanh, squared_error, stage_with, vectors, word_loss

ONES = paddle.ones([8, WIDTH])


def _refused(message):
    return pytest.raises(ucx.PipelineError, match=message)


@runs_on(TWO)
def test_one_ranks_model_is_not_v_shaped():
    layers = PipelineLayer(
        models.dense(stage_count()),
        topology=hcg().topology(),
        loss_fn=squared_error,
        use_dualpipev=get_rank() != 1,
    )
    with _refused(r"not built for DualPipeV.*use_dualpipev=True"):
        ucx.pipeline.distributed_model(layers)


@runs_on(TWO)
def test_the_ranks_options_differ():
    with _refused("early_send: rank 0 has True and rank 1 has False"):
        ucx.pipeline.distributed_model(dense_model(), early_send=get_rank() != 1)


@runs_on(TWO)
def test_the_ranks_cuts_differ():
    with _refused("cuts between stages"):
        ucx.pipeline.distributed_model(
            v_shaped(models.dense(stage_count() + (get_rank() == 1)), squared_error)
        )


@runs_on(TWO)
def test_the_traces_folder_is_missing(tmp_path):
    with _refused("trace cannot be written"):
        ucx.pipeline.distributed_model(dense_model(), trace=tmp_path / "absent" / "trace.json")


@runs_on(TWO)
@pytest.mark.parametrize("name", ["timeout", "silence_timeout"])
def test_a_timeout_is_zero(name):
    with _refused(f"{name}: it is 0"):
        ucx.pipeline.distributed_model(dense_model(), **{name: 0})


@runs_on(TWO)
def test_the_degrees_do_not_fit_the_job():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 5 if get_rank() else 2}
    with _refused("need 5 ranks"):
        ucx.pipeline.init(strategy)


@runs_on(TWO)
def test_the_degrees_do_not_fit_an_earlier_init():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 2, "pp_degree": 1}
    with _refused("fleet is already set up as {'pipe': 2}"):
        ucx.pipeline.init(strategy)


@runs_on(TWO)
def test_two_ranks_would_train_a_weight_apart():
    local = [LocalSharedLayerDesc("table", models.Head) for _ in range(2)]
    with _refused(r"'table': the ranks that share this weight would train it apart"):
        ucx.pipeline.distributed_model(v_shaped([*local, *models.dense(stage_count() - 2)], squared_error))


@runs_on(TWO)
def test_a_tied_weight_meets_comm_overlap():
    with pp_config("dp_comm_overlap", True), _refused("tied weight gets several gradients"):
        ucx.pipeline.distributed_model(v_shaped(models.transformer(stage_count()), word_loss))


def overwritten_input(self, x):
    x = x.detach() + 1
    y = self.linear(x)
    x.scale_(2)
    return y


@runs_on(ONE)
@pytest.mark.parametrize(
    ("forward", "loss", "data", "message"),
    [
        (overwritten_input, squared_error, [ONES, ONES], "changed in place"),
        (lambda self, x: {x}, squared_error, [ONES, ONES], "a set cannot be handed to another stage"),
        (residual_tanh, lambda outputs, _: outputs, [ONES, ONES], r"returned a tensor of shape \[2, 16\]"),
        (residual_tanh, None, [ONES, ONES], "no loss function number 0"),
        (residual_tanh, squared_error, None, "first rank got NoneType"),
        (residual_tanh, squared_error, [ONES], "not a pair"),
        (residual_tanh, squared_error, [[ONES, ONES], ONES], "put several inputs in a tuple"),
        (residual_tanh, squared_error, [ONES.numpy(), ONES], "paddle.to_tensor"),
        (residual_tanh, squared_error, vectors(0, 3), "ended after 3 of 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_explained(forward, loss, data, message):
    layer_class = partial(nn.Linear, bias_attr=False)
    model = ucx.pipeline.distributed_model(
        v_shaped(models.dense(2, stage_with(forward), linear=layer_class), loss)
    )
    with pytest.raises(ucx.PipelineError, match=message):
        model.forward_backward_pipeline(data)


@runs_on(ONE)
def test_training_without_gradients_is_refused():
    model = ucx.pipeline.distributed_model(v_shaped(models.dense(2), squared_error))
    with paddle.no_grad(), pytest.raises(ucx.PipelineError, match="gradients are turned off"):
        model.forward_backward_pipeline([ONES, ONES])
