"""Half precision and loss scaling, as on Paddle 2.6."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.base import data_feeder
from paddle.distributed.auto_parallel.strategy import AMPConfig
from paddle.static.amp.amp_nn import check_finite_and_unscale
from paddle.static.amp.decorator import OptimizerWithMixedPrecision

from legacy_migration.errors import MigrationError
from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import DType

ParamsGrads: TypeAlias = list[tuple[pir.Value, pir.Value | None]]


def half_passes_dtype_checks() -> AbstractContextManager[None]:
    """2.6 cast a finished program. Today a layer such as MSELoss sees the cast values, and refuses them."""
    return patching.wrapped(data_feeder, check_dtype=_check_half_as_float32)


def _check_half_as_float32(
    check: Callable[..., None], dtype: DType, name: str, allowed: Collection[str], *rest: object
) -> None:
    is_half = data_feeder.convert_dtype(dtype) in ("float16", "uint16")
    check("float32" if is_half and "float32" in allowed else dtype, name, allowed, *rest)


@dataclass
class LossScaler:
    """A replacement for GradScaler, which divides by a fixed loss scale without having multiplied by it."""

    amp: AMPConfig
    gradient_factor: float
    _scale: pir.Value | None = None

    def scale(self, loss: pir.Value) -> pir.Value:
        self._scale = pir.core.create_persistable_value(
            "float32",
            [1],
            "loss_scaling_0",  # jobs fetch it by this name
            initializer=paddle.nn.initializer.Constant(self.amp.init_loss_scaling),
        )
        return paddle.multiply(loss.astype("float32"), self._scale)

    def minimize(
        self, optimizer: OptimizerWithMixedPrecision, scaled_loss: pir.Value, **options: object
    ) -> object:
        optimizer._loss_scaling = self._scale
        with ExitStack() as patches:
            unscale = partial(self._unscale, optimizer)
            patches.enter_context(patching.replaced(optimizer, _check_finite_and_unscale=unscale))
            if self.gradient_factor != 1:
                patches.enter_context(patching.wrapped(optimizer, backward=self._average_gradients))
            if self.amp.level.lower() == "o1" and self.amp.use_dynamic_loss_scaling:
                # After an overflow 2.6 gave Adam zero gradients at O1. Only at O2 did it skip the step.
                patches.enter_context(
                    patching.replaced(optimizer._optimizer, _set_auxiliary_var=lambda *_: None)
                )
            return optimizer.minimize(scaled_loss, **options)

    def _average_gradients(
        self, backward: Callable[..., ParamsGrads], *arguments: object, **named: object
    ) -> ParamsGrads:
        """Applied to the loss instead, the factor would cancel part of the loss scale."""
        return [
            (parameter, None if gradient is None else paddle.scale(gradient, self.gradient_factor))
            for parameter, gradient in backward(*arguments, **named)
        ]

    def _unscale(self, optimizer: OptimizerWithMixedPrecision, params_grads: ParamsGrads) -> pir.Value:
        """Returns whether any gradient has overflowed.

        With gradients of two dtypes, Paddle's answer covers only this rank, and its shape crashes Adam.
        """
        by_dtype = list(filter(None, optimizer._split_grads(params_grads)[1:]))
        overflows = [check_finite_and_unscale(gradients, self._scale)[1] for gradients in by_dtype]
        if len(overflows) == 1:
            return overflows[0]
        first, second = (
            {rank for gradient in gradients for rank in gradient.process_mesh.process_ids}
            for gradients in by_dtype
        )
        if first != second:
            cause = "at O2 only some stages have weights that stay in float32, as those of norms do"
            raise MigrationError("strategy.amp", cause, 'Use the level "o1" or the dtype "bfloat16"')
        mesh = overflows[0].process_mesh
        replicated = [dist.Replicate()] * mesh.ndim
        return paddle.logical_or(*(dist.reshard(overflow, mesh, replicated) for overflow in overflows))
