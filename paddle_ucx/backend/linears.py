"""Intercepting the matrix products of linear layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend.layers import PARALLEL_LINEARS, fused_linear, plain_linear
from paddle_ucx.backend.protocols import Layer, Tensor, internals


@contextmanager
def intercepted(model: Layer, wrapper: Callable[..., Tensor]) -> Iterator[list[Tensor]]:
    """Make the layers call `wrapper(linear, x, weight, bias, name)` in place of `linear`.

    Yields their weights. Only layers whose arithmetic is known to be Paddle's are changed.
    """
    linear = partial(wrapper, plain_linear)

    def forward(self: Any, input: Tensor) -> Tensor:  # to_static can convert only a method of this form
        return linear(input, self.weight, self.bias, self.name)

    with ExitStack() as patches:
        weights = {}
        for layer in map(internals, model.sublayers()):
            if isinstance(layer, PARALLEL_LINEARS) and layer.linear in (plain_linear, fused_linear):
                patches.enter_context(patching.wrapped(layer, linear=wrapper))
            elif _is_plain_linear(layer):
                patches.enter_context(patching.replaced(layer, forward=MethodType(forward, layer)))
            else:
                continue
            weights[id(layer.weight)] = layer.weight
        yield list(weights.values())


def _is_plain_linear(layer: Layer) -> bool:
    is_unpatched = "forward" not in vars(layer) and paddle.nn.functional.linear is plain_linear
    return type(layer).forward is paddle.nn.Linear.forward and is_unpatched
