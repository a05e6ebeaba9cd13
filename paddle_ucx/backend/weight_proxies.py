"""Holding a weight's gradient back from the weight and its hooks, wherever the model uses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend import amp
from paddle_ucx.backend.protocols import Tensor, internals

_HOOK_METHODS = "_register_grad_hook", "_remove_grad_hook", "_register_backward_hook"


class WeightProxy:
    """A second leaf with a weight's memory. While it is installed, the weight's object stands for it."""

    def __init__(self, weight: Tensor, on_gradient: Callable[[], None]) -> None:
        """`on_gradient` is called when a backward pass is done with the leaf, even if it brought nothing."""
        self.weight, self.leaf = weight, weight.detach()
        self.leaf.stop_gradient = False
        internals(self.leaf)._register_backward_hook(on_gradient)
        self._become = internals(weight).reconstruct_from_
        self._original = internals(weight.detach())
        self._original.reconstruct_from_(weight)
        # A static graph sets this only once, on whichever of the two it meets.
        for leaf in self.leaf, self._original:
            if leaf.grad is None:
                internals(leaf)._set_grad_type(paddle.base.core.VarDesc.VarType.DENSE_TENSOR)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A hook that the model registers during a pass goes to the weight, and outlives the proxy."""
        methods = {name: getattr(self._original, name) for name in _HOOK_METHODS}
        with patching.replaced(self.weight, **methods):
            yield

    def install(self) -> None:
        self._follow_data()
        self._become(self.leaf)

    def remove(self) -> None:
        self._follow_data()
        self._become(self._original)

    def _follow_data(self) -> None:
        """`weight.data = ...` gives the weight's object other memory, which both leaves must keep."""
        if not self._original._is_shared_underline_tensor_with(self.weight):
            self._original.data = internals(self.leaf).data = self.weight.detach()

    def take_gradient(self) -> Tensor | None:
        if (gradient := self.leaf.grad) is None:
            return None
        with amp.no_casts():
            kept = amp.cast(gradient, self.weight.dtype).clone()
        internals(self.leaf).clear_gradient(False)
        return kept

    def run_hooks(self) -> None:
        """Those that follow the accumulation of a gradient, such as the overlapped all-reduce's."""
        self._original._apply_backward_hook()
