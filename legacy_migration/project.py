"""What a rule must know of the other files, also of those that were not named."""

import ast
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, product, takewhile
from pathlib import Path
from typing import Any, TypeVar

from legacy_migration import removed, sources
from legacy_migration.discovery import every_name, repository_of
from legacy_migration.modules import Modules
from legacy_migration.reexports import Reexports
from legacy_migration.sources import flags, inheritance, python_imports
from legacy_migration.sources.documents import Config, Document
from legacy_migration.sources.flags import Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_imports import Import
from legacy_migration.sources.python_names import AUTO, RUNTIME
from legacy_migration.sources.text import Source, Unparsed

MAX_FILES = 100_000
# They are not checked, but may name a module's member or read a flag.
_ONLY_SEARCHED = {".ipynb", ".cfg", ".conf", ".gin", ".pyx"}
_DATA = {".json", ".ipynb"}  # when they are too large to read

STOCK_ENGINE, OUR_ENGINE = f"{AUTO}.Engine", f"{RUNTIME}.Engine"
ENGINES = STOCK_ENGINE, OUR_ENGINE
TO_STATIC = "paddle.distributed.to_static", f"{AUTO}.api.to_static"

Answer = TypeVar("Answer")


@dataclass
class _Survey:
    engines: set[str] = field(default_factory=set)
    needed_flags: set[str] = field(default_factory=set)
    engine_files: set[Path] = field(default_factory=set)
    deciding_files: set[Path] = field(
        default_factory=set
    )  # they may make an Engine, or use the executor flag
    engine_makers: set[tuple[str, str]] = field(default_factory=set)


@dataclass
class _Listing:
    python_files: dict[Path, str] = field(default_factory=dict)  # their texts, by real path
    other_files: list[Path] = field(default_factory=list)
    names: dict[tuple[int, int], set[Path]] = field(default_factory=lambda: defaultdict(set))  # by inode
    is_complete: bool = True
    telling: list[Source] = field(default_factory=list)  # they may have an Engine or a flag
    outside: set[Path] = field(default_factory=set)  # the folders above it


class Project:
    """The repositories of the paths, or else the paths' folders. They are read only if a rule asks."""

    def __init__(self, paths: Sequence[Path], edited: Mapping[str, Source] | None = None) -> None:
        """`edited` holds, by real path, what `fix` has not written yet."""
        self._paths, self._edited = paths, edited or {}
        self.parse = cache(self._parse)
        self._reexports = Reexports(lambda: self.modules, lambda path: self._parse(path, sources.parse).code)
        self._answers: dict[object, Any] = {}

    def once(self, question: Callable[["Project"], Answer]) -> Answer:
        if question not in self._answers:
            self._answers[question] = question(self)
        return self._answers[question]  # type: ignore[no-any-return]

    def read(self, path: Path) -> Source:
        return (self._edited and self._edited.get(os.path.realpath(path))) or Source.read(path)

    def parsed(self, source: Source) -> Parsed:
        """With what the other files tell of its names."""
        parsed = sources.parse(source)
        try:
            if parsed.code and "auto" in source.text:
                self._reexports.explain(parsed.code)
        except RecursionError:
            return sources.unparsed(source, sources.TOO_DEEP)
        return parsed

    def configs(self, parsed: Parsed) -> Iterator[Config]:
        return (self.config(document)[0] for document in parsed.documents)

    def config(self, document: Document) -> tuple[Config, Unparsed | None]:
        return inheritance.config_of(document, self.parse)

    @property
    def is_too_large(self) -> bool:
        return not self._listing

    @property
    def is_complete(self) -> bool:
        """Whether all of its code and settings could be read."""
        return bool(self._listing and self._listing.is_complete)

    @property
    def has_engine(self) -> bool:
        return not self._survey or bool(self._survey.engines)

    @property
    def has_moved(self) -> bool:
        """Whether all of its Engines are the runtime's."""
        return bool(self._survey and self._survey.engines == {OUR_ENGINE})

    def can_lose(self, flag: str) -> bool:
        """Nothing reads it, and no setting of the executor flag differs from its absence."""
        return bool(self._survey and self.is_complete and flag not in self._survey.needed_flags)

    @cached_property
    def has_to_static(self) -> bool:
        likely = (
            self.parse(path).code
            for path, text in self.python_texts()
            if "distributed" in text and "to_static" in text.replace("jit.to_static", "")
        )
        return not self._survey or any(code and any(code.uses(*TO_STATIC)) for code in likely)

    def makes_engine(self, module: str, name: str) -> bool:
        """Whether that function or class of a module or package does."""
        return bool(self._survey and (module, name) in self._survey.engine_makers)

    def names_of(self, path: Path) -> list[Path]:
        """A Python file's real path, and those of the links to it."""
        return sorted({Path(os.path.realpath(path)), *self._known.names.get(inode_of(path), ())})

    def importers(self, module: str) -> list[tuple[Path, Import]]:
        """The imports that have this word, with their files."""
        return self._importers.get(module, [])

    def may_import(self, path: Path) -> bool:
        """Whether any file's imports have the name of this one."""
        return not self.is_complete or any(self.importers(module_of(name)) for name in self.names_of(path))

    @property
    def engine_files(self) -> set[Path]:
        return (self._survey or _Survey()).engine_files

    @property
    def deciding_files(self) -> set[Path]:
        return (self._survey or _Survey()).deciding_files

    @property
    def outside(self) -> set[Path]:
        """The folders above it."""
        return self._known.outside

    @cached_property
    def modules(self) -> Modules:
        return Modules(self._known.python_files, self.outside)

    @cached_property
    def imports(self) -> dict[Path, set[Path]]:
        """What each Python file likely loads."""
        loaded_by, imports = self.modules.loaded_by, {}
        for path, text in self.python_texts():
            imports[path] = {
                one for own in set(python_imports.searched(text)) for one in loaded_by(own, path)
            }
            imports[path].update(self.modules.packages_of(path))
        return imports

    def files_with(self, word: str) -> list[Path]:
        return [path for path, text in self.python_texts() if word in text]

    def python_texts(self) -> Iterator[tuple[Path, str]]:
        return iter(self._known.python_files.items())

    def other_texts(self) -> Iterator[tuple[Path, str]]:
        return ((path, self.read(path).text) for path in self._known.other_files)

    def _parse(self, path: Path, parse: Callable[[Source], Parsed] | None = None) -> Parsed:
        try:
            return (parse or self.parsed)(self.read(path))
        except Unparsed as failure:
            return Parsed(Source(path, b""), failure=failure)

    @property
    def _known(self) -> _Listing:
        return self._listing or _Listing()

    @cached_property
    def _importers(self) -> dict[str, list[tuple[Path, Import]]]:
        importers = defaultdict(list)
        for path, text in self.python_texts():
            for wanted in dict.fromkeys(python_imports.searched(text)):
                for word in {*wanted.module.split("."), wanted.name or ""} - {"", "*"}:
                    importers[word].append((path, wanted))
        return importers

    @cached_property
    def _survey(self) -> _Survey | None:
        if not self._listing:
            return None
        survey = _Survey()
        for source in self._listing.telling:
            _note(survey, self.parsed(source), self._listing.outside)
        return survey

    @cached_property
    def _listing(self) -> _Listing | None:
        """None if there is too much to read, and then the rules assume the worst."""
        roots = roots_of(self._paths)
        files = list(islice(every_name([*self._paths, *roots], _is_searched), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            return None
        listing = _Listing(outside={one for root in roots for one in Path(os.path.realpath(root)).parents})
        seen: set[Path] = set()
        for path in files:
            try:
                source, real = self.read(path), Path(os.path.realpath(path))
            except Unparsed:
                listing.is_complete &= path.suffix in _DATA or not path.suffix or not os.path.isfile(path)
                continue
            if is_python := sources.is_python(source):
                listing.names[inode_of(path)].add(real.with_name(path.name))
            if real in seen:
                continue
            seen.add(real)
            if is_python:
                listing.python_files[real] = source.text
            else:
                listing.other_files.append(real)
            if _may_have_engine(source.text) or ("FLAGS_" in source.text and flags.NAME.search(source.text)):
                listing.telling.append(source)
        return listing


def roots_of(paths: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(map(_root_of, paths)))


def inode_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_searched(path: Path) -> bool:
    return path.suffix in _ONLY_SEARCHED or sources.is_known(path)


def _root_of(path: Path) -> Path:
    if repository := repository_of(path):
        return repository
    is_below = Path(os.path.abspath(path)).is_relative_to(Path.cwd()) and not path.is_absolute()
    return Path() if is_below else path if os.path.isdir(path) else path.parent


def module_of(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem


def _may_have_engine(text: str) -> bool:
    return "Engine" in text and ("auto" in text or "legacy_migration" in text)


def _note(survey: _Survey, parsed: Parsed, outside: set[Path]) -> None:
    source, code = parsed.source, parsed.code
    text, path = source.text, Path(os.path.realpath(source.path))
    engines = {path for _, path in code.uses(*ENGINES)} if code else set()
    survey.engines.update(
        {OUR_ENGINE} if code and engines and code.calls("legacy_migration.install") else engines
    )
    if code and engines:
        packages = takewhile(lambda one: one.parent not in outside, path.parents)
        names = {module_of(path), *(one.name for one in packages)}
        survey.engine_makers.update(product(names, _engine_makers(code)))
        survey.engine_files.add(path)
    is_deciding = engines or removed.EXECUTOR_FLAG in text or (parsed.failure and _may_have_engine(text))
    if is_deciding and sources.is_python(source):
        survey.deciding_files.add(path)

    harmless = {
        use.offset
        for use in parsed.flags
        if use.way is not Way.MENTION
        and text[use.offset - 2 : use.offset] != "${"  # that reads it too
        and (
            use.name != removed.EXECUTOR_FLAG
            or (use.value is not None and removed.means_new_executor(use.value))
        )
    }
    survey.needed_flags.update(use.name for use in parsed.flags if use.offset not in harmless)
    # By the text too, so that a use which no parser understood counts. A Python string begins at its quote.
    for found in source.outside_comments(flags.NAME):
        if parsed.failure or not harmless & {found.start(), found.start() - 1}:
            survey.needed_flags.add(found[0])


def _engine_makers(code: Code) -> set[str]:
    outer = (one for call in code.calls(*ENGINES) for one in code.ancestors(call))
    return {one.name for one in outer if isinstance(one, ast.FunctionDef | ast.ClassDef)}
