"""Optimizers of a pipeline rank that has nothing to train. It must still join the others' collectives."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer

from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Tensor

PLACEHOLDER = "ucx_placeholder"  # the name of the parameter that stands in


@cache
def allow_empty_optimizers() -> None:
    """Optimizers and their wrappers all look at their first parameter, so each gets a frozen one at least."""
    # AdamW does not call its base's constructor, and Momentum looks before it does.
    for kind in paddle.optimizer.Optimizer, paddle.optimizer.AdamW, paddle.optimizer.Momentum:
        patching.wrap(kind, __init__=_with_a_parameter)
    # With split_param, sharding puts every parameter into a buffer, and refuses frozen ones.
    patching.wrap(
        dygraph_sharding_optimizer.DygraphShardingOptimizerV2,
        _build_comm_buffers=_unless_empty,
        _collect_comm_buffers=_unless_empty,
        _assign_slice_grad=_unless_empty,
    )


def _unless_empty(method: Any, *arguments: object, **named: object) -> None:
    if any(parameter.name != PLACEHOLDER for parameter in method.__self__._parameter_list[:2]):
        method(*arguments, **named)


def _with_a_parameter(initialize: Callable[..., None], *arguments: Any, **named: Any) -> None:
    call = inspect.signature(initialize).bind(*arguments, **named)
    given = call.arguments.get("parameters")
    if isinstance(given, Iterable) and not isinstance(given, dict | paddle.Tensor):
        parameters = list(given) or [_placeholder()]
        if isinstance(first := parameters[0], dict) and first.get("params") in ([], ()):
            parameters[0] = first | {"params": [_placeholder()]}
        call.arguments["parameters"] = parameters
    initialize(*call.args, **call.kwargs)


def _placeholder() -> Tensor:
    parameter: Tensor = EagerParamBase.from_tensor(paddle.zeros([1]), name=PLACEHOLDER, trainable=False)
    return parameter
