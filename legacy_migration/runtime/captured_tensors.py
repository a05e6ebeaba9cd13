"""Weights and other tensors in lambdas and nested functions, which to_static runs as they are.

There `weight * weight` would crash, or be computed once and have no gradient. In 2.6's static mode it was
part of the program.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import pir
from paddle.pir.core import _convert_into_value

from paddle_ucx._util import patching

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
_BINARY = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")]
_BINARY += [f"__{name}__" for name in ("lt", "le", "gt", "ge")]
_METHODS = [*_BINARY, "__neg__", "__abs__", "__getitem__", "clone", "detach"]


@contextmanager
def traced_as_values() -> Iterator[None]:
    with (
        patching.wrapped(pir.Value, **dict.fromkeys(_BINARY, _with_values)),
        patching.replaced(paddle.Tensor, **{name: _method_of_value(name) for name in _METHODS}),
    ):
        yield


def _with_values(method: Callable[..., Any], *operands: object) -> Any:
    return method(*map(_convert_into_value, operands))


def _method_of_value(name: str) -> Callable[..., Any]:
    eager = getattr(paddle.Tensor, name)

    def method(tensor: paddle.Tensor, *arguments: object) -> Any:
        if paddle.in_dynamic_mode():
            return eager(tensor, *arguments)
        return getattr(_convert_into_value(tensor), name)(*arguments)

    return method
