"""Unusual models and bad input, on a pipeline of one rank. test_one_process.py runs this."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc
from paddle.distributed.fleet.utils import recompute

import paddle_ucx as ucx
from tests.pipeline import comparing, models
from tests.pipeline.comparing import Comparison, Whole, folded
from tests.pipeline.models import WIDTH, Dense, squared_error, vectors

comparing.start()


def stage_of(forward):
    """A class with one linear layer and this forward function."""
    return type("Stage", (Dense,), {"forward": forward})


def hooked_output(self, x):
    y = self.linear(x)
    y.register_hook(lambda gradient: gradient * -2)
    return paddle.tanh(y)


def changed_input(self, x):
    return self.linear(nn.functional.relu_(x) if not x.stop_gradient else x)


@pytest.mark.parametrize("forward", [hooked_output, changed_input])
def test_it_trains_like_plain_paddle(forward):
    Comparison(models.dense(2, stage_of(forward)), squared_error, vectors).step(3)


def test_a_weight_that_is_also_used_directly_is_reported_and_then_left_whole(caplog):
    def forward(self, x):
        return paddle.matmul(paddle.tanh(self.linear(x)), self.linear.weight, transpose_y=True)

    compared, calls = Comparison(models.dense(2, stage_of(forward)), squared_error, vectors), []
    compared.step(3)
    weight = compared.pairs[0][0]
    assert caplog.text.count(f"{weight.name} is also used outside") == 1
    weight.register_hook(lambda _: calls.append(1))
    compared.step(3)
    assert len(calls) == 3


def _mlp(self, x):
    return x + paddle.tanh(self.linear(x))


def _through(layer, x):
    return paddle.tanh(layer(x))


def converted_layer():
    return paddle.jit.to_static(stage_of(_mlp)(), backend=None)


def converted_whole():
    return paddle.jit.to_static(stage_of(_mlp)(), backend=None, full_graph=True)


def converted_method():
    return stage_of(paddle.jit.to_static(_mlp, backend=None))()


def converted_function():
    through = paddle.jit.to_static(_through, backend=None)
    return stage_of(lambda self, x: x + through(self.linear, x))()


@pytest.mark.parametrize("build", [converted_layer, converted_whole, converted_method, converted_function])
def test_to_static(build):
    class Converted(nn.Layer):
        def __init__(self):
            super().__init__()
            self.inner = build()

        def forward(self, x):
            return self.inner(x)

    whole = Whole(models.dense(2, stage_of(_mlp)))
    compared = Comparison(models.dense(2, Converted), squared_error, vectors, whole=whole)
    for _ in range(2):
        compared.step(3)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_keeps_its_saving(reentrant):
    layer_class = stage_of(lambda self, x: recompute(partial(_mlp, self), x, use_reentrant=reentrant))
    batch, peaks = paddle.ones([4096, WIDTH]), []
    for split in False, True:
        layers = folded([LayerDesc(Dense), *models.dense(31, layer_class)], squared_error)
        model = ucx.pipeline.distributed_model(layers, split_linears=split)
        model.accumulate_steps = 1
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        model.forward_backward_pipeline(iter([(batch, batch)]))
        peaks.append((core.host_memory_stat_peak_value("Allocated", 0) - before) / (batch.size * 4))
    assert peaks[1] < peaks[0] + 5


class Table(nn.Layer):
    def __init__(self, weight=None, scale=1):
        super().__init__()
        self.weight = self.create_parameter([WIDTH, WIDTH]) if weight is None else weight
        self.bias = self.create_parameter([WIDTH], is_bias=True)

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize(
    "describe",
    [
        lambda forward: LocalSharedLayerDesc("table", Table, forward),
        lambda forward: SharedLayerDesc("table", Table, forward, scale=np.ones(2)),
    ],
)
def test_a_tied_layer_behind_a_forward_func_has_parameters_of_its_own(describe):
    layers = folded([describe(None), describe(Table.forward)], squared_error)
    assert sorted(len(one.shape) for one in layers.parameters()) == [1, 1, 2]
    optimizer = paddle.optimizer.SGD(0.1, parameters=layers.parameters())
    ucx.pipeline.distributed_model(layers).train_batch(vectors(0, 4), optimizer)
    assert all(one.numpy().any() for one in layers.parameters())


def own_gradients(self, x):
    x.stop_gradient = False
    return x + paddle.grad(self.linear(x), x, retain_graph=True)[0]


def overwritten_input(self, x):
    x = x.detach() + 1
    y = self.linear(x)
    x.scale_(2)
    return y


ONES = paddle.ones([8, WIDTH])


@pytest.mark.parametrize(
    ("forward", "loss", "data", "message"),
    [
        (own_gradients, squared_error, [ONES, ONES], "split_linears=False"),
        (overwritten_input, squared_error, [ONES, ONES], "changed in place"),
        (lambda self, x: {x}, squared_error, [ONES, ONES], "a set cannot be handed to another stage"),
        (_mlp, lambda outputs, _: outputs, [ONES, ONES], r"returned a tensor of shape \[2, 16\]"),
        (_mlp, None, [ONES, ONES], "no loss function number 0"),
        (_mlp, squared_error, None, "first rank got NoneType"),
        (_mlp, squared_error, [ONES], "not a pair"),
        (_mlp, squared_error, [[ONES, ONES], ONES], "put several inputs in a tuple"),
        (_mlp, squared_error, [ONES.numpy(), ONES], "paddle.to_tensor"),
        (_mlp, squared_error, vectors(0, 3), "ended after 3 of 4"),
    ],
)
def test_what_cannot_work_is_explained(forward, loss, data, message):
    layer_class = partial(nn.Linear, bias_attr=False)
    model = ucx.pipeline.distributed_model(
        folded(models.dense(2, stage_of(forward), linear=layer_class), loss)
    )
    with pytest.raises(ucx.PipelineError, match=message):
        model.forward_backward_pipeline(data)


class Watched(Dense):
    """It notes the mode of each of its passes."""

    def __init__(self):
        super().__init__()
        self.modes = set()

    def forward(self, x):
        return recompute(self.compute, x) if paddle.is_grad_enabled() else self.compute(x)

    def compute(self, x):
        self.modes.add(self.training)
        return super().forward(x)


def watched_model(layer_class=PipelineLayer):
    """Both stages use one shared layer."""
    shared = partial(SharedLayerDesc, "ends", Watched, shared_weight_attr="linear")
    descriptions = [LayerDesc(Dense), shared(), *models.dense(2, Watched), shared(Watched.forward)]
    layers = folded(descriptions, nn.MSELoss(), layer_class)
    watched = [layer for layer in layers.sublayers() if isinstance(layer, Watched)]
    optimizer = paddle.optimizer.SGD(0.1, parameters=layers.parameters())
    return ucx.pipeline.distributed_model(layers), optimizer, watched


def take_modes(watched):
    modes = [set(layer.modes) for layer in watched]
    for layer in watched:
        layer.modes.clear()
    return modes


@pytest.mark.parametrize("micro_batches", [4, 3], ids=["succeeds", "fails"])
@pytest.mark.parametrize("last_switch", ["train", "eval"])
def test_evaluation_puts_every_mode_back(micro_batches, last_switch):
    model, _, watched = watched_model()
    (loss,) = model.pipeline_layer._loss_fn
    watched[1].eval()
    watched[1].linear.train()
    getattr(loss, last_switch)()

    def modes():
        layers = *model.sublayers(include_self=True), loss
        return [layer.training for layer in layers], paddle.framework._dygraph_tracer()._train_mode

    before = modes()
    with nullcontext() if micro_batches == 4 else pytest.raises(ucx.PipelineError, match="ended after 3"):
        model.eval_batch(vectors(0, micro_batches), compute_loss=True)
    assert take_modes(watched) == [{False}] * 3
    assert modes() == before


def test_only_train_batch_switches_a_model_that_is_wholly_in_eval_mode():
    model, optimizer, watched = watched_model()
    model.eval()
    model.eval_batch(vectors(0, 4))
    model.forward_backward_pipeline(vectors(0, 4))
    assert take_modes(watched) == [{False}] * 3
    model.train_batch(vectors(0, 4), optimizer)
    assert take_modes(watched) == [{True}] * 3
    assert model.training
    model.eval().forward_backward_pipeline(vectors(0, 4))
    assert take_modes(watched) == [{False}] * 3


def test_a_model_whose_layers_were_each_put_in_eval_mode_trains_so():
    model, optimizer, watched = watched_model()
    for layer in comparing.own_layers(model.pipeline_layer).values():
        layer.eval()
    model.train_batch(vectors(0, 4), optimizer)
    assert take_modes(watched) == [{False}] * 3


def test_a_trainers_preparation_switches_as_train_batch_does():
    model, optimizer, watched = watched_model()
    model.eval()
    model.forward_backward_pipeline(model._prepare_training(vectors(0, 4), optimizer, None))
    assert take_modes(watched) == [{True}] * 3
    watched[0].eval()
    model.forward_backward_pipeline(model._prepare_training(vectors(0, 4), optimizer, None))
    assert take_modes(watched) == [{False}, {True}, {True}]


class FrozenEnds(PipelineLayer):
    is_merged = False

    def train(self):
        super().train()
        self.shared_layers["ends"].eval()
        self.is_merged = False

    def eval(self):
        super().eval()
        self.is_merged = True


def test_a_models_own_train_and_eval_are_used():
    model, optimizer, watched = watched_model(FrozenEnds)
    model.eval()
    assert model.pipeline_layer.is_merged
    model.train()
    model.eval_batch(vectors(0, 4))
    assert not model.pipeline_layer.is_merged
    take_modes(watched)
    model.train_batch(vectors(0, 4), optimizer)
    assert take_modes(watched) == [{False}, {True}, {True}]


def test_training_without_gradients_is_refused():
    model = ucx.pipeline.distributed_model(folded(models.dense(2), squared_error))
    with paddle.no_grad(), pytest.raises(ucx.PipelineError, match="gradients are turned off"):
        model.forward_backward_pipeline([ONES, ONES])
