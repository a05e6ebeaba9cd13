"""The emulated MLU's kernels against the CPU's."""

from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle.base.framework import flag_guard
from paddle.nn import functional

from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.pipeline import models
from tests.pipeline.comparing import ReferenceModel

pytestmark = runs_on(MLU)


@contextmanager
def on_the_cpu():
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device("mlu:0")


@pytest.fixture(autouse=True)
def _late_and_without_fallback():
    plugin_device.set_delay(1)
    with flag_guard("FLAGS_enable_api_kernel_fallback", False):
        yield
    plugin_device.set_delay(0)


class Training:
    def __init__(self):
        self.model, random = ReferenceModel(models.transformer(4)), np.random.default_rng(0)
        self.weights = self.model.parameters()
        for weight in self.weights:
            weight.set_value(random.standard_normal(weight.shape, "float32") / 4)
        clip = paddle.nn.ClipGradByGlobalNorm(0.05)
        self.optimizer = paddle.optimizer.AdamW(0.01, epsilon=1e-3, parameters=self.weights, grad_clip=clip)
        self.batches = list(models.sentences(0, 2))

    def step(self):
        for inputs, labels in self.batches:
            models.word_loss(self.model(inputs), labels).backward()
        gradients = [weight.grad.clone() for weight in self.weights]
        self.optimizer.step()
        self.optimizer.clear_grad()
        return [*gradients, *(weight.clone() for weight in self.weights)]


def test_a_training_step_never_waits_for_the_stream_and_computes_what_the_cpu_does():
    with on_the_cpu():
        on_cpu = Training()
        expected = on_cpu.step() + on_cpu.step()
    plugin_device.set_delay(0)
    training = Training()
    results = training.step()  # Paddle waits while it creates the optimizer's state
    plugin_device.set_delay(2000)
    paddle.ones([1])
    blocker = paddle.device.current_stream().record_event()
    plugin_device.set_delay(1)
    results += training.step()
    assert not blocker.query(), "the host waited for the stream"
    for result, wanted in zip(results, expected, strict=True):
        assert result.place.is_custom_place()
        np.testing.assert_allclose(result.numpy(), wanted.numpy(), rtol=0, atol=1e-5)


def _masks(x, y):
    above, below = x > y, x < 1
    logical = paddle.logical_or(paddle.logical_and(above, below), paddle.logical_not(x <= y))
    return paddle.stack([logical, above & below, above | below, x >= y, x == x, x != y, paddle.isfinite(x)])


def _written_through_views(x, y):
    result = y.detach().clone()
    result[:, 1:3].fill_(2)
    result[1].add_(x.detach()[2])
    result.T[0].zero_()
    return result.scale_(3)


# Each takes two positive tensors of shape [4, 6].
OPERATORS = {
    "arithmetic": lambda x, y: (x - y[0]) * y / (x + y[:, :1]) / 2 + paddle.add_n([x, y, x]),
    "powers": lambda x, y: x**3 + x.square() + x.rsqrt() + y.exp() + y.log() + y.detach().sqrt(),
    "waves": lambda x, y: x * y.detach().sin().abs() + y.detach().cos(),
    "bounds": lambda x, y: x.clip(0.8, 1.2) + y.maximum(x) + y.detach().minimum(x.detach()),
    "activations": lambda x, y: functional.relu(x - 1) + functional.gelu(y) + functional.silu(x) + y.tanh(),
    "normalized": lambda x, y: functional.softmax(functional.layer_norm(x, 6, y[0], y[1])),
    "reductions": lambda x, y: x.sum(0) + x.mean(1, keepdim=True) + y.mean() + y.detach().max(),
    "running sums": lambda x, y: x * y.detach().cumsum(-1),
    "gated": lambda x, y: functional.swiglu(x, y) + y.detach().min() ** x.detach(),
    "norms": lambda x, y: x.norm(2, 0) + paddle._C_ops.norm(y.detach(), 1, 1e-6, False)[0],
    "product": lambda x, y: paddle.matmul(x.reshape([2, 2, 6]), y, transpose_y=True),
    "joined": lambda x, y: paddle.concat([paddle.stack([x, y]).reshape([8, 6]), *x.split([1, 3])]).chunk(2)[
        1
    ],
    "views": lambda x, y: x.T[1:3].unsqueeze(0).expand([3, 2, 4]) + y[:1, 2:].squeeze(0),
    "written_through_views": _written_through_views,
    "selected": lambda x, y: paddle.where(x > y, x.tril(), y.detach().triu()) + paddle.ones_like(x),
    "copied": lambda x, y: functional.pad(y.detach().tile([2, 1]).gather(paddle.arange(3, 7)), [0, 1, 2, 0]),
    "masks": _masks,
    "tests": lambda x, y: paddle.stack([(x > y).all(0), (x > y).any(0)]),
    "one_hot": lambda x, y: functional.one_hot(x.argmax(1), 6),
    "loss": lambda x, y: functional.cross_entropy(
        functional.embedding(paddle.arange(3), x), paddle.arange(3)
    ),
}


def _result_and_gradients(operator, dtype):
    random = np.random.default_rng(0)
    # Half precision holds these exactly.
    inputs = [paddle.to_tensor(random.permutation(24).reshape(4, 6).astype("f4") / 16 + 0.5) for _ in "xy"]
    for tensor in inputs:
        tensor.stop_gradient = False
    result = operator(*(tensor.astype(dtype) for tensor in inputs)).astype("float32")
    if not result.stop_gradient:
        result.backward(paddle.to_tensor(random.random(result.shape, "float32")))
    return [result.numpy(), *(tensor.grad.numpy() for tensor in inputs if tensor.grad is not None)]


@pytest.mark.parametrize("strided", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 5e-3), ("bfloat16", 4e-2)])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, dtype, tolerance, strided):
    with flag_guard("FLAGS_use_stride_kernel", strided):
        with on_the_cpu():
            expected = _result_and_gradients(OPERATORS[name], "float32")
        results = _result_and_gradients(OPERATORS[name], dtype)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def test_a_class_out_of_range_is_a_row_of_zeros():
    assert functional.one_hot(paddle.to_tensor([-1, 1, 2]), 2).tolist() == [[0, 0], [0, 1], [0, 0]]


def test_an_operator_that_the_device_lacks_is_refused():
    with pytest.raises(RuntimeError, match="`lgamma` is not registered"):
        paddle.ones([2]).lgamma()
