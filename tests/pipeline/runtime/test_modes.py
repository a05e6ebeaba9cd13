"""Training mode and eval mode."""

from contextlib import nullcontext
from functools import partial

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import recompute

import paddle_ucx as ucx
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import Comparison, local_layers, stage_count, v_shaped
from tests.pipeline.jobs import ONE, THREE, TWO
from tests.pipeline.models import WIDTH, Dense, squared_error, vectors


class ModeDependent(Dense):
    """What it computes and what it remembers depend on its mode. Nothing is random."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1D(WIDTH, epsilon=1.0)

    def forward(self, x):
        return self.norm(super().forward(x)) * (1.0 if self.training else 0.5)


def _modes(layer):
    return [sublayer.training for sublayer in layer.sublayers(include_self=True)]


def _assert_same_modes(comparison):
    """The reference model's modes are the expected ones."""
    for index, layer in local_layers(comparison.layers).items():
        assert _modes(layer) == _modes(comparison.reference.parts[index]), f"the modes of layer {index}"


@runs_on(TWO, slow=[THREE])
def test_layers_keep_their_modes():
    last, middle = stage_count() - 1, stage_count() // 2
    comparison = Comparison(models.dense(stage_count(), ModeDependent), squared_error, vectors)

    def switch(method, *indices):
        for index in indices:
            getattr(comparison.reference.parts[index], method)()
            if layer := local_layers(comparison.layers).get(index):
                getattr(layer, method)()

    def check():
        for _ in range(2):
            comparison.step(3)
            comparison.model.eval_batch(vectors(0, 3), compute_loss=True)
            _assert_same_modes(comparison)

    switch("eval", 1)
    check()

    # Only one layer trains, and only its rank can see that.
    for index in last, middle:
        for model in comparison.model, comparison.reference:
            model.eval()
        switch("train", index)
        check()

    for model in comparison.model, comparison.layers:
        model.eval()
        comparison.reference.train()
        check()


class Watched(Dense):
    """A layer that records the mode of each of its passes."""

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
    layers = v_shaped(descriptions, nn.MSELoss(), layer_class)
    watched = [layer for layer in layers.sublayers() if isinstance(layer, Watched)]
    optimizer = paddle.optimizer.SGD(0.1, parameters=layers.parameters())
    return ucx.pipeline.distributed_model(layers), optimizer, watched


def take_modes(watched):
    modes = [set(layer.modes) for layer in watched]
    for layer in watched:
        layer.modes.clear()
    return modes


@runs_on(ONE)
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


@runs_on(ONE)
def test_only_train_batch_switches_a_model_that_is_entirely_in_eval_mode():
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


@runs_on(ONE)
def test_a_model_whose_layers_were_each_put_in_eval_mode_trains_so():
    model, optimizer, watched = watched_model()
    for layer in local_layers(model.pipeline_layer).values():
        layer.eval()
    model.train_batch(vectors(0, 4), optimizer)
    assert take_modes(watched) == [{False}] * 3


@runs_on(ONE)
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


@runs_on(ONE)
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
