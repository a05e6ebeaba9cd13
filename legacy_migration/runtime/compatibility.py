"""Putting 2.6's names back into Paddle. Those without a faithful equivalent raise an explanation."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from types import ModuleType
from typing import Any, NoReturn

import paddle
from paddle.distributed import auto_parallel, fleet
from paddle.distributed.auto_parallel import interface
from paddle.distributed.auto_parallel.static import engine as paddle_engine
from paddle.distributed.auto_parallel.static import utils

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime import annotations, engine, static_mode
from legacy_migration.runtime.warning import is_library, warn
from paddle_ucx._util import patching


def _with_warning(function: Callable[..., Any], message: str) -> Any:
    @wraps(function)
    def warn_and_call(*arguments: object, **named: object) -> object:
        warn(message)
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
            warn(f"Paddle 3 has no {name}; it still tells the stand-in Engine what batch_size means.")
        elif (successor := name.replace("mkldnn", "onednn")) != name:
            kept.setdefault(successor, flags[name])
            warn(f"Paddle 3 has no {name}; {successor} is set in its place.")
        else:
            warn(f"Paddle 3 has no {name}; it is ignored.")
    return set_flags(kept)


def _enable_static(enable_static: Callable[[], None]) -> None:
    if is_library(sys._getframe(1).f_code.co_filename):
        enable_static()
    else:
        warn("paddle.enable_static leaves Paddle in dynamic mode, from which the Engine makes its programs.")
        static_mode.enable_static()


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
