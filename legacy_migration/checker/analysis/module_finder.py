"""Which of a project's files an import loads. The job's `sys.path` is not known, so it can be several."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.parsers.python_imports import Import
from legacy_migration.checker.parsers.text import real_path

# These are known by their names, even where a project has a copy of them.
LIBRARIES = {"paddle", "legacy_migration", "paddle_ucx"}


class _Entries(NamedTuple):
    """The names that can be imported from a folder."""

    importable: set[str]
    compiled: set[str]


class ModuleFinder:
    """A map from module names to real paths. A module's location is its folder, or its file without `.py`."""

    def __init__(self, files: Iterable[Path], outside: set[Path]) -> None:
        self._parents: dict[str, set[Path]] = defaultdict(set)  # the folders that have a module of each name
        for path in files:
            for location in path.with_suffix(""), *path.parents:
                if location in outside or location.parent in self._parents[location.name]:
                    break
                self._parents[location.name].add(location.parent)
        self.file_at, self._entries = cache(_file_at), cache(_entries)
        self.locations, self._distant_roots = cache(self._find_locations), cache(self._find_distant_roots)

    def _find_locations(self, module: str, importer: Path) -> list[Path]:
        """Where the module likely is: nearest to the importer, or else in any folder that is no package."""
        return [root.joinpath(*_parts(module)) for root in self._roots(module, importer)]

    def likely_files(self, imported: Import, importer: Path) -> Iterator[Path]:
        """The files that the import likely loads, with those of their packages."""
        return self._files(imported, self._roots(imported.module, importer))

    def possible_files(self, imported: Import) -> Iterator[Path]:
        """The files that an absolute import loads under any `sys.path`."""
        first = imported.module.partition(".")[0]
        return self._files(imported, () if first in LIBRARIES else self._parents.get(first, ()))

    def has_source(self, imported: Import, importer: Path) -> bool:
        """False for a compiled extension, and for a folder that merely has a library's name."""
        locations = self.locations(imported.module, importer)
        locations += [location / imported.name for location in locations if imported.name]
        is_compiled = any(location.name in self._entries(location.parent).compiled for location in locations)
        return not is_compiled and any(map(self.file_at, locations))

    def exists(self, location: Path) -> bool:
        return self.has_module(location.parent, location.name)

    def has_module(self, folder: Path, name: str) -> bool:
        return name in self._entries(folder).importable

    def packages_of(self, path: Path) -> Iterator[Path]:
        for folder in path.parents:
            if not self._is_package(folder):
                return
            yield from filter(None, [self.file_at(folder)])

    def _files(self, imported: Import, roots: Iterable[Path]) -> Iterator[Path]:
        for location in roots:
            locations = [location] if imported.module.startswith(".") else []
            locations += [location := location / part for part in _parts(imported.module)]
            if imported.name:
                names = self._entries(location).importable if imported.name == "*" else [imported.name]
                locations += [location / name for name in names]
            yield from filter(None, map(self.file_at, locations))

    def _roots(self, module: str, importer: Path) -> list[Path]:
        """The folders from which the module is likely imported."""
        if level := len(module) - len(module.lstrip(".")):
            return list(importer.parents[level - 1 : level])
        first = module.partition(".")[0]
        if first in LIBRARIES or first in sys.stdlib_module_names or first not in self._parents:
            return []
        near = [root for root in importer.parents if root in self._parents[first] and self._has(root, module)]
        # A script sees its own folder, and a module in a package sees the folder above that package.
        tops = [root for root in near if not self._is_package(root)]
        return list(dict.fromkeys(near[:1] + tops[:1])) or self._distant_roots(module)

    def _find_distant_roots(self, module: str) -> list[Path]:
        roots = self._parents[module.partition(".")[0]]
        return sorted(root for root in roots if not self._is_package(root) and self._has(root, module))

    def _has(self, folder: Path, module: str) -> bool:
        return self.exists(folder.joinpath(*_parts(module)))

    def _is_package(self, folder: Path) -> bool:
        return "__init__" in self._entries(folder).importable


def module_name(path: Path) -> str:
    """The last part of a file's dotted name."""
    return path.parent.name if path.stem == "__init__" else path.stem


def _parts(module: str) -> list[str]:
    return [part for part in module.split(".") if part]


def _file_at(location: Path) -> Path | None:
    files = location / "__init__.py", Path(f"{location}.py")
    return next((real_path(file) for file in files if os.path.isfile(file)), None)


def _entries(folder: Path) -> _Entries:
    try:
        names = [name.partition(".") for name in os.listdir(folder)]
    except (OSError, ValueError):
        names = []
    compiled = {name for name, _, suffix in names if suffix.endswith(("so", "pyd", "pyc", "pyx"))}
    return _Entries(compiled | {name for name, _, suffix in names if suffix in ("", "py")}, compiled)
