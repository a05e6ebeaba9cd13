"""Patches that give the optimizer step 2.6's meaning. They last while a program is built."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import pir
from paddle.distributed.passes import auto_parallel_gradient_merge

from legacy_migration.runtime.precision import LossScaler, ParamsGrads
from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Layer, Optimizer, internals

_MEAN_GRADIENT, _CENTERED = 5, 10  # positions among the arguments of `rmsprop_`


class _Settings(NamedTuple):
    """A parameter's settings for the optimizer. Paddle deep-copies the patches, so they hold no parameter."""

    regularizer: object
    optimize_attr: dict[str, float]


@contextmanager
def paddle26_optimizer_patches(
    model: Layer, optimizer: Optimizer | None, scaler: LossScaler | None
) -> Iterator[None]:
    settings = {
        parameter.name: _Settings(parameter.regularizer, parameter.optimize_attr)
        for parameter in map(internals, model.parameters())
    }
    with (
        # The Engine averages the gradients itself, and in a pipeline no setting turns Paddle's averaging off.
        patching.replaced(auto_parallel_gradient_merge, _pir_append_scale_op=lambda *_: None),
        patching.replaced(paddle.nn.ClipGradByValue, _pir_clip=_clip_by_value),
        patching.wrapped(paddle._C_ops, rmsprop_=_rmsprop),
        ExitStack() as patches,
    ):
        if scaler:
            patches.enter_context(patching.replaced(paddle.amp, GradScaler=lambda **_: scaler))
        if optimizer is not None:
            apply = partial(_apply_with_parameter_settings, settings)
            # Paddle calls the first, or with AMP the second.
            patches.enter_context(patching.wrapped(optimizer, _apply_optimize=apply, apply_gradients=apply))
        yield


def _apply_with_parameter_settings(
    settings: Mapping[str, _Settings], apply: Callable[..., object], *arguments: Any, **named: Any
) -> object:
    """to_static drops each parameter's regularizer and learning rate factor."""
    params_grads = named["params_grads"] if "params_grads" in named else arguments[-1]
    for parameter, _ in params_grads:
        if parameter.name in settings:
            parameter.regularizer, parameter.optimize_attr = settings[parameter.name]
    return apply(*arguments, **named) if params_grads else []  # Paddle fails with nothing to update


def _clip_by_value(clip: paddle.nn.ClipGradByValue, params_grads: ParamsGrads) -> ParamsGrads:
    """Paddle's class has no implementation for PIR programs."""
    return [
        (parameter, gradient.clip(clip.min, clip.max) if parameter.need_clip else gradient)
        for parameter, gradient in params_grads
        if gradient is not None
    ]


def _rmsprop(operator: Callable[..., pir.Value], *arguments: object) -> pir.Value:
    """The operator crashes if it is given a mean gradient without `centered`."""
    if not arguments[_CENTERED]:
        arguments = (*arguments[:_MEAN_GRADIENT], None, *arguments[_MEAN_GRADIENT + 1 :])
    return operator(*arguments)
