"""Acting when a module has been imported.

wrapt has such a hook, but importing it takes several times as long as importing this package. The start-up
hook of `paddle-ucx run` loads this file by its path in any Python, so it imports nothing of ours.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, action: Callable[[], None]) -> None:
    """Run the action when the module is imported, or now if it already is. Actions run in the order given."""
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that leaves the search to the others, and wraps the loader that they return."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(fullname, path, target)):
                if spec.loader:
                    self._wrap(spec.loader)
                return spec
        return None

    def _wrap(self, loader: object) -> None:
        execute = loader.exec_module  # type: ignore[attr-defined]
        vars(loader)["exec_module"] = lambda module: self._execute(execute, module)

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        # An archive has one loader for all its modules.
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()
