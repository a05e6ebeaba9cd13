"""Splitting a backward pass: the linear layers' weight gradients are left out, and computed afterwards.

A layer computes with a detached weight, so Paddle's own pass finds dX alone, and a tap on the output keeps
what dW needs. A second pass then starts at the weights, which runs their hooks as a whole pass would.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear
from paddle.distributed.fleet.utils.sequence_parallel_utils import (
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
)
from paddle.incubate.nn.functional import fused_linear
from paddle.nn.functional.common import linear as plain_linear

from paddle_ucx.backend import autograd, tensors
from paddle_ucx.backend.layers import Layer
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.patching import replaced

_PARALLEL_LINEARS = (
    ColumnParallelLinear,
    RowParallelLinear,
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
)


@dataclass
class Owed:
    """The dW of one backward pass."""

    products: list[tuple[Tensor, Callable[[], Tensor]]] = field(default_factory=list)
    stock: list[Callable[[], None]] = field(default_factory=list)

    def settle(self) -> None:
        with autograd.without_amp():
            roots = [(autograd.Root(weight), product) for weight, product in self.products]
            self.products.clear()
            autograd.backward_from(roots)
            for work in self.stock:
                work()


class Splitter:
    def __init__(self) -> None:
        self._owed: Owed | None = None

    @contextmanager
    def applied_to(self, model: Layer) -> Iterator[None]:
        """Only for the step, and only where the arithmetic is known to be Paddle's own."""
        with ExitStack() as changes:
            for layer in model.sublayers():
                if isinstance(layer, _PARALLEL_LINEARS) and layer.linear in (plain_linear, fused_linear):
                    changes.enter_context(replaced(layer, linear=partial(self._linear, layer.linear)))
                elif _is_plain_linear(layer):
                    changes.enter_context(replaced(layer, forward=partial(self._forward, layer)))
            yield

    @contextmanager
    def backward_pass(self, *, is_split: bool) -> Iterator[Owed]:
        self._owed = Owed()
        try:
            with autograd.stock_weight_grads_put_off(is_split, self._owed.stock):
                yield self._owed
        finally:
            self._owed = None

    def _forward(self, layer: Layer, input: Tensor) -> Tensor:
        return self._linear(plain_linear, input, layer.weight, layer.bias, layer.name)

    def _linear(
        self, linear: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor = None, name: Any = None
    ) -> Tensor:
        # A weight that is computed, as by weight_norm, has a graph behind it.
        can_wait = paddle.in_dynamic_mode() and tensors.is_parameter(weight) and not weight.stop_gradient
        if not (can_wait and paddle.is_grad_enabled()):
            return linear(x, weight, bias, name=name)
        x = autograd.cast_for_product(x)
        output = linear(x, weight.detach(), bias, name=name)
        output.stop_gradient = False  # it depends on the weight, even if nothing else wants a gradient
        return autograd.tapped(output, x, partial(self._put_off, weight))

    def _put_off(self, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        if self._owed is None:
            raise PipelineError(
                weight.name,
                "the model takes gradients through this layer by itself, during its forward pass",
                "Pass split_linears=False to distributed_model",
            )
        # A copy: Paddle adds a residual's other gradients into the same memory.
        kept = gradient.clone() if gradient.dtype == x.dtype else gradient.astype(x.dtype)
        rows = x.reshape([-1, weight.shape[0]]), kept.reshape([-1, weight.shape[1]])
        self._owed.products.append((weight, partial(_product, *rows, weight.dtype)))


def _is_plain_linear(layer: Layer) -> bool:
    unchanged = "forward" not in vars(layer) and paddle.nn.functional.linear is plain_linear
    return type(layer).forward is paddle.nn.Linear.forward and unchanged


def _product(x: Tensor, gradient: Tensor, dtype: Any) -> Tensor:
    product = paddle.matmul(x, gradient, transpose_x=True)
    return product if product.dtype == dtype else product.astype(dtype)
