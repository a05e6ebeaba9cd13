"""The pipeline computes what the same model computes in one process."""

import gc
from collections import Counter
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute

import paddle_ucx as ucx
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import (
    Comparison,
    ReferenceModel,
    assert_close,
    hcg,
    local_layers,
    pp_config,
    stage_count,
    v_shaped,
)
from tests.pipeline.jobs import DATA, FOUR, THREE, TWO, TWO_MLUS
from tests.pipeline.models import WIDTH, sentences, squared_error, vectors, word_loss
from tests.pipeline.waiting import wait_until


@runs_on(TWO, TWO_MLUS, THREE, DATA, slow=[FOUR])
def test_a_transformer_trains_with_any_number_of_micro_batches():
    comparison = Comparison(models.transformer(stage_count()), word_loss, sentences)
    for count in stage_count() + 3, stage_count(), 3, 1:
        comparison.step(count)


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_transformer_trains_without_the_early_send():
    comparison = Comparison(models.transformer(stage_count()), word_loss, sentences, early_send=False)
    for count in stage_count() + 1, 2:
        comparison.step(count)


class AwkwardValues(nn.Layer):
    """Hands on all that is awkward to send, and checks what it is handed."""

    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        self.register_buffer("scratch", paddle.zeros([models.MICRO_BATCH, WIDTH]))

    def forward(self, given):
        if isinstance(given, dict):
            hidden, (skip, _, nothing) = given["hidden"].T + given["scratch"], given["nest"]
            assert (type(given["nest"]), nothing, given[7]) == (list, None, ("text", 1.5, True))
            assert list(given["empty"].shape) == [0, WIDTH]
            assert given["scratch"].stop_gradient
            for dtype, tensor in given["kinds"].items():
                assert (tensor.dtype, tensor.astype("float32").tolist()) == (getattr(paddle, dtype), 3)
            assert given["on host"].place.is_cpu_place()
        else:
            hidden = skip = self.linear(given)
        empty = self.linear(paddle.zeros([0, WIDTH]) * hidden.mean())  # as an expert that got no tokens
        hidden = paddle.tanh(self.linear(hidden) + skip) + empty.sum()
        paddle.assign(hidden.detach() / 2, self.scratch)
        return {
            "hidden": hidden.T,
            "nest": [skip, self.unused(hidden), None],
            "scratch": self.scratch,
            "empty": empty,
            "kinds": {name: paddle.to_tensor(3).astype(name) for name in ("int16", "bfloat16", "float64")},
            "on host": paddle.ones([2]).cpu(),
            7: ("text", 1.5, True),
        }


@runs_on(TWO, TWO_MLUS)
def test_awkward_values_cross_between_stages():
    def loss(outputs, targets):
        return squared_error(outputs["hidden"].T, targets)

    comparison = Comparison(models.dense(stage_count(), AwkwardValues), loss, vectors)
    for _ in range(2):
        comparison.step(stage_count() + 1)


@runs_on(TWO, slow=[TWO_MLUS])
def test_the_first_stages_may_be_frozen():
    def freeze(comparison):
        for part in (
            comparison.reference.parts[:2],
            [layer for index, layer in local_layers(comparison.layers).items() if index < 2],
        ):
            for layer in part:
                layer.linear.weight.trainable = layer.linear.bias.trainable = False

    Comparison(models.dense(stage_count() + 1), squared_error, vectors, prepare=freeze).step(3)


@runs_on(TWO, slow=[TWO_MLUS])
def test_delay_scale_loss():
    with pp_config("delay_scale_loss", True):
        Comparison(models.dense(stage_count()), squared_error, vectors).step(5)


def _gradients_with_dropout(layer_options=None, **block_options):
    descriptions = models.transformer(stage_count(), dropout=0.3, **block_options)
    layers = v_shaped(descriptions, word_loss, **layer_options or {})
    model = ucx.pipeline.distributed_model(layers)
    paddle.seed(5)
    losses = [model.forward_backward_pipeline(sentences(0, 4)).item() for _ in range(2)]
    assert abs(losses[0] - losses[1]) > 1e-4, "dropout is off"
    return np.concatenate([losses, *(parameter.grad.numpy().ravel() for parameter in layers.parameters())])


@runs_on(TWO, slow=[TWO_MLUS])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_replays_dropout(reentrant):
    wrap = partial(partial, recompute, use_reentrant=reentrant)
    assert_close(_gradients_with_dropout(recompute=wrap), _gradients_with_dropout(), "gradients")


@runs_on(TWO_MLUS)
def test_recompute_interval_replays_dropout():
    """Paddle offers it on devices only."""
    options = {"recompute_interval": 1, "recompute_ctx": {"mp_group": hcg().get_model_parallel_group()}}
    assert_close(_gradients_with_dropout(options), _gradients_with_dropout(), "gradients")


@runs_on(TWO, TWO_MLUS, slow=[THREE, DATA])
def test_evaluation_gives_outputs_and_losses():
    descriptions = models.transformer(stage_count(), dropout=0.3)
    losses = [word_loss, lambda scores, labels: scores.mean()]
    layers, reference = v_shaped(descriptions, losses), ReferenceModel(descriptions)
    model = ucx.pipeline.distributed_model(layers)
    reference.eval()
    expected = [(reference(inputs), labels) for inputs, labels in sentences(1, 4)]
    # As lists of micro-batches, the form in which PaddleNLP passes them.
    inputs, labels = zip(*sentences(1, 4), strict=True)
    data = [tuple(map(list, zip(*inputs, strict=True))), list(labels)]

    outputs = model.eval_batch(data, return_host_tensor=True)
    assert len(outputs) == (0 if hcg().get_stage_id() else 4)
    for actual, (scores, _) in zip(outputs, expected, strict=False):
        assert actual.place.is_cpu_place()
        assert_close(actual, scores, "outputs")
    for actual, loss in zip(model.eval_batch(data, compute_loss=True), losses, strict=True):
        assert_close(actual, np.mean([loss(*pair).item() for pair in expected]), "loss")
    assert all(parameter.grad is None for parameter in layers.parameters())


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_steps_batch_is_split_and_each_loss_returned():
    def classified(scores, labels):
        return nn.functional.cross_entropy(scores, labels)

    comparison = Comparison(models.dense(stage_count()), classified, None)
    inputs, labels = paddle.concat([x for x, _ in vectors(0, 4)]), paddle.arange(8)
    each = comparison.model.train_batch([inputs, labels], comparison.optimizer, return_micro_batch_loss=True)
    pairs = zip(comparison.reference(inputs).chunk(4), labels.chunk(4), strict=True)
    assert_close(each, [classified(*pair).item() / 4 for pair in pairs], "losses")


@runs_on(TWO, slow=[TWO_MLUS])
def test_fleets_hooks_run():
    layers = v_shaped(models.transformer(stage_count(), head=models.tied(models.Head)), word_loss)
    model, seen = ucx.pipeline.distributed_model(layers), Counter()
    for location in fleet.meta_parallel.pipeline_parallel.PipelineParallelMicroStepLocations:
        model.register_hook(location, lambda location=location, **_: seen.update([location]))
    model.register_backward_pipeline_parallel_hook(7, lambda number: seen.update([number]))
    model.forward_backward_pipeline(sentences(0, 4))
    for registered in model.callbacks.hooks.values():
        registered.clear()
    assert sorted(seen.values()) == [1, 8, 8, 8, 8]


@runs_on(TWO, slow=[TWO_MLUS])
@pytest.mark.parametrize("library", ["paddle", "ucx"])
def test_the_weights_are_saved_and_loaded(tmp_path, library):
    layers = v_shaped(models.transformer(stage_count(), head=models.tied(models.Head)), word_loss)
    model, path = ucx.pipeline.distributed_model(layers), str(tmp_path / "saved")
    saved = [parameter.numpy() for parameter in layers.parameters()]
    ucx.save(path, model) if library == "ucx" else layers.save_state_dict(path)
    for parameter in layers.parameters():
        parameter.set_value(np.zeros(parameter.shape, "float32"))
    ucx.resume(path, model) if library == "ucx" else layers.set_state_dir(path)
    assert all(
        (parameter.numpy() == old).all() for parameter, old in zip(layers.parameters(), saved, strict=True)
    )


@runs_on(TWO)
def test_nothing_outlives_its_micro_batch():
    """Without the collector, which comes too late for tensors that fill a device."""
    model, held = ucx.pipeline.distributed_model(v_shaped(models.dense(stage_count()), squared_error)), []
    allocated = partial(paddle.base.core.host_memory_stat_current_value, "Allocated", 0)
    batch = paddle.ones([4096, WIDTH])
    model.sublayers()[-1].register_forward_post_hook(lambda *_: held[-1].append(allocated()))
    tensor_bytes = batch.size * batch.element_size()
    gc.collect()
    gc.disable()
    try:
        for count in 12, 12, 48:
            held.append([])
            model.accumulate_steps, before = count, allocated()
            model.forward_backward_pipeline(iter([(batch, batch)] * count))
        wait_until(
            lambda: allocated() - before < tensor_bytes, "the transport's threads to drop their tensors"
        )
    finally:
        gc.enable()
    # Up to 10 messages are under way, and each of 4 threads may still hold one. A leak would add 36.
    assert max(held[2]) - max(held[1]) < 16 * tensor_bytes
