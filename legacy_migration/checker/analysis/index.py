"""The one index of a project's files, imports and names. Each part is built when it is first asked for."""

import ast
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import islice, takewhile
from pathlib import Path

from legacy_migration.checker import parsers
from legacy_migration.checker.analysis.module_finder import ModuleFinder, module_name
from legacy_migration.checker.analysis.symbols import FileSymbols, Resolver, SymbolTable
from legacy_migration.checker.discovery import inode_of, project_files, roots_of
from legacy_migration.checker.parsers import flags
from legacy_migration.checker.parsers.notebook_source import Notebook
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_imports import Import, search_imports
from legacy_migration.checker.parsers.text import Source, SourceError, real_path

MAX_FILES = 100_000
# These are not checked, but may name a module's member or read a flag.
_ONLY_SEARCHED = {".cfg", ".conf", ".gin", ".pyx"}
_DATA = {".json", ".ipynb"}  # taken for data when they cannot be read
# Re-exports of these packages of Paddle are followed, where one of these members is taken from them.
_AUTO_PACKAGES = {"auto", "auto_parallel", "fleet"}
_AUTO_MEMBERS = {"Engine", "Strategy", "shard_tensor", "shard_op", "fetch", "auto"}


class ProjectFiles:
    """A project's files as they are on disk, with what follows from them whatever `fix` edits."""

    def __init__(self, paths: Sequence[Path]) -> None:
        roots = roots_of(paths)
        files = list(islice(project_files([*paths, *roots], _is_searched), MAX_FILES + 1))
        self.is_too_large = len(files) > MAX_FILES  # then it is left empty, and the rules assume the worst
        self.is_complete = not self.is_too_large  # all of its code and settings could be read
        self.python: dict[Path, str] = {}  # texts by real path
        self.scripts: dict[Path, Source] = {}  # as read, by their paths as they were found
        self.others: dict[Path, None] = {}  # real paths, in order
        self.with_engine_or_flag: list[Path] = []  # by a search of their text
        self._links: dict[tuple[int, int], set[Path]] = defaultdict(set)  # by inode
        self._outside = {folder for root in roots for folder in real_path(root).parents}
        for path in () if self.is_too_large else files:
            self._add(path)
        # A search, since parsing every file would take four times as long as the check.
        self.imports_in = cache(lambda text: tuple(dict.fromkeys(search_imports(text))))

    @cached_property
    def finder(self) -> ModuleFinder:
        return ModuleFinder(self.python, self._outside)

    def names_of(self, path: Path) -> list[Path]:
        """A Python file's real path, and the paths of the links to it."""
        return sorted({real_path(path), *self._links.get(inode_of(path), ())})

    def package_names(self, path: Path) -> list[str]:
        """The names of the project's folders that hold the file, nearest first."""
        folders = takewhile(lambda folder: folder.parent not in self._outside, path.parents)
        return [folder.name for folder in folders]

    def _add(self, path: Path) -> None:
        try:
            source, real = parsers.read(path), real_path(path)
        except SourceError:
            self.is_complete &= path.suffix in _DATA or not path.suffix or not os.path.isfile(path)
            return
        if is_python := parsers.is_python(source):
            self._links[inode_of(path)].add(real.with_name(path.name))
        if real in self.python or real in self.others:
            return
        if is_python:
            self.python[real] = source.text
        if not is_python or isinstance(source, Notebook):  # whose magics may name any module
            self.others[real] = None
        else:
            self.scripts[path] = source
        if may_have_engine(source.text) or ("FLAGS_" in source.text and flags.NAME.search(source.text)):
            self.with_engine_or_flag.append(path)


class ProjectIndex:
    """The imports and names of the project around some paths, also in files that were not named."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self._files = paths, cache(lambda: ProjectFiles(paths))
        self._edited: dict[Path, Source] = {}
        self._read: Mapping[Path, Source] = {}
        self._tables: dict[Path, SymbolTable | None] = {}

    def with_edits(self, edited: Mapping[Path, Source]) -> "ProjectIndex":
        """The index as it will be once these contents, by real path, are written. No file is listed again."""
        index = ProjectIndex(self.paths)
        index._files, index._edited = self._files, dict(edited)
        return index

    @property
    def files(self) -> ProjectFiles:
        return self._files()

    def preload(self) -> None:
        """If the whole project is to be checked, read it once now, and not again in each worker."""
        if set(roots_of(self.paths)) <= set(map(real_path, self.paths)):
            self._read = self.files.scripts

    def read(self, path: Path) -> Source:
        edited = self._edited and self._edited.get(real_path(path))
        return edited or self._read.get(path) or parsers.read(path)

    def parse(self, source: Source) -> ParsedFile:
        """Parse a file, and resolve the names that reach Paddle's `auto` through the project's modules."""
        parsed = parsers.parse(source)
        try:
            if parsed.code and "auto" in source.text:
                self._resolve_auto(parsed.code)
        except RecursionError:
            return parsers.unparsed(source, parsers.TOO_DEEP)
        return parsed

    def parse_file(self, path: Path) -> ParsedFile:
        """Nothing is cached: syntax trees are large, so each analysis keeps only what it learns."""
        try:
            return self.parse(self.read(path))
        except SourceError as failure:
            return ParsedFile(Source(path, b""), failure=failure)

    @cached_property
    def python_texts(self) -> dict[Path, str]:
        texts = self.files.python
        return texts | {path: source.text for path, source in self._edited.items() if path in texts}

    def other_texts(self) -> Iterator[tuple[Path, str]]:
        return ((path, self.read(path).text) for path in self.files.others)

    def files_with(self, word: str) -> list[Path]:
        return [path for path, text in self.python_texts.items() if word in text]

    def importers(self, word: str) -> list[tuple[Path, Import]]:
        """The imports that have this word in their module or as their name, with their files."""
        return self._importers.get(word, [])

    def is_imported_elsewhere(self, path: Path) -> bool:
        names = map(module_name, self.files.names_of(path))
        return not self.files.is_complete or any(map(self.importers, names))

    @cached_property
    def import_graph(self) -> dict[Path, set[Path]]:
        """The files that each Python file likely loads."""
        finder, graph = self.files.finder, {}
        for path, text in self.python_texts.items():
            graph[path] = set(finder.packages_of(path))
            for imported in self.files.imports_in(text):
                graph[path].update(finder.likely_files(imported, path))
        return graph

    @cached_property
    def _importers(self) -> dict[str, list[tuple[Path, Import]]]:
        importers = defaultdict(list)
        for path, text in self.python_texts.items():
            for imported in self.files.imports_in(text):
                for word in {*imported.module.split("."), imported.name or ""} - {"", "*"}:
                    importers[word].append((path, imported))
        return importers

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(self._table, self.files.finder)

    def _table(self, path: Path) -> SymbolTable | None:
        if path not in self._tables:
            try:
                code = parsers.parse(self.read(path)).code
            except SourceError:
                code = None
            self._tables[path] = FileSymbols(code).table() if code else None
        return self._tables[path]

    def _resolve_auto(self, code: PythonCode) -> None:
        owners = [node.value for node in code.of(ast.Attribute) if node.attr in _AUTO_MEMBERS]
        if not (owners := [owner for owner in owners if not any(code.qualified_names(owner))]):
            return
        symbols, path = FileSymbols(code), real_path(code.source.path)
        resolved: dict[ast.AST, frozenset[str]] = {}
        for owner in owners:
            wanted = [ref for ref in symbols.references(owner) if _AUTO_PACKAGES.intersection(ref.names[-1:])]
            if wanted and path not in self._tables:
                self._tables[path] = symbols.table()
            targets = (target for ref in wanted for target in self._resolver.resolve(path, ref, 0))
            if names := frozenset(target for target in targets if isinstance(target, str)):
                resolved[owner] = names
        if resolved:
            code.assume(resolved)


def may_have_engine(text: str) -> bool:
    return "Engine" in text and ("auto" in text or "legacy_migration" in text)


def _is_searched(path: Path) -> bool:
    return path.suffix in _ONLY_SEARCHED or parsers.is_known(path)
