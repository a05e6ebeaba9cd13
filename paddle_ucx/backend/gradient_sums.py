"""Summing some of a weight's gradients apart from the others."""

import paddle

from paddle_ucx.backend import amp
from paddle_ucx.backend.protocols import HookHandle, Tensor, internals


class SecondSum:
    """The sum of the gradients that a weight gets between `begin` and `end`. Its hooks run as ever."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._has_main_grad = internals(weight), hasattr(weight, "main_grad")
        self._total: Tensor | None = None
        self._hook: HookHandle | None = None

    def begin(self) -> None:
        if self._has_main_grad:
            self._exchange()
        else:
            self._hook = self._weight.register_hook(self._divert)

    def end(self) -> None:
        self._hook.remove() if self._hook else self._exchange()

    def add_to_gradient(self) -> None:
        gradient = self._weight.main_grad if self._has_main_grad else self._weight.grad
        if gradient is None and self._has_main_grad:
            self._exchange()
        elif self._total is not None:
            with paddle.no_grad(), amp.no_casts():
                gradient.add_(amp.cast(self._total, gradient.dtype))

    def _exchange(self) -> None:
        self._weight.main_grad, self._total = self._total, self._weight.main_grad

    def _divert(self, gradient: Tensor) -> Tensor:
        with paddle.no_grad(), amp.no_casts():
            if self._total is None:
                is_short = gradient.dtype in (paddle.float16, paddle.bfloat16)
                self._total = gradient.astype("float32") if is_short else gradient.clone()
            else:
                internals(self._total).add_(amp.cast(gradient, self._total.dtype))
            zeros: Tensor = paddle.zeros_like(gradient)
        return zeros
