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

_ALWAYS_SKIPPED = {".git", ".hg", ".svn", "__pycache__", "node_modules", ".ipynb_checkpoints"}
_VIRTUALENV_MARKERS = {"pyvenv.cfg", "conda-meta"}
_SHARED_FOLDERS = "/", "~", "/tmp"
_TEST_FOLDERS = {"test", "tests", "testdata", "fixtures"}

Excludes = Callable[[Path, bool], bool]  # of a path, and whether it is a folder


class DiscoveredFile(NamedTuple):
    """A file to check, or a folder with the reason why it was not entered."""

    path: Path
    obstacle: str | None = None
    is_test_data: bool = False
    ignored_rules: frozenset[str] = frozenset()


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
    """It is the same however the path is spelled. Folders that hold many projects are none themselves."""
    folder, here = _folder_of(path), Path.cwd()
    is_shared = here in (real_path(Path(os.path.expanduser(name))) for name in _SHARED_FOLDERS)
    return _repository_of(folder) or (here if folder.is_relative_to(here) and not is_shared else folder)


def _folder_of(path: Path) -> Path:
    return real_path(path if os.path.isdir(path) else path.parent)


def _repository_of(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.lexists(top / ".git")), None)


def _is_among_tests(path: Path) -> bool:
    """Whether a named path lies in a folder of tests. The folders above its project do not count."""
    folder, here = _folder_of(path), Path.cwd()
    top = _repository_of(folder)
    if not top:
        top = here if folder == here or not os.path.isdir(path) else folder.parent
    return folder.is_relative_to(top) and not _TEST_FOLDERS.isdisjoint(folder.relative_to(top).parts)


def discover(
    paths: Sequence[Path],
    exclude: Sequence[str] = (),
    gitignore: bool = True,
    excludes: Excludes | None = None,
) -> Iterator[DiscoveredFile]:
    """The files to check, each once. A file that is named is taken even if git ignores it."""
    for path in paths:
        if not os.path.lexists(path):
            raise MigrationError(path, "there is no such file or folder", "Check the path")
    walk = _Walk(patterns(exclude, ""), gitignore, _is_checked, every_name=False, excludes=excludes)
    for path in paths:
        is_among_tests, depth = _is_among_tests(path), len(path.parts)
        for file in walk.start(path):
            is_test_data = is_among_tests or not _TEST_FOLDERS.isdisjoint(file.path.parts[depth:-1])
            yield file._replace(is_test_data=is_test_data)


def project_files(paths: Sequence[Path], is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """The wanted files under each of their names, also ignored ones such as .env, but no ignored folder."""
    walk = _Walk(patterns(()), True, is_wanted, every_name=True)
    return (file.path for path in paths for file in walk.start(path) if not file.obstacle)


class _Walk:
    """A walk that follows links, and also takes names and .gitignore files that are not in UTF-8."""

    def __init__(
        self,
        excluded: GitIgnoreSpec,
        gitignore: bool,
        is_wanted: Callable[[Path], bool],
        every_name: bool,
        excludes: Excludes | None = None,
    ) -> None:
        self._excluded, self._gitignore, self._excludes = excluded, gitignore, excludes
        self._is_wanted, self._every_name = is_wanted, every_name
        self._seen: set[str] = set()

    def start(self, root: Path) -> Iterator[DiscoveredFile]:
        if not os.path.isdir(root):
            if not self._is_excluded(
                root, _folder_of(root) / root.name, _folder_of(root), False
            ) and self._is_new(root):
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
        top = real_path(root)
        absolute = os.path.join(top.joinpath(*folder.parts[len(root.parts) :]), "")
        ignores = [*self._read(absolute), *ignores]
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            rules = ignores if is_folder or not self._every_name else []
            if entry.name in _ALWAYS_SKIPPED or _is_ignored(absolute + entry.name + "/" * is_folder, rules):
                continue
            if not self._is_excluded(folder / entry.name, absolute + entry.name, top, is_folder):
                yield entry, ignores

    def _above(self, root: Path) -> list[_Ignores]:
        """The patterns of the folders above, nearest first. None hold if they ignore the root itself."""
        top = _repository_of(absolute := real_path(root))
        folders = [folder for folder in absolute.parents if top and folder.is_relative_to(top)]
        ignores = [rules for folder in folders for rules in self._read(os.path.join(folder, ""))]
        return [] if _is_ignored(f"{absolute}/", ignores) else ignores

    def _read(self, folder: str) -> Iterator[_Ignores]:
        for name in (".gitignore", ".git/info/exclude") if self._gitignore else ():
            try:
                yield _Ignores(folder, patterns(Source.read(Path(folder + name)).text.split("\n")))
            except SourceError:
                continue  # without it, more is checked

    def _is_excluded(self, path: Path, absolute: Path | str, root: Path, is_folder: bool) -> bool:
        starts = (os.curdir, root) if self._excluded.patterns else ()
        names = (os.path.relpath(absolute, start) + "/" * is_folder for start in starts)
        return any(map(self._excluded.match_file, names)) or bool(
            self._excludes and self._excludes(path, is_folder)
        )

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


def patterns(lines: Sequence[str], where: str | None = None) -> GitIgnoreSpec:
    """Git skips a pattern that is not valid. With `where`, which begins the error, it is refused."""
    valid: list[Any] = []
    for line in lines:
        try:
            valid += GitIgnoreSpec.from_lines([line]).patterns
        except (ValueError, re.error):
            if where is not None:
                raise MigrationError(
                    where + line, "it is not a pattern", "Write it as in .gitignore"
                ) from None
    return GitIgnoreSpec(valid)
