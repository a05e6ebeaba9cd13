"""Loss scaling for float16, as Paddle 2.6 did it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle

from paddle_ucx.patching import replaced, wrapped


@dataclass
class LossScaler:
    """In place of Paddle's GradScaler, which divides by a fixed scale without having multiplied by it."""

    amp: Any
    gradient_factor: float
    _scale: Any = None

    def scale(self, loss: Any) -> Any:
        self._scale = paddle.pir.core.create_persistable_value(
            "float32",
            [1],
            "loss_scaling_0",  # jobs fetch it by this name
            initializer=paddle.nn.initializer.Constant(self.amp.init_loss_scaling),
        )
        return paddle.multiply(loss.astype("float32"), self._scale)

    def minimize(self, optimizer: Any, scaled_loss: Any, **options: Any) -> Any:
        optimizer._loss_scaling = self._scale
        with ExitStack() as changes:
            if self.gradient_factor != 1:
                changes.enter_context(wrapped(optimizer, backward=partial(_averaged, self.gradient_factor)))
            if self.amp.level.lower() == "o1" and self.amp.use_dynamic_loss_scaling:
                # After an overflow 2.6 gave Adam zeros here, and only at O2 told it to skip the step.
                changes.enter_context(replaced(optimizer._optimizer, _set_auxiliary_var=lambda *_: None))
            return optimizer.minimize(scaled_loss, **options)


def _averaged(factor: float, backward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """In the loss, the factor would use up the range that the scale gives the backward pass."""
    pairs = backward(*arguments, **named)
    return [(one, None if gradient is None else paddle.scale(gradient, factor)) for one, gradient in pairs]
