"""Static mode around an Engine. Paddle stays in dynamic mode, from which the programs are traced."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle import pir
from paddle.base import core, framework, unique_name
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.base.layer_helper_base import LayerHelperBase

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import global_scope, variables
from paddle_ucx._util import patching

_named_parameters: WeakValueDictionary[str, Any] = WeakValueDictionary()


@cache
def enable_static() -> None:
    """In place of `paddle.enable_static()`. As then, an optimizer needs no `parameters`."""
    for optimizer_class in paddle.optimizer.Optimizer, *paddle.optimizer.Optimizer.__subclasses__():
        init = vars(optimizer_class).get("__init__")
        if init and "parameters" in inspect.signature(init).parameters:
            patching.wrap(optimizer_class, __init__=_init_with_placeholder)
    patching.wrap(paddle.static, data=_data, create_global_var=_create_global_var)
    patching.replace(framework.EagerParamBase, get_value=_get_value)
    patching.wrap(LayerHelperBase, create_parameter=_create_parameter)
    allow_static_calls()


@cache
def allow_static_calls() -> None:
    """Those that take a program. 2.6's Engine left Paddle in static mode, so any job may make them."""
    patching.wrap(paddle.static.Executor, run=_run)
    patching.wrap(
        paddle.static, save=_on_engines_scope, load=_on_engines_scope, set_program_state=_on_engines_scope
    )
    patching.replace(
        paddle.static, load_program_state=switch_to_static_graph(paddle.static.load_program_state)
    )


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


def _run(
    run: Callable[..., Any],
    program: Any = None,
    feed: object = None,
    fetch_list: object = None,
    *rest: object,
    **named: object,
) -> Any:
    if paddle.in_dynamic_mode() and isinstance(program, pir.Program):
        if hasattr(program, variables.RUN):
            return getattr(program, variables.RUN)(feed, fetch_list)
        if not program.global_block().ops:  # a startup program, whose layers have their weights already
            return []
    return run(program, feed, fetch_list, *rest, **named)


def _on_engines_scope(
    function: Callable[..., Any], program: object, *arguments: object, **named: object
) -> Any:
    if (owner := getattr(program, variables.OWNER, None)) is None:
        return function(program, *arguments, **named)
    # `save` would also write the program, and fails on one that auto parallel has made.
    without_program = patching.replaced(core, serialize_pir_program=lambda *_: None)
    with global_scope.showing(owner), paddle.static.scope_guard(owner.scope), without_program:
        return switch_to_static_graph(function)(program, *arguments, **named)


def _create_global_var(
    create: Callable[..., Any],
    shape: list[int],
    value: float,
    dtype: Any,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Any:
    """In dynamic mode Paddle's has no memory."""
    if not paddle.in_dynamic_mode():
        return create(shape, value, dtype, persistable, force_cpu, name)
    tensor = paddle.full(shape, value, dtype)
    tensor.name, tensor.persistable = name or paddle.utils.unique_name.generate("global_var"), persistable
    return tensor


def _create_parameter(
    create: Callable[..., Any], attr: Any, shape: Any, *arguments: object, **named: object
) -> Any:
    """In static mode, layers shared a parameter by giving it the same name."""
    name = attr if isinstance(attr, str) else getattr(attr, "name", None)
    earlier = _named_parameters.get(name or "")
    # The set of used names starts anew under `unique_name.guard`.
    if (
        earlier is not None
        and name in unique_name.dygraph_parameter_name_checker._name_set
        and list(earlier.shape) == list(shape)
    ):
        return earlier
    parameter = create(attr, shape, *arguments, **named)
    if name and isinstance(parameter, framework.EagerParamBase):
        _named_parameters[name] = parameter
    return parameter


def _get_value(parameter: Any, scope: object = None) -> core.DenseTensor:
    return (parameter._local_value() if parameter.is_dist() else parameter).get_tensor()


def _data(data: Callable[..., pir.Value], *arguments: object, **named: object) -> pir.Value:
    if paddle.in_dynamic_mode():
        raise MigrationError(
            "paddle.static.data",
            "a graph that is built by hand cannot be carried over in a job with an Engine",
            "Put the computation in a paddle.nn.Layer, or run a job without an Engine with plain `python`",
        )
    return data(*arguments, **named)
