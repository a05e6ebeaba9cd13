"""Layers that initialise themselves in their first forward pass."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn.quant.lsq import FakeQuantActLSQPlus

import paddle_ucx as ucx
from tests.samples import assert_same, noise
from tests.state.jobs import train, weights


class Scaling(nn.Layer):
    """Its scale starts from its first batch in training mode, with some noise."""

    def __init__(self):
        super().__init__()
        self.scale = self.create_parameter([4])
        self.inner, self.dropout = nn.Linear(4, 4), nn.Dropout(0.3)
        self.is_ready, self.mask = False, None

    def forward(self, inputs):
        if self.training and not self.is_ready:
            self._start(inputs)
        outputs = self.dropout(self.inner(inputs)) * self.scale
        return outputs * self.mask if self.training else outputs

    def _start(self, inputs):
        self.scale.set_value(1 / inputs.std(0) + paddle.rand([4]))
        self.inner.bias.set_value(inputs.mean(0))
        self.is_ready, self.mask = True, paddle.to_tensor([1.0, 1.0, 1.0, 0.5])


def job(seed):
    paddle.seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), Scaling())
    return model, paddle.optimizer.AdamW(0.05, parameters=model.parameters())


def saved_and_resumed(build, folder, steps):
    """A model, its three losses after the save, and a resumed model with its optimizer."""
    model, optimizer = build(1)
    train(model, optimizer, steps)
    ucx.save(folder, model, optimizer)
    losses = train(model, optimizer, 3)
    resumed, optimizer = build(2)
    ucx.resume(folder, resumed, optimizer)
    return model, losses, resumed, optimizer


@pytest.mark.parametrize("evaluates_first", [False, True])
@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_resume_is_exact_from_before_and_after_the_first_pass(tmp_path, saved_at, evaluates_first):
    model, expected, resumed, optimizer = saved_and_resumed(job, tmp_path / "c", saved_at)
    if evaluates_first:
        resumed.eval()
        resumed(paddle.to_tensor(noise(2, 4)))
        resumed.train()
    assert train(resumed, optimizer, 3) == expected
    assert_same(resumed.state_dict(), weights(model))
    assert "forward" not in vars(resumed[1])


@pytest.mark.parametrize("saved_at", [1, 3, 6])
def test_paddles_own_quantizer_continues_counting_its_first_batches(tmp_path, saved_at):
    def quantized(seed):
        paddle.seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), FakeQuantActLSQPlus(8, batch_init=4))
        return model, paddle.optimizer.SGD(0.01, parameters=model.parameters())

    _, expected, resumed, optimizer = saved_and_resumed(quantized, tmp_path / "c", saved_at)
    assert train(resumed, optimizer, 3) == expected


def test_load_into_keeps_what_it_loaded_and_lets_the_rest_start(tmp_path):
    model, optimizer = job(1)
    train(model, optimizer, 2)
    ucx.save(tmp_path / "c", model)
    loaded, batch = job(2)[0], noise(6, 4)
    ucx.load_into(loaded, tmp_path / "c", keys="*.scale")
    for target in copy.deepcopy(loaded), loaded:
        target[1](paddle.to_tensor(batch))
        assert_same(target[1].scale, model[1].scale.numpy())
        np.testing.assert_allclose(target[1].inner.bias.numpy(), batch.mean(0), rtol=1e-5)


def test_a_layer_that_only_notes_its_first_pass_runs_once(tmp_path):
    class Counting(nn.Linear):
        def forward(self, inputs):
            calls.append(self.has_run)
            self.has_run = True
            return super().forward(inputs)

    layer, calls = Counting(4, 4), []
    layer.has_run = False
    ucx.save(tmp_path / "c", layer)
    ucx.load_into(layer, tmp_path / "c")
    layer(paddle.ones([1, 4]))
    assert calls == [False]
