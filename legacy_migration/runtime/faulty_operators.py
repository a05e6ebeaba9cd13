"""Calls that Paddle 3's static programs get wrong, made in a way that is right."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import pir

from legacy_migration.errors import MigrationError
from paddle_ucx._util import patching

_EINSUM_FLAG = "FLAGS_new_einsum"
_INTERPOLATIONS = [f"{mode}_interp" for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")]


@contextmanager
def avoided(has_distributed_tensors: bool) -> Iterator[None]:
    with (
        _einsum_by_parts() if has_distributed_tensors else nullcontext(),
        patching.wrapped(paddle._C_ops, set_value_=_set_value, cumsum=_cumsum),
        patching.wrapped(paddle._C_ops, **dict.fromkeys(_INTERPOLATIONS, _interpolate)),
    ):
        yield


@contextmanager
def _einsum_by_parts() -> Iterator[None]:
    """The einsum operator crashes on distributed tensors. This has Paddle use matmul and transpose."""
    before, os.environ[_EINSUM_FLAG] = os.environ.get(_EINSUM_FLAG, "1"), "0"
    try:
        yield
    finally:
        os.environ[_EINSUM_FLAG] = before


def _interpolate(interpolate: Callable[..., Any], tensor: Any, *arguments: Any, **named: Any) -> Any:
    if isinstance(tensor, pir.Value) and tensor.is_dist():
        cause = "Paddle crashes on it with tensor or pipeline parallelism"
        raise MigrationError("interpolate", cause, "Resize in the dataset, or use data parallelism alone")
    return interpolate(tensor, *arguments, **named)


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
