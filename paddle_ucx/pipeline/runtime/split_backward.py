"""Splitting a backward pass: the linear layers' weight gradients are left out, and computed afterwards.

A layer computes with a detached weight, so Paddle's backward pass finds dX alone, and a hook on the output
keeps what dW needs. Whatever else reaches the weight is caught by its proxy. A second pass then starts at the
weights with both parts, which runs their hooks as an unsplit one would.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import paddle

from paddle_ucx.backend import amp, autograd, grad_calls, linears, tensors
from paddle_ucx.backend.layers import fused_linear, is_sequence_parallel
from paddle_ucx.backend.protocols import DType, Layer, Tensor
from paddle_ucx.backend.weight_proxies import WeightProxy
from paddle_ucx.errors import PipelineError

# By weight, the parts of its gradient. There is none if the model has accumulated it by itself.
_Parts = dict[WeightProxy, list[autograd.LazyGradient]]


@dataclass
class DeferredWeightGrads:
    """The dW of one backward pass, still to be computed."""

    parts: _Parts = field(default_factory=dict)
    from_store: list[Callable[[], None]] = field(default_factory=list)  # what layers put in WeightGradStore

    def compute(self) -> None:
        with amp.disabled():
            _accumulate(self.parts)
            for function in self.from_store:
                function()


class SplitBackward:
    """The splitting of one model's backward passes into dX and dW."""

    def __init__(self) -> None:
        self._proxies: dict[int, WeightProxy] = {}  # by the id of the weight
        self._reached: set[int] = set()  # the proxies that the running backward pass is done with
        self._deferred: DeferredWeightGrads | None = None  # of the running backward pass
        self._has_forward = self._are_proxies_installed = False
        self._error: PipelineError | None = None

    @contextmanager
    def applied_to(self, model: Layer) -> Iterator[None]:
        """Split the model's linear layers within the block."""
        with linears.intercepted(model, self._linear) as weights, ExitStack() as stack:
            stack.callback(self._proxies.clear)
            stack.callback(self._reached.clear)
            stack.enter_context(grad_calls.watched())
            for weight in filter(_can_defer, weights):
                proxy = WeightProxy(weight, partial(self._reached.add, id(weight)))
                self._proxies[id(weight)] = proxy
                stack.enter_context(proxy.in_use())
            try:
                yield
            except OSError as error:  # what Paddle makes of any error in a backward pass
                raise self._error or error from error.__cause__

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._set_proxies(installed=True)
        try:
            yield
        finally:
            self._set_proxies(installed=False)

    @contextmanager
    def backward_pass(self, *, is_split: bool, has_forward: bool) -> Iterator[DeferredWeightGrads]:
        """With `has_forward`, another micro-batch's forward pass runs meanwhile."""
        deferred = self._deferred = DeferredWeightGrads()
        self._has_forward = has_forward
        self._set_proxies(installed=True)  # recompute runs the forward pass again
        try:
            with autograd.defer_weight_grad_store(is_split, deferred.from_store):
                yield deferred
        finally:
            self._set_proxies(installed=False)
            self._deferred = None
        deferred.parts = self._take_parts(deferred, self._proxies)

    def _set_proxies(self, *, installed: bool) -> None:
        self._are_proxies_installed = installed
        for proxy in self._proxies.values():
            proxy.install() if installed else proxy.remove()

    def _take_parts(self, deferred: DeferredWeightGrads, keys: Iterable[int]) -> _Parts:
        """The deferred products of those weights, and what has come to them in other ways."""
        taken: _Parts = {}
        for key in keys:
            proxy = self._proxies[key]
            parts = deferred.parts.pop(proxy, [])
            if (gradient := proxy.take_gradient()) is not None:
                parts.append(gradient.detach)
            if parts or key in self._reached:
                taken[proxy] = parts
        self._reached.clear()
        return taken

    def _linear(
        self,
        linear: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        name: str | None = None,
    ) -> Tensor:
        proxy = self._proxies.get(id(weight)) if self._are_proxies_installed else None
        if not (proxy and paddle.in_dynamic_mode() and paddle.is_grad_enabled()) or weight.stop_gradient:
            return linear(x, weight, bias, name=name)
        if self._deferred and self._reached and not self._has_forward:
            self._finish_segment(self._deferred)
        x, dtype = amp.cast_for_matmul(x)
        # CUDA's fused kernel finds the bias's gradient only along with the weight's.
        fused_bias = bias if linear is fused_linear and bias is not None and not bias.stop_gradient else None
        output = linear(x, weight.detach(), bias if fused_bias is None else fused_bias.detach(), name=name)
        hook = partial(self._on_gradient, proxy, x.inplace_version, dtype)
        return autograd.with_gradient_hook(output, x, proxy.leaf, hook, fused_bias)

    def _finish_segment(self, deferred: DeferredWeightGrads) -> None:
        """Recompute has come to its next segment. Keeping the last one's tensors would undo its saving."""
        parts = self._take_parts(deferred, [key for key in self._proxies if key in self._reached])
        self._set_proxies(installed=False)
        with amp.disabled():
            _accumulate(parts)
        self._set_proxies(installed=True)

    def _on_gradient(
        self, proxy: WeightProxy, version: int, dtype: DType, x: Tensor, gradient: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns what the input and the weight get now, beside the product with the detached weight."""
        weight = proxy.leaf
        if x.inplace_version > version:
            self._error = PipelineError(
                proxy.weight.name, "its layer's input was changed in place", "Change a copy instead"
            )
            raise self._error
        if self._deferred is None or grad_calls.is_running():
            # The model takes a gradient by itself, and may differentiate that. This term is zero, and makes
            # the input's gradient depend on the weight.
            zeros = amp.cast(weight - weight.detach(), gradient.dtype)
            through_weight = amp.cast(paddle.matmul(gradient, zeros, transpose_y=True), x.dtype)
            return through_weight, _weight_gradient(x, amp.cast(gradient, dtype), weight)
        # A copy: Paddle adds a residual's other gradients into the same memory.
        saved = gradient.clone() if gradient.dtype == dtype else gradient.astype(dtype)
        self._deferred.parts.setdefault(proxy, []).append(
            partial(_weight_gradient, x.detach(), saved, weight)
        )
        return None, None


def _can_defer(weight: Tensor) -> bool:
    # A weight that is computed, as by weight_norm, has a graph behind it.
    is_trained = tensors.is_parameter(weight) and not weight.stop_gradient
    return is_trained and not weight.is_complex() and not is_sequence_parallel(weight)


def _accumulate(parts: _Parts) -> None:
    roots = [(autograd.BackwardRoot(proxy.weight), part) for proxy in parts for part in parts[proxy]]
    autograd.backward_from(roots)
    for proxy in parts:
        if not parts[proxy]:
            proxy.run_hooks()


def _weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    inputs, outputs = weight.shape
    x = amp.cast(x, gradient.dtype)
    if x.ndim != 2:
        x, gradient = x.reshape([-1, inputs]), gradient.reshape([-1, outputs])
    return amp.cast(paddle.matmul(x, gradient, transpose_x=True), weight.dtype)
