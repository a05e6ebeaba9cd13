"""Whether the executor flag that a script sets can reach anything but the script's own Engines.

It lives in the script's process and in that one's children. So nothing that the script imports may read it,
make an Engine or start a process, and nothing else may load the script.
"""

import ast
import re
import sys
from functools import cache
from pathlib import Path

from legacy_migration import removed
from legacy_migration.checker.analysis.dynamic_imports import DynamicImports
from legacy_migration.checker.analysis.engines import ENGINES, EngineUsage
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.module_finder import LIBRARIES, module_name
from legacy_migration.checker.parsers.magics import MagicKind
from legacy_migration.checker.parsers.notebook_source import Notebook
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_imports import Import
from legacy_migration.checker.parsers.text import real_path

_RUNNERS = {"subprocess", "runpy", "importlib", "pty", "asyncio", "unittest", "imp", "pkgutil", "zipimport"}
# Any other package might make an Engine, or start a process that does.
HARMLESS_PACKAGES = {
    *sys.stdlib_module_names - _RUNNERS,
    *LIBRARIES,
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "tqdm", "yaml", "matplotlib", "visualdl"),
}
_SPAWNERS = ("os.system", "os.popen", "os.exec", "os.spawn", "os.posix_spawn", "paddle.distributed.launch")
_LOADED_IMPLICITLY = re.compile(r"conftest|(site|user)customize")
_TEST = re.compile(r"test.*|.*_test")

_Dependency = Path | Import


class FlagScope:
    """An analysis of how far a script's setting of the executor flag reaches."""

    def __init__(self, index: ProjectIndex, engines: EngineUsage, dynamic_imports: DynamicImports) -> None:
        self._index, self._engines, self._dynamic_imports = index, engines, dynamic_imports
        self._finder, self._dependencies = index.files.finder, cache(self._find_dependencies)
        self._harmless: dict[_Dependency, bool] = {}  # a cache, since scripts share their helpers

    def is_confined_to(self, code: PythonCode) -> bool:
        path = real_path(code.source.path)
        if len(list(code.source.outside_comments(re.compile(removed.EXECUTOR_FLAG)))) > 1:
            return False
        if (dependencies := self._imported_by(code, path)) is None or self._may_be_loaded(path):
            return False
        return all(map(self._is_harmless, [*dependencies, *self._finder.packages_of(path)]))

    def _may_be_loaded(self, path: Path) -> bool:
        name = module_name(path)
        if self._index.is_imported_elsewhere(path) or _LOADED_IMPLICITLY.fullmatch(name):
            return True
        if len(self._engines.flag_dependents) < 2:  # whatever loads it has nothing to pass the flag to
            return False
        # A test runner loads all tests into one process.
        return bool(_TEST.fullmatch(name) or self._dynamic_imports.loader_of(path))

    def _is_harmless(self, start: _Dependency) -> bool:
        """Whether the flag can neither be read in it nor escape from it, nor in anything that it loads."""
        importers: dict[_Dependency, _Dependency | None] = {start: None}
        queue = [start]
        for current in queue:
            if self._harmless.get(current):
                continue
            if current in self._harmless or (dependencies := self._dependencies(current)) is None:
                harmful: _Dependency | None = current
                while harmful:
                    self._harmless[harmful], harmful = False, importers[harmful]
                return False
            new = [dependency for dependency in dependencies if dependency not in importers]
            importers.update(dict.fromkeys(new, current))
            queue += new
        self._harmless.update(dict.fromkeys(queue, True))
        return True

    def _find_dependencies(self, dependency: _Dependency) -> set[_Dependency] | None:
        if isinstance(dependency, Import):
            return set(self._finder.possible_files(dependency))
        code = self._index.parse_file(dependency).code
        if not code or any(code.uses(*ENGINES)) or removed.EXECUTOR_FLAG in code.source.text:
            return None
        return self._imported_by(code, dependency)

    def _imported_by(self, code: PythonCode, path: Path) -> set[_Dependency] | None:
        """None if the flag may be read in the file, or escape from it in another way."""
        if _may_leak_flag(code):
            return None
        dependencies = set[_Dependency]()
        # From the tree, since the index's search can take a docstring's line for an unknown library.
        for imported in map(code.import_of, code.of(ast.alias)):
            package = imported.module.partition(".")[0]
            if package not in HARMLESS_PACKAGES and not self._finder.has_source(imported, path):
                return None
            dependencies.update([imported] if package else self._finder.likely_files(imported, path))
        return dependencies


def _may_leak_flag(code: PythonCode) -> bool:
    if "use_new_executor" in code.source.text or code.taken & {"exec", "eval", "__import__"}:
        return True
    if isinstance(code.source, Notebook) and any(
        magic.kind is MagicKind.SHELL for magic in code.source.magics
    ):
        return True
    for node in code.names_and_attributes:
        names, user = code.qualified_names(node), code.parent[node]
        is_engine_passed_on = names.intersection(ENGINES) and not code.call_of(node)
        # Other variables may be used by name, but not the environment as a whole.
        by_name = isinstance(user, ast.Subscript) or getattr(user, "attr", "") in ("get", "pop", "setdefault")
        is_environment_passed_on = "os.environ" in names and not by_name
        starts_process = any(name.startswith(_SPAWNERS) for name in names)
        if is_engine_passed_on or is_environment_passed_on or starts_process:
            return True
    return False
