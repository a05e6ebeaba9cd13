"""Putting 2.6's names back into Paddle. Those without a faithful equivalent raise an explanation."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, wraps
from types import ModuleType
from typing import Any, NoReturn

import paddle
from paddle.distributed import auto_parallel, fleet
from paddle.distributed.auto_parallel import interface
from paddle.distributed.auto_parallel.static import engine as paddle_engine
from paddle.distributed.auto_parallel.static import utils

import legacy_migration
from legacy_migration import removed
from legacy_migration.errors import LegacyWarning, MigrationError
from legacy_migration.runtime import annotations, engine
from paddle_ucx._util import patching

_LIBRARY_FOLDERS = tuple(package.__path__[0] + os.sep for package in (paddle, legacy_migration))
_warned: set[tuple[str, int, str]] = set()  # file, line and message


def _warn(message: str) -> None:
    """Once for each line of the job, whatever the warning filters remember."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    if (use := (frame.f_code.co_filename, frame.f_lineno, message)) not in _warned:
        _warned.add(use)
        warnings.warn_explicit(message, LegacyWarning, *use[:2])


def _with_warning(function: Callable[..., Any], message: str) -> Any:
    @wraps(function)
    def warn_and_call(*arguments: object, **named: object) -> object:
        _warn(message)
        return function(*arguments, **named)

    return annotations.not_to_static(warn_and_call)


class Engine(engine.Engine):
    """The Engine under its old name, `auto.Engine`. It warns that it is a stand-in."""

    __init__ = _with_warning(
        engine.Engine.__init__,
        "auto.Engine cannot train on Paddle 3; legacy_migration.runtime.Engine stands in.",
    )
    dataloader_from_generator = _with_warning(
        engine.Engine.dataloader_from_generator,
        "Paddle 3 has no dataloader_from_generator; a stand-in is used.",
    )


@cache
def install() -> None:
    for module in auto_parallel, paddle_engine:
        patching.replace(module, Engine=Engine)
    for module in auto_parallel, interface:
        patching.replace(
            module,
            shard_tensor=_stand_in(annotations.shard_tensor),
            shard_op=_stand_in(annotations.shard_op),
            fetch=_stand_in(annotations.fetch),
        )
    message = f"Paddle 3 has no use_new_executor; a stand-in reads {removed.EXECUTOR_FLAG}."
    patching.replace(utils, use_new_executor=_with_warning(removed.use_new_executor, message))
    for module in paddle, paddle.base, paddle.base.framework, paddle.framework:
        patching.wrap(module, set_flags=_set_flags)
    patching.wrap(paddle, enable_static=_enable_static)

    executor_utils = sys.modules[removed.FLEET_EXECUTOR_MODULE] = ModuleType(removed.FLEET_EXECUTOR_MODULE)
    vars(executor_utils).update(_removed_classes(removed.FLEET_EXECUTOR_HELPERS))
    patching.replace(fleet, fleet_executor_utils=executor_utils)
    patching.replace(paddle.base.core, **_removed_classes(removed.FLEET_EXECUTOR_CORE))


def _stand_in(function: Callable[..., object]) -> object:
    name = function.__name__
    return _with_warning(
        function, f"auto.{name} fails on Paddle 3; legacy_migration.runtime.{name} stands in."
    )


def _set_flags(set_flags: Callable[[object], None], flags: object) -> None:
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
    if sys._getframe(1).f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        enable_static()
    else:
        _warn("paddle.enable_static is ignored: today the Engine makes its programs from a dynamic model.")
        _make_parameters_optional()


@cache
def _make_parameters_optional() -> None:
    """In static mode an optimizer needed no `parameters`. The Engine gives it the model's anyway."""
    for optimizer_class in paddle.optimizer.Optimizer, *paddle.optimizer.Optimizer.__subclasses__():
        init = vars(optimizer_class).get("__init__")
        if init and "parameters" in inspect.signature(init).parameters:
            patching.wrap(optimizer_class, __init__=_init_with_placeholder)


def _init_with_placeholder(init: Callable[..., None], *arguments: object, **named: object) -> None:
    call = inspect.signature(init).bind(*arguments, **named)
    if call.arguments.get("parameters") is None:
        call.arguments["parameters"] = [paddle.zeros([1])]
    init(*call.args, **call.kwargs)


def _removed_classes(names: Iterable[str]) -> dict[str, type]:
    return {name: _RemovedClass(name, (), {}) for name in names}


class _RemovedClass(type):
    """A class of the fleet executor. It raises only when it is used, since old files often just import it."""

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise MigrationError(
            cls.__name__,
            "it belonged to the fleet executor, which Paddle 3 has removed",
            "Describe the pipeline with shard_tensor and strategy.pipeline, and let the Engine schedule it",
        )

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        cls()
