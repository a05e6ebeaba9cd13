"""Ways into Paddle's backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import EventStore, WeightGradStore

from paddle_ucx.backend import amp
from paddle_ucx.backend.tensors import Tensor


class Root:
    """A handle to start a backward pass from a tensor later, which does not keep its values alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._supply: list[Callable[[], Tensor]] = []
        self._handle = _Start.apply(tensor, self._supply.pop)


def backward_from(roots: list[tuple[Root, Callable[[], Tensor]]]) -> None:
    """One pass from all roots. Each gradient is asked for only when the pass comes to it."""
    for root, gradient in roots:
        root._supply.append(gradient)
    if roots:
        paddle.autograd.backward([root._handle for root, _ in roots])


def tapped(
    output: Tensor, kept: Tensor, report: Callable[[Tensor, Tensor], None], bias: Tensor | None = None
) -> Tensor:
    """The same output, whose gradient is also reported, with `kept`. Recompute and offloading see `kept`.

    `bias` gets its gradient from here. It must be in the output already, but detached.
    """
    # Paddle ignores what a hook returns if its tensor comes straight from a PyLayer.
    return passed_on(_Tap.apply(output, kept.detach(), report, bias))


def passed_on(tensor: Tensor) -> Tensor:
    """The same memory as the result of an ordinary operator. `Tensor.reshape` would do nothing at all."""
    with amp.no_casts():
        return paddle._C_ops.reshape(tensor, list(tensor.shape))


@contextmanager
def stock_weight_grads_put_off(enabled: bool, into: list[Callable[[], None]]) -> Iterator[None]:
    """Take what layers leave in WeightGradStore. Its queue stays empty, as models that use it assert."""
    WeightGradStore.enabled = enabled
    try:
        yield
    finally:
        while not WeightGradStore.funcs_queue.empty():
            into += WeightGradStore.funcs_queue.get()
        into += WeightGradStore.cache
        WeightGradStore.enabled, WeightGradStore.cache = False, []
        EventStore.set(None)


class _Start(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, _: Tensor, take_supply: Callable[[], Callable[[], Tensor]]) -> Tensor:
        context.take_supply = take_supply
        return paddle._C_ops.empty([1], paddle.float32, paddle.framework._current_expected_place())

    @staticmethod
    def backward(context: Any, _: Tensor) -> Tensor:
        return context.take_supply()()


class _Tap(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        output: Tensor,
        kept: Tensor,
        report: Callable[[Tensor, Tensor], None],
        bias: Tensor | None,
    ) -> Tensor:
        context.save_for_backward(kept)
        context.report, context.bias_dtype = report, None if bias is None else bias.dtype
        alias = paddle.Tensor()  # Paddle takes a returned input for a change in place
        alias.get_tensor()._share_data_with(output.get_tensor())
        return alias

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with amp.no_casts():  # a model that overlaps two passes runs this one under AMP too
            context.report(context.saved_tensor()[0], gradient)
            if context.bias_dtype is None:
                return gradient, None
            total = gradient.reshape([-1, gradient.shape[-1]]).sum(0)
            return gradient, None, amp.cast(total, context.bias_dtype)
