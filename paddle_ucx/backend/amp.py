"""Keeping AMP to the model's own arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.amp.auto_cast import amp_global_state

from paddle_ucx import patching
from paddle_ucx.backend.tensors import Tensor

_OFF = paddle.base.core.AmpLevel.O0
_PRODUCTS = {"matmul", "matmul_v2", "linear_v2", "fused_gemm_epilogue"}


@contextmanager
def no_casts() -> Iterator[None]:
    """For operators that only move values. AMP casts even a reshape, at level OD or without promotion."""
    tracer = paddle.framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, _OFF
    try:
        yield
    finally:
        tracer._amp_level = level


def turned_off() -> AbstractContextManager[Any]:
    """For backward passes: Paddle's own guard also arms master_grad. It takes a while even if it is idle."""
    is_idle = not _is_on() and not amp_global_state().use_master_grad
    return nullcontext() if is_idle else paddle.amp.auto_cast(enable=False)


def kept_scaling(scaler: Any) -> AbstractContextManager[None]:
    """A scaler turns itself off unless the latest guard was for float16, and only one rank would notice."""

    def scale(stock: Callable[[Tensor], Tensor], var: Tensor) -> Tensor:
        with paddle.amp.auto_cast(enable=False, dtype="float16"):
            return stock(var)

    return patching.wrapped(scaler, scale=scale) if scaler else nullcontext()


def for_product(x: Tensor) -> tuple[Tensor, Any]:
    """A linear layer's input and the dtype of its dW. AMP's cast is made here, so dX and dW share it."""
    if not _is_on() or x.dtype not in (paddle.float32, paddle.float16, paddle.bfloat16):
        return x, x.dtype
    tracer = paddle.framework._dygraph_tracer()
    _, blocked = tracer._get_amp_op_list()
    if not _PRODUCTS.isdisjoint(blocked):
        return x, paddle.float32
    dtype = getattr(paddle, tracer._amp_dtype)
    return cast(x, dtype), dtype


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def _is_on() -> bool:
    return bool(paddle.framework._dygraph_tracer()._amp_level != _OFF)
