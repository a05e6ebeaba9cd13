"""Wrapping functions, and acting on imports. Those of `paddle_ucx._util` do not exist in the old Python."""

from __future__ import annotations

import sys
from functools import wraps
from importlib.machinery import ModuleSpec
from typing import Any, Callable, Iterable

Function = Callable[..., Any]


def around(original: Function, wrapper: Function) -> Function:
    """The wrapper gets the original and then the arguments.

    The result keeps the original's module, so `to_static` takes it for Paddle's and does not rewrite it.
    """

    @wraps(original)
    def call(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    return call


def wrap(owner: object, name: str, wrapper: Function) -> None:
    setattr(owner, name, around(getattr(owner, name), wrapper))


def before(owner: object, name: str, action: Callable[[], object]) -> None:
    def act_and_call(original: Function, /, *arguments: Any, **named: Any) -> Any:
        action()
        return original(*arguments, **named)

    wrap(owner, name, act_and_call)


def classes_defining(base: type, name: str) -> list[type]:
    """Among the class and its direct subclasses, which do not all call its method."""
    return [owner for owner in [base, *base.__subclasses__()] if name in vars(owner)]


def rebind(owners: Iterable[object], replacements: dict[Function, Function]) -> None:
    """Replace functions under every name that these modules or classes have for them."""
    by_id = {id(original): replacement for original, replacement in replacements.items()}
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in by_id:
                setattr(owner, name, by_id[id(value)])


def after_import(name: str, action: Callable[[], object]) -> None:
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that leaves the search to the others, and wraps the loader that they return."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    wrap(spec.loader, "exec_module", self._execute)
                return spec
        return None

    def _execute(self, execute: Function, module: Any) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()
