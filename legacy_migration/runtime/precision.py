"""Half precision and its loss scale, as on Paddle 2.6."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import paddle
import paddle.distributed as dist
from paddle.base import data_feeder
from paddle.static.amp.amp_nn import check_finite_and_unscale

from legacy_migration.errors import MigrationError
from paddle_ucx.patching import around, replaced, wrapped


@contextmanager
def half_for_float32() -> Iterator[None]:
    """2.6 cast a finished program. Today a layer such as MSELoss sees the cast values, and refuses them."""
    with patch.object(data_feeder, "check_dtype", around(data_feeder.check_dtype, _as_before_the_cast)):
        yield


def _as_before_the_cast(check: Callable[..., None], dtype: Any, name: str, allowed: Any, *rest: Any) -> None:
    is_half = data_feeder.convert_dtype(dtype) in ("float16", "uint16")
    check("float32" if is_half and "float32" in allowed else dtype, name, allowed, *rest)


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
            unscale = partial(self._unscale, optimizer)
            changes.enter_context(replaced(optimizer, _check_finite_and_unscale=unscale))
            if self.gradient_factor != 1:
                changes.enter_context(wrapped(optimizer, backward=partial(_averaged, self.gradient_factor)))
            if self.amp.level.lower() == "o1" and self.amp.use_dynamic_loss_scaling:
                # After an overflow 2.6 gave Adam zeros here, and only at O2 told it to skip the step.
                changes.enter_context(replaced(optimizer._optimizer, _set_auxiliary_var=lambda *_: None))
            return optimizer.minimize(scaled_loss, **options)

    def _unscale(self, optimizer: Any, pairs: Any) -> Any:
        """Returns whether any gradient has overflowed.

        With two dtypes Paddle's answer is one rank's alone, and has a shape on which Adam ends the process.
        """
        groups = list(filter(None, optimizer._split_grads(pairs)[1:]))
        found = [check_finite_and_unscale(one, self._scale)[1] for one in groups]
        if len(found) == 1:
            return found[0]
        first, second = ({rank for one in group for rank in one.process_mesh.process_ids} for group in groups)
        if first != second:
            cause = "at O2 only some stages have weights that stay in float32, as those of norms do"
            raise MigrationError("strategy.amp", cause, 'Use the level "o1" or the dtype "bfloat16"')
        mesh = found[0].process_mesh
        return paddle.logical_or(*(dist.reshard(one, mesh, [dist.Replicate()] * mesh.ndim) for one in found))


def _averaged(factor: float, backward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """In the loss, the factor would use up the range that the scale gives the backward pass."""
    pairs = backward(*arguments, **named)
    return [(one, None if gradient is None else paddle.scale(gradient, factor)) for one, gradient in pairs]
