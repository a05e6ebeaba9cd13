"""The files under some paths, as git would see them."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from legacy_migration import sources
from legacy_migration.errors import MigrationError
from legacy_migration.sources.text import Source, Unparsed

_NEVER = {".git", ".hg", ".svn", "__pycache__", "node_modules"}
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


class Found(NamedTuple):
    path: Path
    obstacle: str | None = None  # for a folder that was not entered


class _Ignores(NamedTuple):
    folder: str  # absolute, with a last slash
    spec: GitIgnoreSpec


def repository_of(path: Path) -> Path | None:
    path = Path(os.path.abspath(path))
    return next((folder for folder in (path, *path.parents) if os.path.lexists(folder / ".git")), None)


def discover(paths: Sequence[Path], exclude: Sequence[str] = (), gitignore: bool = True) -> Iterator[Found]:
    """Each once. A file that is named is taken even if git ignores it."""
    for path in paths:
        if not os.path.lexists(path):
            raise MigrationError(path, "there is no such file or folder", "Check the path")
    walk = _Walk(_spec(exclude, is_given=True), gitignore, _is_checked, every_name=False)
    for path in paths:
        yield from walk.start(path)


def every_name(paths: Sequence[Path], is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """With links, and with ignored files such as .env, but without ignored folders."""
    walk = _Walk(_spec(()), True, is_wanted, every_name=True)
    return (file.path for path in paths for file in walk.start(path) if not file.obstacle)


class _Walk:
    def __init__(
        self, excluded: GitIgnoreSpec, gitignore: bool, is_wanted: Callable[[Path], bool], every_name: bool
    ) -> None:
        self._excluded, self._gitignore = excluded, gitignore
        self._is_wanted, self._every_name = is_wanted, every_name
        self._seen: set[str] = set()

    def start(self, root: Path) -> Iterator[Found]:
        if not os.path.isdir(root):
            if not self._is_excluded(root, root.parent, False) and self._is_new(root):
                yield Found(root)
            return
        # Links come last, so that what they lead to is known by its own name.
        waiting = [(root, self._above(root))]
        links: list[tuple[Path, list[_Ignores]]] = []
        while waiting or links:
            path, ignores = (waiting or links).pop()
            if os.path.isdir(path):
                if path != root and Path(os.path.realpath(path.parent)).is_relative_to(
                    os.path.realpath(path)
                ):
                    yield Found(path, "it is a link that leads back to a folder above it")
                elif self._is_new(path):
                    try:
                        for entry, inner in self._entries(path, root, ignores):
                            (links if entry.is_symlink() else waiting).append((path / entry.name, inner))
                    except OSError as error:
                        yield Found(path, f"it cannot be listed ({error.strerror})")
            elif self._is_wanted(path) and (self._every_name or self._is_new(path)):
                yield Found(path)

    def _entries(
        self, folder: Path, root: Path, ignores: list[_Ignores]
    ) -> Iterator[tuple[os.DirEntry[str], list[_Ignores]]]:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
        if folder != root and any(entry.name in _MARKS_OF_AN_ENVIRONMENT for entry in entries):
            return
        absolute = os.path.join(os.path.abspath(folder), "")
        ignores = [*self._read(absolute), *ignores]
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            rules = ignores if is_folder or not self._every_name else []
            if entry.name in _NEVER or _is_ignored(absolute + entry.name + "/" * is_folder, rules):
                continue
            if not self._is_excluded(folder / entry.name, root, is_folder):
                yield entry, ignores

    def _above(self, root: Path) -> list[_Ignores]:
        """Nearest first. For a folder that is named although it is ignored, none."""
        top, absolute = repository_of(root), Path(os.path.abspath(root))
        folders = [one for one in absolute.parents if top and one.is_relative_to(top)]
        ignores = [one for folder in folders for one in self._read(os.path.join(folder, ""))]
        return [] if _is_ignored(f"{absolute}/", ignores) else ignores

    def _read(self, folder: str) -> Iterator[_Ignores]:
        for name in (".gitignore", ".git/info/exclude") if self._gitignore else ():
            try:
                yield _Ignores(folder, _spec(Source.read(Path(folder + name)).text.split("\n")))
            except Unparsed:
                continue  # without it, more is checked

    def _is_excluded(self, path: Path, root: Path, is_folder: bool) -> bool:
        starts = (os.curdir, root) if self._excluded.patterns else ()
        return any(self._excluded.match_file(os.path.relpath(path, one) + "/" * is_folder) for one in starts)

    def _is_new(self, path: Path) -> bool:
        real = os.path.realpath(path)
        is_new = real not in self._seen
        self._seen.add(real)
        return is_new


def _is_checked(path: Path) -> bool:
    """A link that loops is, so that it is reported."""
    if sources.is_known(path):
        return True
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _is_ignored(path: str, ignores: list[_Ignores]) -> bool:
    verdicts = (spec.check_file(path[len(folder) :]).include for folder, spec in ignores)
    return next((one for one in verdicts if one is not None), False)


def _spec(lines: Sequence[str], is_given: bool = False) -> GitIgnoreSpec:
    """Git passes over a pattern that is not valid."""
    valid: list[Any] = []
    for line in lines:
        try:
            valid += GitIgnoreSpec.from_lines([line]).patterns
        except (ValueError, re.error):
            if is_given:
                raise MigrationError(line, "it is not a pattern", "Write it as in .gitignore") from None
    return GitIgnoreSpec(valid)
