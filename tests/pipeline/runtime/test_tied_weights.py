"""Weights that several stages use."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc

import paddle_ucx as ucx
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import Comparison, hcg, stage_count, v_shaped
from tests.pipeline.jobs import FOUR, ONE, TWO, TWO_MLUS
from tests.pipeline.models import WIDTH, sentences, squared_error, vectors, word_loss


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_head_of_another_class_is_tied():
    descriptions = models.transformer(stage_count(), head=models.tied(models.Head))
    comparison = Comparison(descriptions, word_loss, sentences, split_linears=False)
    for _ in range(2):
        comparison.step(3)


@runs_on(TWO, slow=[TWO_MLUS, FOUR])
def test_a_weight_is_tied_across_ranks():
    descriptions = models.transformer(stage_count() - 1)
    descriptions.insert(-1, models.tied(forward=models.mix_words_in))
    bounds = [*range(stage_count() - 2), len(descriptions) - 2, len(descriptions) - 1]
    comparison = Comparison(descriptions, word_loss, sentences, layer_options={"seg_method": bounds})
    assert bool(comparison.layers.shared_comm) == (hcg().get_stage_id() < 2)
    # The second rank's copy of the layer also has position embeddings, which nothing there uses or trains.
    if hcg().get_stage_id() == 1:
        unused = comparison.layers.shared_layers["words"].positions.weight
        comparison.pairs = [pair for pair in comparison.pairs if pair[0] is not unused]
    for _ in range(2):
        comparison.step(3)


class Table(nn.Layer):
    def __init__(self, weight=None, scale=1):
        super().__init__()
        self.weight = self.create_parameter([WIDTH, WIDTH]) if weight is None else weight
        self.bias = self.create_parameter([WIDTH], is_bias=True)

    def forward(self, x):
        return x @ self.weight + self.bias


@runs_on(ONE)
@pytest.mark.parametrize(
    "describe",
    [
        lambda forward: LocalSharedLayerDesc("table", Table, forward),
        lambda forward: SharedLayerDesc("table", Table, forward, scale=np.ones(2)),
    ],
    ids=["local", "shared"],
)
def test_a_tied_layer_behind_a_forward_func_has_parameters_of_its_own(describe):
    layers = v_shaped([describe(None), describe(Table.forward)], squared_error)
    assert sorted(len(parameter.shape) for parameter in layers.parameters()) == [1, 1, 2]
    optimizer = paddle.optimizer.SGD(0.1, parameters=layers.parameters())
    ucx.pipeline.distributed_model(layers).train_batch(vectors(0, 4), optimizer)
    assert all(parameter.numpy().any() for parameter in layers.parameters())
