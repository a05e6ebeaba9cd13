"""Keeping AMP to the model's own arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import paddle
from paddle.amp.auto_cast import amp_global_state

from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import DType, Tensor

_OFF = paddle.base.core.AmpLevel.O0
_OFF_NUMBER = int(_OFF)
_NOTHING = nullcontext()
_MATMULS = {"matmul", "matmul_v2", "linear_v2", "fused_gemm_epilogue"}


class GradScaler(Protocol):
    """A `paddle.amp.GradScaler`."""

    def scale(self, var: Tensor) -> Tensor: ...


def no_casts() -> AbstractContextManager[None]:
    """Turn casts off for operators that only move values: at level OD, AMP would cast even a reshape."""
    return _level_off() if _is_on() else _NOTHING


@contextmanager
def _level_off() -> Iterator[None]:
    settings = paddle.base.core._get_amp_attrs()
    level, settings._amp_level = settings._amp_level, _OFF
    try:
        yield
    finally:
        settings._amp_level = level


def disabled() -> AbstractContextManager[object]:
    """Turn AMP off for a backward pass. `auto_cast` is slow, and needed only under AMP or master_grad."""
    is_idle = not _is_on() and not amp_global_state().use_master_grad
    return _NOTHING if is_idle else paddle.amp.auto_cast(enable=False)


def scaler_kept_enabled(scaler: GradScaler | None) -> AbstractContextManager[None]:
    """A scaler turns itself off unless the latest guard was for float16, and only one rank would notice."""

    def scale(original: Callable[[Tensor], Tensor], var: Tensor) -> Tensor:
        with paddle.amp.auto_cast(enable=False, dtype="float16"):
            return original(var)

    return patching.wrapped(scaler, scale=scale) if scaler else nullcontext()


def cast_for_matmul(x: Tensor) -> tuple[Tensor, DType]:
    """A linear layer's input and the dtype of its dW. AMP's cast is made here, so dX and dW share it."""
    if not _is_on() or x.dtype not in (paddle.float32, paddle.float16, paddle.bfloat16):
        return x, x.dtype
    tracer = paddle.framework._dygraph_tracer()
    _, black_list = tracer._get_amp_op_list()
    if not _MATMULS.isdisjoint(black_list):
        return x, paddle.float32
    dtype = getattr(paddle, tracer._amp_dtype)
    return cast(x, dtype), dtype


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def _is_on() -> bool:
    # The tracer's, which a static graph follows too. Comparing the numbers is faster.
    return int(paddle.base.core._get_amp_attrs()._amp_level) != _OFF_NUMBER
