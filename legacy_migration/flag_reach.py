"""Whether the executor flag that a script sets can reach anything but the script's own Engines.

It lives in the script's process and that one's children. So nothing that the script imports may read it,
make an Engine or start a process, and nothing else may load the script.
"""

import ast
import os
import re
import sys
from functools import cache
from pathlib import Path

from legacy_migration import removed
from legacy_migration.dynamic_imports import DynamicImports
from legacy_migration.modules import LIBRARIES
from legacy_migration.project import ENGINES, Project, module_of
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_imports import Import

_RUNNERS = {"subprocess", "runpy", "importlib", "pty", "asyncio", "unittest", "imp", "pkgutil", "zipimport"}
# Any other package might make an Engine of its own, or start a process that does.
_HARMLESS_PACKAGES = {
    *sys.stdlib_module_names - _RUNNERS,
    *LIBRARIES,
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "tqdm", "yaml", "matplotlib", "visualdl"),
}
_PASSING_ON = ("os.system", "os.popen", "os.exec", "os.spawn", "os.posix_spawn", "paddle.distributed.launch")
_LOADED_UNASKED = re.compile(r"conftest|(site|user)customize")
_TEST = re.compile(r"test.*|.*_test")


class FlagReach:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._harmless: dict[Path | Import, bool] = {}
        self._needs = cache(self._find_needs)

    def stays_in(self, code: Code) -> bool:
        path = Path(os.path.realpath(code.source.path))
        if len(list(code.source.outside_comments(re.compile(removed.EXECUTOR_FLAG)))) > 1:
            return False
        if (needs := self._loaded_by(code, path)) is None or self._may_be_loaded(path):
            return False
        return all(map(self._is_harmless, [*needs, *self._project.modules.packages_of(path)]))

    def _may_be_loaded(self, path: Path) -> bool:
        project, name = self._project, module_of(path)
        if project.may_import(path) or _LOADED_UNASKED.fullmatch(name):
            return True
        if len(project.deciding_files) < 2:  # whatever loads it has nothing to pass the flag to
            return False
        # A test runner loads all tests into one process.
        return bool(_TEST.fullmatch(name) or project.once(DynamicImports).loader_of(path))

    def _is_harmless(self, start: Path | Import) -> bool:
        """With all that it loads. The answers are kept, since many scripts share their helpers."""
        loaders: dict[Path | Import, Path | Import | None] = {start: None}
        waiting = [start]
        for one in waiting:
            if self._harmless.get(one):
                continue
            if one in self._harmless or (needs := self._needs(one)) is None:
                faulty: Path | Import | None = one
                while faulty:
                    self._harmless[faulty], faulty = False, loaders[faulty]
                return False
            new = [need for need in needs if need not in loaders]
            loaders.update(dict.fromkeys(new, one))
            waiting += new
        self._harmless.update(dict.fromkeys(waiting, True))
        return True

    def _find_needs(self, one: Path | Import) -> set[Path | Import] | None:
        if isinstance(one, Import):
            return set(self._project.modules.any_loaded_by(one))
        code = self._project.parse(one).code
        if not code or any(code.uses(*ENGINES)) or removed.EXECUTOR_FLAG in code.source.text:
            return None
        return self._loaded_by(code, one)

    def _loaded_by(self, code: Code, path: Path) -> set[Path | Import] | None:
        """None if the flag may be read in the file, or get out of it in another way."""
        if _lets_it_out(code):
            return None
        modules, needs = self._project.modules, set[Path | Import]()
        for alias in code.of(ast.alias):
            wanted = code.import_of(alias)
            is_known = wanted.module.partition(".")[0] in _HARMLESS_PACKAGES or modules.has_source(
                wanted, path
            )
            if not is_known:
                return None
            needs.update(modules.loaded_by(wanted, path) if wanted.module.startswith(".") else [wanted])
        return needs


def _lets_it_out(code: Code) -> bool:
    if "use_new_executor" in code.source.text or code.taken & {"exec", "eval", "__import__"}:
        return True
    for node in code.names_and_attributes:
        meanings, user = code.meanings(node), code.parent[node]
        is_called = isinstance(user, ast.Call) and user.func is node
        if any(one.startswith(_PASSING_ON) for one in meanings) or (
            meanings & set(ENGINES) and not is_called
        ):
            return True
        # Its other variables may be used by name, but not the whole of it.
        by_name = isinstance(user, ast.Subscript) or getattr(user, "attr", "") in ("get", "pop", "setdefault")
        if "os.environ" in meanings and not by_name:
            return True
    return False
