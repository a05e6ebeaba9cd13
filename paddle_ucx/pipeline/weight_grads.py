"""Splitting a backward pass: the linear layers' weight gradients are left out, and computed afterwards.

A layer computes with a detached weight, so Paddle's own pass finds dX alone, and a tap on the output keeps
what dW needs. A second pass then starts at the weights, which runs their hooks as a whole pass would.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import paddle

from paddle_ucx.backend import amp, autograd, tensors
from paddle_ucx.backend.layers import (
    PARALLEL_LINEARS,
    Layer,
    fused_linear,
    is_sequence_parallel,
    plain_linear,
)
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.patching import around, replaced

_IN_PARTS = (
    "%s is also used outside its linear layer, so it is no longer split. For the micro-batches under way its "
    "hooks get the gradient in parts, whose sum is right. If they need it whole, pass split_linears=False."
)
_log = logging.getLogger("paddle_ucx")


@dataclass
class Owed:
    """The dW of one backward pass."""

    products: list[tuple[Tensor, Callable[[], Tensor]]] = field(default_factory=list)
    stock: list[Callable[[], None]] = field(default_factory=list)

    def settle(self) -> None:
        self.settle_products()
        with amp.turned_off():
            for work in self.stock:
                work()

    def settle_products(self) -> None:
        with amp.turned_off():
            roots = [(autograd.Root(weight), product) for weight, product in self.products]
            self.products.clear()
            autograd.backward_from(roots)


@dataclass
class _Pass:
    has_forward: bool
    owed: Owed = field(default_factory=Owed)
    tapped: dict[int, Tensor] = field(default_factory=dict)
    deliveries: Counter[int] = field(default_factory=Counter)


class Splitter:
    def __init__(self) -> None:
        self._pass: _Pass | None = None
        self._left_whole: set[int] = set()
        self._refusal: PipelineError | None = None

    @contextmanager
    def applied_to(self, model: Layer) -> Iterator[None]:
        """Only for the step, and only where the arithmetic is known to be Paddle's own."""

        linear = partial(self._linear, plain_linear)

        def forward(self: Layer, input: Tensor) -> Tensor:  # to_static reads only a method of this form
            return linear(input, self.weight, self.bias, self.name)

        with ExitStack() as changes:
            weights = {}
            method: dict[str, Any]
            for layer in model.sublayers():
                if isinstance(layer, PARALLEL_LINEARS) and layer.linear in (plain_linear, fused_linear):
                    method = {"linear": around(layer.linear, self._linear)}
                elif _is_plain_linear(layer):
                    method = {"forward": MethodType(forward, layer)}
                else:
                    continue
                changes.enter_context(replaced(layer, **method))
                weights[id(layer.weight)] = layer.weight
            for weight in filter(self._can_wait, weights.values()):
                changes.callback(weight.register_hook(partial(self._count_delivery, id(weight))).remove)
            try:
                yield
            except OSError as error:  # what Paddle makes of any error in a backward pass
                raise self._refusal or error from error.__cause__

    @contextmanager
    def backward_pass(self, *, is_split: bool, has_forward: bool) -> Iterator[Owed]:
        """With `has_forward`, another micro-batch's forward pass runs meanwhile."""
        current = self._pass = _Pass(has_forward)
        try:
            with autograd.stock_weight_grads_put_off(is_split, current.owed.stock):
                yield current.owed
        finally:
            self._pass = None
        current.deliveries.update({id(weight) for weight, _ in current.owed.products})
        for key, weight in current.tapped.items():
            if current.deliveries[key] > 1 and key not in self._left_whole:
                self._left_whole.add(key)
                _log.warning(_IN_PARTS, weight.name)

    def _count_delivery(self, key: int, _: Tensor) -> None:
        if self._pass:
            self._pass.deliveries[key] += 1

    def _can_wait(self, weight: Tensor) -> bool:
        # A weight that is computed, as by weight_norm, has a graph behind it.
        is_trained = tensors.is_parameter(weight) and not weight.stop_gradient
        # Sequence parallelism counts a weight's gradients, so it may never get one in parts.
        must_be_whole = id(weight) in self._left_whole or is_sequence_parallel(weight)
        return is_trained and not weight.is_complex() and not must_be_whole

    def _linear(
        self, linear: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor = None, name: Any = None
    ) -> Tensor:
        if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled() and self._can_wait(weight)):
            return linear(x, weight, bias, name=name)
        if self._pass and self._pass.owed.products and not self._pass.has_forward:
            # Recompute has come to its next segment. Keeping the last one's tensors would undo its saving.
            self._pass.owed.settle_products()
        x, dtype = amp.for_product(x)
        # CUDA's fused kernel finds the bias's gradient only along with the weight's.
        own_bias = bias if linear is fused_linear and bias is not None and not bias.stop_gradient else None
        output = linear(x, weight.detach(), bias if own_bias is None else bias.detach(), name=name)
        output.stop_gradient = False  # it depends on the weight, even if nothing else wants a gradient
        return autograd.tapped(output, x, partial(self._put_off, weight, x.inplace_version, dtype), own_bias)

    def _put_off(self, weight: Tensor, version: int, dtype: Any, x: Tensor, gradient: Tensor) -> None:
        if self._pass is None:
            cause = "the model takes gradients through this layer by itself, during its forward pass"
            self._refuse(weight, cause, "Pass split_linears=False to distributed_model")
        if x.inplace_version > version:
            self._refuse(weight, "its layer's input was changed in place", "Change a copy instead")
        # A copy: Paddle adds a residual's other gradients into the same memory.
        kept = gradient.clone() if gradient.dtype == dtype else gradient.astype(dtype)
        rows = x.reshape([-1, weight.shape[0]]), kept.reshape([-1, weight.shape[1]])
        self._pass.owed.products.append((weight, partial(_product, *rows, weight.dtype)))
        self._pass.tapped[id(weight)] = weight

    def _refuse(self, weight: Tensor, cause: str, remedy: str) -> NoReturn:
        self._refusal = PipelineError(weight.name, cause, remedy)
        raise self._refusal


def _is_plain_linear(layer: Layer) -> bool:
    unchanged = "forward" not in vars(layer) and paddle.nn.functional.linear is plain_linear
    return type(layer).forward is paddle.nn.Linear.forward and unchanged


def _product(x: Tensor, gradient: Tensor, dtype: Any) -> Tensor:
    return amp.cast(paddle.matmul(amp.cast(x, gradient.dtype), gradient, transpose_x=True), dtype)
