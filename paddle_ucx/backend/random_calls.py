"""One small call of each of Paddle's random operators, on the current device, for `doctor`."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.incubate.nn import functional as fused
from paddle.nn import functional

from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import Tensor

_SHAPE = [16, 32]
# How Paddle's messages begin where a device or a build has no kernel for a call.
_NO_KERNEL = "(NotFound)", "(Unimplemented)", "(Unavailable)"


def digest_of_draw(operator: str) -> str | None:
    """None if the device or the build lacks the operator."""
    try:
        with paddle.no_grad():
            values = CALLS[operator]().numpy()
    except Exception as error:
        if any(mark in str(error) for mark in _NO_KERNEL):
            return None
        raise
    return hashlib.sha256(values.tobytes()).hexdigest()


def _filled(value: float, shape: list[int] = _SHAPE) -> Any:
    return paddle.to_tensor(np.full(shape, value, np.float32))


def _truncated_gaussian() -> Any:
    initializer = paddle.nn.initializer.TruncatedNormal()
    return paddle.create_parameter(_SHAPE, "float32", default_initializer=initializer)


def _attention() -> Any:
    dtype = np.float32 if places.current_device() == places.HOST else np.float16
    heads = paddle.to_tensor(np.linspace(-1, 1, 8192).reshape(1, 64, 2, 64).astype(dtype))
    return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)


def _rnn() -> Any:
    # An MLU's kernel takes one layer, and so has no dropout.
    layers = 1 if places.kind_of(places.current_device()) == "mlu" else 2
    return paddle.nn.LSTM(32, 8, layers, dropout=0.5)(_filled(0.5, [2, *_SHAPE]))[0]


def _fractional_pool() -> Any:
    image = paddle.to_tensor(np.arange(97 * 89, dtype=np.float32).reshape(1, 1, 97, 89))
    return functional.fractional_max_pool2d(image, [41, 37])


def _class_centers() -> Any:
    return functional.class_center_sample(paddle.to_tensor([1, 2]), 1000, 32, group=False)[1]


CALLS: dict[str, Callable[[], Tensor]] = {
    "uniform": lambda: paddle.rand(_SHAPE, "float32"),
    "uniform_": lambda: _filled(0).uniform_(),
    "gaussian": lambda: paddle.randn(_SHAPE, "float32"),
    "normal_": lambda: _filled(0).normal_(),
    "truncated_gaussian": _truncated_gaussian,
    "randint": lambda: paddle.randint(0, 1000, _SHAPE),
    "randperm": lambda: paddle.randperm(100),
    "bernoulli": lambda: paddle.bernoulli(_filled(0.5)),
    "binomial": lambda: paddle.binomial(_filled(20), _filled(0.5)),
    "poisson": lambda: paddle.poisson(_filled(5)),
    "exponential_": lambda: _filled(0).exponential_(),
    "standard_gamma": lambda: paddle.standard_gamma(_filled(2)),
    "dirichlet": lambda: paddle.distribution.Dirichlet(_filled(2)).sample(),
    "multinomial": lambda: paddle.multinomial(_filled(1)),
    "multinomial of several": lambda: paddle.multinomial(_filled(1), 4, replacement=True),
    "top_p_sampling": lambda: paddle.tensor.top_p_sampling(_filled(1 / 32), _filled(0.9, [16, 1]))[1],
    "gumbel_softmax": lambda: functional.gumbel_softmax(_filled(0)),
    "rrelu": lambda: functional.rrelu(_filled(-1)),
    "fractional_max_pool2d": _fractional_pool,
    "class_center_sample": _class_centers,
    "dropout": lambda: functional.dropout(_filled(1), 0.5),
    "fused_dropout_add": lambda: fused.fused_dropout_add(_filled(1), _filled(0), 0.5),
    "attention": _attention,
    "rnn": _rnn,
}
