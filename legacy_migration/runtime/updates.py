"""Where the update in today's programs differs from 2.6's, mended while one is built."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import paddle
from paddle.distributed.passes import auto_parallel_gradient_merge
from paddle.distributed.passes.auto_parallel_recompute_pir import AutoParallelRecomputePIRPass as Recompute

from legacy_migration.runtime.precision import LossScaler
from paddle_ucx.patching import around, wrapped

_MEAN_GRADIENT, _CENTERED = 5, 10  # among the operator's arguments


@contextmanager
def as_on_two_six(model: Any, optimizer: Any, scaler: LossScaler | None) -> Iterator[None]:
    with ExitStack() as changes:
        for owner, name, replacement in (
            # We average the gradients, and for a pipeline no setting turns Paddle's off.
            (auto_parallel_gradient_merge, "_pir_append_scale_op", lambda *_: None),
            (Recompute, "_apply_single_impl", partialmethod(_if_marked, Recompute._apply_single_impl)),
            (paddle.nn.ClipGradByValue, "_pir_clip", _clip_by_value),
            (paddle._C_ops, "rmsprop_", around(paddle._C_ops.rmsprop_, _rmsprop)),
        ):
            changes.enter_context(patch.object(owner, name, replacement))
        if scaler:
            changes.enter_context(patch.object(paddle.amp, "GradScaler", lambda **_: scaler))
        settings = {one.name: (one.regularizer, one.optimize_attr) for one in model.parameters()}
        if optimizer is not None:
            restore = partial(_with_own_settings, settings)
            # Paddle enters by the first, and with AMP by the second.
            changes.enter_context(wrapped(optimizer, _apply_optimize=restore, apply_gradients=restore))
        yield


def _with_own_settings(
    settings: dict[str, Any], apply: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    """to_static drops a parameter's own regularizer and learning rate."""
    for parameter, _ in named["params_grads"] if "params_grads" in named else arguments[-1]:
        if parameter.name in settings:
            parameter.regularizer, parameter.optimize_attr = settings[parameter.name]
    return apply(*arguments, **named)


def _if_marked(recompute: Any, apply: Callable[..., None], program: Any, *others: Any) -> None:
    """Today's pass fails if the model marks nothing to recompute."""
    if any(op.has_attr("fwd_recompute_id") for op in program.global_block().ops):
        apply(recompute, program, *others)


def _clip_by_value(clip: Any, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """It has no form for today's programs."""
    return [
        (one, gradient.clip(clip.min, clip.max) if one.need_clip else gradient)
        for one, gradient in pairs
        if gradient is not None
    ]


def _rmsprop(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Given a mean gradient that it does not use, it ends the process."""
    unused = () if arguments[_CENTERED] else (_MEAN_GRADIENT,)
    return operator(*(None if position in unused else one for position, one in enumerate(arguments)))
