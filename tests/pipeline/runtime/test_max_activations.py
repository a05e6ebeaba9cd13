"""Steps in the order that the list scheduler finds."""

from itertools import accumulate

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_ucx as ucx
from paddle_ucx.pipeline.schedule.costs import CostModel
from tests.launching import runs_on
from tests.pipeline import comparing, models
from tests.pipeline.comparing import Comparison, stage_count, v_shaped
from tests.pipeline.jobs import DATA, DATA_MLUS, FOUR, ONE, THREE_MLUS, TWO, TWO_MLUS
from tests.pipeline.models import sentences, squared_error, vectors, word_loss

SLOW_LINK, DEAR_HEAD = CostModel(1, 1, 1, 5), CostModel((1, 1, 1, 6), (0, 1, 1, 6), 1, 0)


def _passes(path):
    spans = sorted(comparing.local_spans(path), key=lambda span: span.start)
    return [(span.category, span.args["stage"]) for span in spans if span.category in ("F", "dX", "dW", "B")]


@runs_on(TWO, slow=[TWO_MLUS, THREE_MLUS, FOUR, DATA, DATA_MLUS])
@pytest.mark.parametrize(("limit", "early_send"), [(2, True), (4, False), (12, True)])
def test_it_trains_as_one_process_does_within_the_limit(limit, early_send, tmp_path):
    options = {"max_activations": limit, "early_send": early_send, "trace": tmp_path / "trace.json"}
    comparison = Comparison(models.transformer(stage_count()), word_loss, sentences, **options)
    for count in 7, 9, 1, 9:
        comparison.step(count)
    paddle.distributed.all_gather_object(costs := [], comparison.model._costs)
    assert len(comparison.model._costs.forward) == stage_count()
    assert len(set(costs)) == 1
    held = accumulate({"F": 1, "dX": 0}.get(kind, -1) for kind, _ in _passes(tmp_path / "trace.json"))
    assert max(held, default=0) <= limit
    assert comparison.model.eval_batch(sentences(0, 9), compute_loss=True) > 0


class TrackedDropout(nn.Layer):
    def forward(self, inputs):
        with get_rng_state_tracker().rng_state("order"):
            return nn.functional.dropout(inputs[0], 0.1), *inputs[1:]


@runs_on(TWO, slow=[TWO_MLUS])
@pytest.mark.parametrize("main_grad", [False, True])
def test_no_bit_depends_on_the_order_with_dropout_and_a_tied_weight(main_grad, tmp_path):
    """So a restart, which measures other costs, is exact."""
    if "order" not in get_rng_state_tracker().states_:
        get_rng_state_tracker().add("order", 91)
    results, orders = [], []
    for limit, costs in (12, SLOW_LINK), (12, DEAR_HEAD), (3, SLOW_LINK):
        recomputed = {"recompute": lambda compute: lambda *inputs: recompute(compute, *inputs)}
        embedding, *blocks, head = models.transformer(6, dropout=0.3, **recomputed)
        dropped = [layer for block in blocks for layer in (block, LayerDesc(TrackedDropout))]
        layers = v_shaped([embedding, *dropped, head], word_loss, seg_method=[0, 3, 5, 7, 10])
        if main_grad:
            MixPrecisionLayer(layers)
        model = ucx.pipeline.distributed_model(layers, max_activations=limit, trace=tmp_path / "trace.json")
        model._costs, model.accumulate_steps = costs, 8
        with ucx.rng.fork():
            losses = [model.forward_backward_pipeline(sentences(0, 8)).item() for _ in range(2)]
        gradients = [getattr(weight, "main_grad", weight.grad).numpy() for weight in layers.parameters()]
        results.append([losses, gradients])
        orders.append(tuple(_passes(tmp_path / "trace.json")))
    assert len(set(orders)) == 3
    assert results[0][0][0] != results[0][0][1], "dropout is off, or repeats"
    np.testing.assert_equal(results[1:], [results[0]] * 2)


@runs_on(ONE)
def test_a_ranks_stages_draw_other_numbers_than_each_other_and_than_before():
    draws = []
    stage = models.stage_with(lambda self, x: (draws.append(paddle.rand([1]).item()), self.linear(x))[1])
    model = ucx.pipeline.distributed_model(v_shaped(models.dense(2, stage), squared_error), max_activations=4)
    for _ in range(3):
        model.forward_backward_pipeline(vectors(0, 4))
    assert len(set(draws)) == 24


@runs_on(TWO)
def test_a_limit_that_is_too_low_or_differs_is_refused():
    with pytest.raises(ucx.PipelineError, match="from 2 up"):
        ucx.pipeline.distributed_model(comparing.dense_model(), max_activations=1)
    with pytest.raises(ucx.PipelineError, match="max_activations: rank 0 has 6 and rank 1 has 7"):
        ucx.pipeline.distributed_model(
            comparing.dense_model(), max_activations=6 + paddle.distributed.get_rank()
        )
