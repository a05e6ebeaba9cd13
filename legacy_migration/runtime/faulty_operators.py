"""Calls that Paddle 3's static programs get wrong, made in a way that is right."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle import pir

from paddle_ucx._util import patching


def avoided() -> AbstractContextManager[None]:
    return patching.wrapped(paddle._C_ops, set_value_=_set_value, cumsum=_cumsum)


def _set_value(set_value: Callable[..., Any], tensor: Any, *arguments: Any) -> Any:
    """After `x[0] = 1` the gradient still reaches `x[0]`, but not if the number is a tensor."""
    if not isinstance(tensor, pir.Value) or tensor.stop_gradient:
        return set_value(tensor, *arguments)
    *position, shape, numbers = arguments
    value = paddle.assign(np.reshape(numbers, shape)).astype(tensor.dtype)
    return paddle._C_ops.set_value_with_tensor_(tensor, value, *position)


def _cumsum(cumsum: Callable[..., Any], tensor: Any, axis: Any, *options: Any, **named: Any) -> Any:
    """For a distributed tensor, a negative axis corrupts the heap."""
    is_negative = isinstance(axis, int) and axis < 0 and not options[0]  # the first says to flatten
    return cumsum(
        tensor, axis + len(tensor.shape) if is_negative and tensor.shape else axis, *options, **named
    )
