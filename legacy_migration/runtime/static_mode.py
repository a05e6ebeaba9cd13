"""Static mode around an Engine. Its programs are traced from a dynamic model, so Paddle stays in dynamic mode."""

import inspect
from collections.abc import Callable
from functools import cache, partial

import paddle
from paddle import pir
from paddle.base import framework

from legacy_migration.errors import MigrationError
from paddle_ucx._util import patching


@cache
def enable_static() -> None:
    """In place of `paddle.enable_static()`. As then, an optimizer needs no `parameters`."""
    for optimizer_class in paddle.optimizer.Optimizer, *paddle.optimizer.Optimizer.__subclasses__():
        init = vars(optimizer_class).get("__init__")
        if init and "parameters" in inspect.signature(init).parameters:
            patching.wrap(optimizer_class, __init__=_init_with_placeholder)
    patching.wrap(paddle.static, data=_data)


def allow_switching_programs() -> None:
    """Scripts reset the default programs with these. Given one of today's, they break every later layer."""
    patching.wrap(
        framework,
        switch_main_program=partial(_switch, pir.core.switch_main_program),
        switch_startup_program=partial(_switch, pir.core.switch_startup_program),
    )


def _switch(
    todays: Callable[..., object], old: Callable[..., object], program: object, *rest: object
) -> object:
    return (todays if isinstance(program, pir.Program) else old)(program, *rest)


def _init_with_placeholder(init: Callable[..., None], *arguments: object, **named: object) -> None:
    """The Engine gives it the model's parameters anyway."""
    call = inspect.signature(init).bind(*arguments, **named)
    if call.arguments.get("parameters") is None and paddle.in_dynamic_mode():
        call.arguments["parameters"] = [paddle.zeros([1])]
    init(*call.args, **call.kwargs)


def _data(data: Callable[..., pir.Value], *arguments: object, **named: object) -> pir.Value:
    if paddle.in_dynamic_mode():
        raise MigrationError(
            "paddle.static.data",
            "a graph that is built by hand cannot be carried over in a job with an Engine",
            "Put the computation in a paddle.nn.Layer, or run a job without an Engine with plain `python`",
        )
    return data(*arguments, **named)
