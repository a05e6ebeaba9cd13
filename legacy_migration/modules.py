"""Which of a project's files an import loads. The job's `sys.path` is not known, so it can be several."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from legacy_migration.sources.python_imports import Import

# Even where a project has a copy of one, it is known by its names.
LIBRARIES = {"paddle", "legacy_migration", "paddle_ucx"}


class Modules:
    """A module's place is its folder, or its file without the suffix. Files are given by their real paths."""

    def __init__(self, files: Iterable[Path], outside: set[Path]) -> None:
        self._holders: dict[str, set[Path]] = defaultdict(set)  # the folders that have a module of each name
        for path in files:
            for place in path.with_suffix(""), *path.parents:
                if place in outside or place.parent in self._holders[place.name]:
                    break
                self._holders[place.name].add(place.parent)
        self.file_at, self._distant = cache(_file_at), cache(self._find_distant)
        self._entries = cache(_entries)

    def likely(self, module: str, importer: Path) -> list[Path]:
        """The places nearest to the importer, or else those that are in no package."""
        return [folder.joinpath(*_parts(module)) for folder in self._likely_folders(module, importer)]

    def loaded_by(self, wanted: Import, importer: Path) -> Iterator[Path]:
        """The likely files, with those of their packages."""
        return self._files(wanted, self._likely_folders(wanted.module, importer))

    def any_loaded_by(self, wanted: Import) -> Iterator[Path]:
        """Of all modules of this name, wherever they lie."""
        first = wanted.module.partition(".")[0]
        return self._files(wanted, () if first in LIBRARIES else self._holders.get(first, ()))

    def has_source(self, wanted: Import, importer: Path) -> bool:
        """A folder that merely has a library's name is none, and neither is an extension."""
        places = self.likely(wanted.module, importer)
        inner = [place / wanted.name for place in places if wanted.name]
        is_compiled = any(one.name in self._entries(one.parent)[1] for one in places + inner)
        return not is_compiled and any(map(self.file_at, places + inner))

    def exists(self, place: Path) -> bool:
        return place.name in self._entries(place.parent)[0]

    def packages_of(self, path: Path) -> Iterator[Path]:
        for folder in path.parents:
            if not self._is_package(folder):
                return
            yield from filter(None, [self.file_at(folder)])

    def _files(self, wanted: Import, folders: Iterable[Path]) -> Iterator[Path]:
        for place in folders:
            places = [place] if wanted.module.startswith(".") else []
            places += [place := place / part for part in _parts(wanted.module)]
            if wanted.name:
                names = self._entries(place)[0] if wanted.name == "*" else [wanted.name]
                places += [place / name for name in names]
            yield from filter(None, map(self.file_at, places))

    def _likely_folders(self, module: str, importer: Path) -> list[Path]:
        if level := len(module) - len(module.lstrip(".")):
            return list(importer.parents[level - 1 : level])
        first = module.partition(".")[0]
        if first in LIBRARIES or first in sys.stdlib_module_names or first not in self._holders:
            return []
        near = [one for one in importer.parents if one in self._holders[first] and self._has(one, module)]
        # A script sees its own folder, and a module of a package the one above that.
        tops = [one for one in near if not self._is_package(one)]
        return list(dict.fromkeys(near[:1] + tops[:1])) or self._distant(module)

    def _find_distant(self, module: str) -> list[Path]:
        holders = self._holders[module.partition(".")[0]]
        return sorted(one for one in holders if not self._is_package(one) and self._has(one, module))

    def _has(self, folder: Path, module: str) -> bool:
        return self.exists(folder.joinpath(*_parts(module)))

    def _is_package(self, folder: Path) -> bool:
        return "__init__" in self._entries(folder)[0]


def _parts(module: str) -> list[str]:
    return [part for part in module.split(".") if part]


def _file_at(place: Path) -> Path | None:
    files = place / "__init__.py", f"{place}.py"
    return next((Path(os.path.realpath(one)) for one in files if os.path.isfile(one)), None)


def _entries(folder: Path) -> tuple[set[str], set[str]]:
    """The names that can be imported from it, and those of them that are compiled."""
    try:
        names = [name.partition(".") for name in os.listdir(folder)]
    except (OSError, ValueError):
        return set(), set()
    compiled = {name for name, _, suffix in names if suffix.endswith(("so", "pyd", "pyc", "pyx"))}
    return compiled | {name for name, _, suffix in names if suffix in ("", "py")}, compiled
