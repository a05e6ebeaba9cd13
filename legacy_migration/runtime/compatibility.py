"""Putting 2.6's names back into Paddle: those with a faithful equivalent work, and the others explain."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, NoReturn

import paddle
from paddle.distributed import auto_parallel, fleet
from paddle.distributed.auto_parallel import interface
from paddle.distributed.auto_parallel.static import engine as stock_engine
from paddle.distributed.auto_parallel.static import utils

import legacy_migration
from legacy_migration import removed
from legacy_migration.errors import LegacyWarning, MigrationError
from legacy_migration.runtime import annotations, engine
from paddle_ucx.patching import around

_NOT_THE_JOBS = tuple(one.__path__[0] + os.sep for one in (paddle, legacy_migration))
_warned: set[tuple[str, int, str]] = set()


def _warn(message: str) -> None:
    """Once for each line of the job, whatever the warning filters remember."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_JOBS):
        frame = frame.f_back
    if (use := (frame.f_code.co_filename, frame.f_lineno, message)) not in _warned:
        _warned.add(use)
        warnings.warn_explicit(message, LegacyWarning, *use[:2])


def _announced(function: Callable[..., Any], message: str) -> Any:
    @wraps(function)
    def announcing(*arguments: Any, **named: Any) -> Any:
        _warn(message)
        return function(*arguments, **named)

    return annotations.as_it_is(announcing)


class Engine(engine.Engine):
    __init__ = _announced(
        engine.Engine.__init__,
        "auto.Engine cannot train on Paddle 3; legacy_migration.runtime.Engine stands in.",
    )
    dataloader_from_generator = _announced(
        engine.Engine.dataloader_from_generator,
        "Paddle 3 has no dataloader_from_generator; a stand-in is used.",
    )


@cache
def install() -> None:
    auto_parallel.Engine = stock_engine.Engine = Engine
    for name in "shard_tensor", "shard_op", "fetch":
        message = f"auto.{name} fails on Paddle 3; legacy_migration.runtime.{name} stands in."
        for module in auto_parallel, interface:
            setattr(module, name, _announced(getattr(annotations, name), message))
    utils.use_new_executor = _announced(
        removed.use_new_executor,
        f"Paddle 3 has no use_new_executor; a stand-in reads {removed.EXECUTOR_FLAG}.",
    )
    for module in paddle, paddle.base, paddle.base.framework, paddle.framework:
        module.set_flags = around(module.set_flags, _set_flags)
    paddle.enable_static = around(paddle.enable_static, _enable_static)

    helpers = fleet.fleet_executor_utils = ModuleType(removed.FLEET_EXECUTOR_MODULE)
    sys.modules[helpers.__name__] = helpers
    for module, names in (
        (helpers, removed.FLEET_EXECUTOR_HELPERS),
        (paddle.base.core, removed.FLEET_EXECUTOR_CORE),
    ):
        for name in names:
            setattr(module, name, _Gone(name, (), {}))


def _set_flags(set_flags: Callable[[Any], None], flags: Any) -> None:
    if not isinstance(flags, dict):
        return set_flags(flags)
    kept = {name: value for name, value in flags.items() if name not in removed.FLAGS}
    for name in sorted(removed.FLAGS & set(flags)):
        if name == removed.EXECUTOR_FLAG:
            os.environ[name] = str(flags[name])
            _warn(f"Paddle 3 has no {name}; it still tells the stand-in Engine what batch_size means.")
        elif (successor := name.replace("mkldnn", "onednn")) != name:
            kept.setdefault(successor, flags[name])
            _warn(f"Paddle 3 has no {name}; {successor} is set in its place.")
        else:
            _warn(f"Paddle 3 has no {name}; it is ignored.")
    return set_flags(kept)


def _enable_static(enable_static: Callable[[], None]) -> None:
    if sys._getframe(1).f_code.co_filename.startswith(_NOT_THE_JOBS):
        enable_static()
    else:
        _warn("paddle.enable_static is ignored: today the Engine makes its programs from a dynamic model.")
        _make_parameters_optional()


@cache
def _make_parameters_optional() -> None:
    """In static mode an optimizer needed none. The Engine gives it the model's anyway."""
    for kind in paddle.optimizer.Optimizer, *paddle.optimizer.Optimizer.__subclasses__():
        if "__init__" in vars(kind) and "parameters" in inspect.signature(kind.__init__).parameters:
            kind.__init__ = _with_placeholder(kind.__init__)


def _with_placeholder(create: Callable[..., None]) -> Callable[..., None]:
    @wraps(create)
    def with_parameters(*arguments: Any, **named: Any) -> None:
        call = inspect.signature(create).bind(*arguments, **named)
        if call.arguments.get("parameters") is None:
            call.arguments["parameters"] = [paddle.zeros([1])]
        create(*call.args, **call.kwargs)

    return with_parameters


class _Gone(type):
    """A class that can be imported, since old files often do so without using it."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise MigrationError(
            cls.__name__,
            "it belonged to the fleet executor, which Paddle 3 has removed",
            "Describe the pipeline with shard_tensor and strategy.pipeline, and let the Engine schedule it",
        )

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls()
