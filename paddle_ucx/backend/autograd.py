"""Ways into Paddle's backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import paddle
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import WeightGradStore

from paddle_ucx._util import patching
from paddle_ucx.backend import amp, grad_calls, places
from paddle_ucx.backend.protocols import Tensor

LazyGradient = Callable[[], Tensor]
# Gets a layer's input and its output's gradient. Returns gradients to add for the input and for the weight.
GradientHook = Callable[[Tensor, Tensor], tuple[Tensor | None, Tensor | None]]


class BackwardRoot:
    """A handle to start a backward pass from a tensor later, which does not keep its values alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._gradient: list[LazyGradient] = []  # filled just before the pass
        self._handle = _Root.apply(tensor, self._gradient.pop)


def backward_from(roots: list[tuple[BackwardRoot, LazyGradient]]) -> None:
    """One pass from all roots. Each gradient is computed only when the pass comes to it."""
    for root, gradient in roots:
        root._gradient.append(gradient)
    if roots:
        paddle.autograd.backward([root._handle for root, _ in roots])


def with_gradient_hook(
    output: Tensor, x: Tensor, weight: Tensor, hook: GradientHook, bias: Tensor | None = None
) -> Tensor:
    """The same output, whose gradient also goes to the hook. Recompute and offloading see `x`.

    `bias` gets its gradient from here. It must be in the output already, but detached.
    """
    # Paddle ignores what a user's hook returns if its tensor comes straight from a PyLayer.
    return identity(_Hooked.apply(output, x, weight, hook, bias))


def identity(tensor: Tensor) -> Tensor:
    """The same memory as the result of an ordinary operator. `Tensor.reshape` would return its input."""
    with amp.no_casts():
        result: Tensor = paddle._C_ops.reshape(tensor, list(tensor.shape))
    return result


@contextmanager
def defer_weight_grad_store(enabled: bool, into: list[Callable[[], None]]) -> Iterator[None]:
    """Take what layers leave in WeightGradStore. Its queue stays empty, as models that use it assert."""
    patching.replace(WeightGradStore, enabled=enabled)
    try:
        yield
    finally:
        while not WeightGradStore.funcs_queue.empty():
            into += WeightGradStore.funcs_queue.get()
        into += WeightGradStore.cache
        patching.replace(WeightGradStore, enabled=False, cache=[])


@cache
def _placeholder(device: str) -> Tensor:
    placeholder: Tensor = paddle._C_ops.empty([1], paddle.float32, places.place_of(device))
    return placeholder


class _Root(PyLayer):  # type: ignore[misc]
    """The node behind a `BackwardRoot`, whose output is a placeholder."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, take_gradient: Callable[[], LazyGradient]) -> object:
        context.take_gradient = take_gradient
        return _placeholder(places.device_of(tensor.place)).detach()

    @staticmethod
    def backward(context: Any, _: Tensor) -> object:
        return context.take_gradient()()


class _Hooked(PyLayer):  # type: ignore[misc]
    """The node behind `with_gradient_hook`."""

    @staticmethod
    def forward(
        context: Any, output: Tensor, x: Tensor, weight: Tensor, hook: GradientHook, bias: Tensor | None
    ) -> object:
        context.save_for_backward(x)
        context.edges = [
            grad_calls.node_of(tensor) for tensor in (output, x, weight, bias) if tensor is not None
        ]
        context.hook, context.bias_dtype = hook, None if bias is None else bias.dtype
        return identity(output)  # Paddle takes a returned input for a change in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with amp.no_casts():  # a model that overlaps two passes runs this one under AMP too
            gradients = [gradient, *context.hook(context.saved_tensor()[0], gradient)]
            if context.bias_dtype is not None:
                total = gradient.reshape([-1, gradient.shape[-1]]).sum(0)
                gradients.append(amp.cast(total, context.bias_dtype))
        pairs = zip(gradients, context.edges, strict=True)
        return tuple(value if grad_calls.takes_gradient(edge) else None for value, edge in pairs)
