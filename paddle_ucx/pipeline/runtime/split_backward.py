"""Splitting a backward pass: the linear layers' weight gradients are left out, and computed afterwards.

A layer computes with a detached weight, so Paddle's backward pass finds dX alone, and a hook on the output
keeps what dW needs. A second pass then starts at the weights, which runs their hooks as an unsplit one would.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import paddle

from paddle_ucx.backend import amp, autograd, linears, tensors
from paddle_ucx.backend.layers import fused_linear, is_sequence_parallel
from paddle_ucx.backend.protocols import DType, Layer, Tensor
from paddle_ucx.errors import PipelineError

_USED_ELSEWHERE = (
    "%s is also used outside its linear layer, so it is no longer split. For the micro-batches under way its "
    "hooks get the gradient in parts, whose sum is right. If they need it at once, pass split_linears=False."
)
_log = logging.getLogger("paddle_ucx")


@dataclass
class DeferredWeightGrads:
    """The dW of one backward pass, still to be computed."""

    linears: list[tuple[Tensor, autograd.LazyGradient]] = field(default_factory=list)
    from_store: list[Callable[[], None]] = field(default_factory=list)  # what layers put in WeightGradStore

    def compute(self) -> None:
        self.compute_linears()
        with amp.disabled():
            for function in self.from_store:
                function()

    def compute_linears(self) -> None:
        with amp.disabled():
            roots = [(autograd.BackwardRoot(weight), gradient) for weight, gradient in self.linears]
            self.linears.clear()
            autograd.backward_from(roots)


@dataclass
class _BackwardPass:
    """What the running backward pass has seen. Weights are keyed by their `id`."""

    has_forward: bool
    deferred: DeferredWeightGrads = field(default_factory=DeferredWeightGrads)
    split_weights: dict[int, Tensor] = field(default_factory=dict)
    gradient_counts: Counter[int] = field(default_factory=Counter)


class SplitBackward:
    """The splitting of one model's backward passes into dX and dW."""

    def __init__(self) -> None:
        self._pass: _BackwardPass | None = None
        self._unsplit_weights: set[int] = set()
        self._error: PipelineError | None = None

    @contextmanager
    def applied_to(self, model: Layer) -> Iterator[None]:
        """Split the model's linear layers within the block."""
        with linears.intercepted(model, self._linear) as weights, ExitStack() as hooks:
            for weight in filter(self._can_defer, weights):
                hooks.callback(weight.register_hook(partial(self._count_gradient, id(weight))).remove)
            try:
                yield
            except OSError as error:  # what Paddle makes of any error in a backward pass
                raise self._error or error from error.__cause__

    @contextmanager
    def backward_pass(self, *, is_split: bool, has_forward: bool) -> Iterator[DeferredWeightGrads]:
        """With `has_forward`, another micro-batch's forward pass runs meanwhile."""
        current = self._pass = _BackwardPass(has_forward)
        try:
            with autograd.defer_weight_grad_store(is_split, current.deferred.from_store):
                yield current.deferred
        finally:
            self._pass = None
        current.gradient_counts.update({id(weight) for weight, _ in current.deferred.linears})
        for key, weight in current.split_weights.items():
            if current.gradient_counts[key] > 1 and key not in self._unsplit_weights:
                self._unsplit_weights.add(key)
                _log.warning(_USED_ELSEWHERE, weight.name)

    def _count_gradient(self, key: int, _: Tensor) -> None:
        if self._pass:
            self._pass.gradient_counts[key] += 1

    def _can_defer(self, weight: Tensor) -> bool:
        # A weight that is computed, as by weight_norm, has a graph behind it.
        is_trained = tensors.is_parameter(weight) and not weight.stop_gradient
        # Sequence parallelism counts a weight's gradients, so it may never get one in parts.
        must_stay_unsplit = id(weight) in self._unsplit_weights or is_sequence_parallel(weight)
        return is_trained and not weight.is_complex() and not must_stay_unsplit

    def _linear(
        self,
        linear: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        name: str | None = None,
    ) -> Tensor:
        if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled() and self._can_defer(weight)):
            return linear(x, weight, bias, name=name)
        if self._pass and self._pass.deferred.linears and not self._pass.has_forward:
            # Recompute has come to its next segment. Keeping the last one's tensors would undo its saving.
            self._pass.deferred.compute_linears()
        x, dtype = amp.cast_for_matmul(x)
        # CUDA's fused kernel finds the bias's gradient only along with the weight's.
        fused_bias = bias if linear is fused_linear and bias is not None and not bias.stop_gradient else None
        output = linear(x, weight.detach(), bias if fused_bias is None else fused_bias.detach(), name=name)
        output.stop_gradient = False  # it depends on the weight, even if nothing else requires a gradient
        defer = partial(self._defer, weight, x.inplace_version, dtype)
        return autograd.with_gradient_hook(output, x, defer, fused_bias)

    def _defer(self, weight: Tensor, version: int, dtype: DType, x: Tensor, gradient: Tensor) -> None:
        if self._pass is None:
            cause = "the model takes gradients through this layer by itself, during its forward pass"
            self._refuse(weight, cause, "Pass split_linears=False to distributed_model")
        if x.inplace_version > version:
            self._refuse(weight, "its layer's input was changed in place", "Change a copy instead")
        # A copy: Paddle adds a residual's other gradients into the same memory.
        saved = gradient.clone() if gradient.dtype == dtype else gradient.astype(dtype)
        matrices = x.reshape([-1, weight.shape[0]]), saved.reshape([-1, weight.shape[1]])
        self._pass.deferred.linears.append((weight, partial(_weight_gradient, *matrices, weight.dtype)))
        self._pass.split_weights[id(weight)] = weight

    def _refuse(self, weight: Tensor, cause: str, remedy: str) -> NoReturn:
        self._error = PipelineError(weight.name, cause, remedy)
        raise self._error


def _weight_gradient(x: Tensor, gradient: Tensor, dtype: DType) -> Tensor:
    return amp.cast(paddle.matmul(amp.cast(x, gradient.dtype), gradient, transpose_x=True), dtype)
