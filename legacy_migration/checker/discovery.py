"""The files under some paths, as git would see them, and the project around them."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from legacy_migration.checker import parsers
from legacy_migration.checker.parsers.text import Source, SourceError, real_path
from legacy_migration.errors import MigrationError

_ALWAYS_SKIPPED = {".git", ".hg", ".svn", "__pycache__", "node_modules"}
_VIRTUALENV_MARKERS = {"pyvenv.cfg", "conda-meta"}


class DiscoveredFile(NamedTuple):
    """A file to check, or a folder with the reason why it was not entered."""

    path: Path
    obstacle: str | None = None


class _Ignores(NamedTuple):
    """The patterns of one .gitignore."""

    folder: str  # absolute, with a last slash
    spec: GitIgnoreSpec


def roots_of(paths: Sequence[Path]) -> list[Path]:
    """The project's folders: the repositories of the paths, or else the current folder or their own."""
    return list(dict.fromkeys(map(_root_of, paths)))


def inode_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _root_of(path: Path) -> Path:
    is_below = Path(os.path.abspath(path)).is_relative_to(Path.cwd()) and not path.is_absolute()
    return _repository_of(path) or (Path() if is_below else path if os.path.isdir(path) else path.parent)


def _repository_of(path: Path) -> Path | None:
    path = Path(os.path.abspath(path))
    return next((folder for folder in (path, *path.parents) if os.path.lexists(folder / ".git")), None)


def discover(
    paths: Sequence[Path], exclude: Sequence[str] = (), gitignore: bool = True
) -> Iterator[DiscoveredFile]:
    """The files to check, each once. A file that is named is taken even if git ignores it."""
    for path in paths:
        if not os.path.lexists(path):
            raise MigrationError(path, "there is no such file or folder", "Check the path")
    walk = _Walk(_spec(exclude, is_given=True), gitignore, _is_checked, every_name=False)
    for path in paths:
        yield from walk.start(path)


def project_files(paths: Sequence[Path], is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """The wanted files under each of their names, also ignored ones such as .env, but no ignored folder."""
    walk = _Walk(_spec(()), True, is_wanted, every_name=True)
    return (file.path for path in paths for file in walk.start(path) if not file.obstacle)


class _Walk:
    """A walk that follows links, and also takes names and .gitignore files that are not in UTF-8."""

    def __init__(
        self, excluded: GitIgnoreSpec, gitignore: bool, is_wanted: Callable[[Path], bool], every_name: bool
    ) -> None:
        self._excluded, self._gitignore = excluded, gitignore
        self._is_wanted, self._every_name = is_wanted, every_name
        self._seen: set[str] = set()

    def start(self, root: Path) -> Iterator[DiscoveredFile]:
        if not os.path.isdir(root):
            if not self._is_excluded(root, root.parent, False) and self._is_new(root):
                yield DiscoveredFile(root)
            return
        # Links come last, so that what they lead to is known by its own name.
        waiting = [(root, self._above(root))]
        links: list[tuple[Path, list[_Ignores]]] = []
        while waiting or links:
            path, ignores = (waiting or links).pop()
            if os.path.isdir(path):
                if path != root and real_path(path.parent).is_relative_to(real_path(path)):
                    yield DiscoveredFile(path, "it is a link that leads back to a folder above it")
                elif self._is_new(path):
                    try:
                        for entry, inner in self._entries(path, root, ignores):
                            (links if entry.is_symlink() else waiting).append((path / entry.name, inner))
                    except OSError as error:
                        yield DiscoveredFile(path, f"it cannot be listed ({error.strerror})")
            elif self._is_wanted(path) and (self._every_name or self._is_new(path)):
                yield DiscoveredFile(path)

    def _entries(
        self, folder: Path, root: Path, ignores: list[_Ignores]
    ) -> Iterator[tuple[os.DirEntry[str], list[_Ignores]]]:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
        if folder != root and any(entry.name in _VIRTUALENV_MARKERS for entry in entries):
            return
        absolute = os.path.join(os.path.abspath(folder), "")
        ignores = [*self._read(absolute), *ignores]
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            rules = ignores if is_folder or not self._every_name else []
            if entry.name in _ALWAYS_SKIPPED or _is_ignored(absolute + entry.name + "/" * is_folder, rules):
                continue
            if not self._is_excluded(folder / entry.name, root, is_folder):
                yield entry, ignores

    def _above(self, root: Path) -> list[_Ignores]:
        """The patterns of the folders above, nearest first. None hold if they ignore the root itself."""
        top, absolute = _repository_of(root), Path(os.path.abspath(root))
        folders = [folder for folder in absolute.parents if top and folder.is_relative_to(top)]
        ignores = [rules for folder in folders for rules in self._read(os.path.join(folder, ""))]
        return [] if _is_ignored(f"{absolute}/", ignores) else ignores

    def _read(self, folder: str) -> Iterator[_Ignores]:
        for name in (".gitignore", ".git/info/exclude") if self._gitignore else ():
            try:
                yield _Ignores(folder, _spec(Source.read(Path(folder + name)).text.split("\n")))
            except SourceError:
                continue  # without it, more is checked

    def _is_excluded(self, path: Path, root: Path, is_folder: bool) -> bool:
        starts = (os.curdir, root) if self._excluded.patterns else ()
        names = (os.path.relpath(path, start) + "/" * is_folder for start in starts)
        return any(map(self._excluded.match_file, names))

    def _is_new(self, path: Path) -> bool:
        real = os.path.realpath(path)
        is_new = real not in self._seen
        self._seen.add(real)
        return is_new


def _is_checked(path: Path) -> bool:
    """A link that loops counts too, so that it is reported."""
    if parsers.is_known(path):
        return True
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _is_ignored(path: str, ignores: list[_Ignores]) -> bool:
    verdicts = (spec.check_file(path[len(folder) :]).include for folder, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _spec(lines: Sequence[str], is_given: bool = False) -> GitIgnoreSpec:
    """Git skips a pattern that is not valid."""
    valid: list[Any] = []
    for line in lines:
        try:
            valid += GitIgnoreSpec.from_lines([line]).patterns
        except (ValueError, re.error):
            if is_given:
                raise MigrationError(line, "it is not a pattern", "Write it as in .gitignore") from None
    return GitIgnoreSpec(valid)
