"""Ways into Paddle's backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import EventStore, WeightGradStore

from paddle_ucx.backend.tensors import Tensor

_PRODUCTS = {"matmul", "matmul_v2", "linear_v2", "fused_gemm_epilogue"}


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


def tapped(output: Tensor, kept: Tensor, report: Callable[[Tensor, Tensor], None]) -> Tensor:
    """The same output, whose gradient is also reported, with `kept`. Recompute and offloading see `kept`."""
    # Paddle ignores what a hook returns if its tensor comes straight from a PyLayer.
    return passed_on(_Tap.apply(output, kept.detach(), report))


def passed_on(tensor: Tensor) -> Tensor:
    """The same memory as the result of an ordinary operator. `Tensor.reshape` would do nothing at all."""
    return paddle._C_ops.reshape(tensor, list(tensor.shape))


def without_amp() -> AbstractContextManager[Any]:
    """Paddle's guard takes a while even where it has nothing to turn off."""
    is_idle = not _has_amp() and not amp_global_state().use_master_grad
    return nullcontext() if is_idle else paddle.amp.auto_cast(enable=False)


def _has_amp() -> bool:
    return bool(paddle.framework._dygraph_tracer()._amp_level != paddle.base.core.AmpLevel.O0)


def cast_for_product(x: Tensor) -> Tensor:
    """The cast that AMP is about to make for a linear layer. Made here, one copy serves dX and dW."""
    if not _has_amp() or x.dtype != paddle.float32:
        return x
    tracer = paddle.framework._dygraph_tracer()
    allowed, blocked = tracer._get_amp_op_list()
    is_cast = "matmul_v2" in allowed and _PRODUCTS.isdisjoint(blocked)
    return x.astype(tracer._amp_dtype) if is_cast else x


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
        context: Any, output: Tensor, kept: Tensor, report: Callable[[Tensor, Tensor], None]
    ) -> Tensor:
        context.save_for_backward(kept)
        context.report = report
        alias = paddle.Tensor()  # Paddle takes a returned input for a change in place
        alias.get_tensor()._share_data_with(output.get_tensor())
        return alias

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.report(context.saved_tensor()[0], gradient)
        return gradient, None
