"""What a rule must know of the other files, also of those that were not named."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, product, takewhile
from pathlib import Path
from typing import Any, TypeVar

from legacy_migration import removed, sources
from legacy_migration.discovery import discover, repository_of
from legacy_migration.modules import Modules
from legacy_migration.reexports import Reexports
from legacy_migration.sources import flags, inheritance, python_imports
from legacy_migration.sources.documents import Config, Document
from legacy_migration.sources.flags import Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import AUTO, RUNTIME
from legacy_migration.sources.text import Source, Unparsed

MAX_FILES = 100_000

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
    python_files: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    telling: list[Source] = field(default_factory=list)  # they may have an Engine or a flag
    outside: set[Path] = field(default_factory=set)  # the folders above it


class Project:
    """The repositories of the paths, or else the paths' folders. They are read only if a rule asks."""

    def __init__(self, paths: Sequence[Path], edited: Mapping[str, Source] | None = None) -> None:
        """`edited` holds, by real path, what `fix` has not written yet."""
        self._paths, self._edited = paths, edited or {}
        self.parse, self._takers = cache(self._parse), cache(self._find_takers)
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
    def has_engine(self) -> bool:
        return bool(self._survey and self._survey.engines)

    @property
    def has_moved(self) -> bool:
        """Whether all of its Engines are the runtime's."""
        return bool(self._survey and self._survey.engines == {OUR_ENGINE})

    def can_lose(self, flag: str) -> bool:
        """Nothing reads it, and no setting of the executor flag differs from its absence."""
        return bool(self._survey and flag not in self._survey.needed_flags)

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

    def may_take(self, name: str, path: Path) -> bool:
        """Whether another file may get the name from this one."""
        path = Path(os.path.realpath(path))
        return not self._survey or any(one != path for one in self._takers(module_of(path), name))

    def may_import(self, path: Path) -> bool:
        """Whether any file's imports have the name of this one."""
        return not self._survey or module_of(path) in self._importers

    @property
    def engine_files(self) -> set[Path]:
        return (self._survey or _Survey()).engine_files

    @property
    def deciding_files(self) -> set[Path]:
        return (self._survey or _Survey()).deciding_files

    @cached_property
    def modules(self) -> Modules:
        return Modules(self._known.python_files, self._known.outside)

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
        return ((path, self.read(path).text) for path in self._known.python_files)

    def other_texts(self) -> Iterator[str]:
        return (self.read(path).text for path in self._known.other_files)

    def _parse(self, path: Path, parse: Callable[[Source], Parsed] | None = None) -> Parsed:
        try:
            return (parse or self.parsed)(self.read(path))
        except Unparsed as failure:
            return Parsed(Source(path, b""), failure=failure)

    def _find_takers(self, module: str, name: str) -> list[Path]:
        return [path for path, text in self._importers.get(module, ()) if name in text]

    @property
    def _known(self) -> _Listing:
        return self._listing or _Listing()

    @cached_property
    def _importers(self) -> dict[str, list[tuple[Path, str]]]:
        """The files whose imports have each word."""
        importers = defaultdict(list)
        for path, text in self.python_texts():
            imports = " ".join(f"{module} {name or ''}" for module, name in python_imports.searched(text))
            for word in set(re.findall(r"\w+", imports)):
                importers[word].append((path, text))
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
        roots = dict.fromkeys(map(_root_of, self._paths))
        # Git often ignores a file of settings, such as .env.
        files = list(islice(discover([*self._paths, *roots], only_folders=True), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            return None
        listing = _Listing(outside={one for root in roots for one in Path(os.path.realpath(root)).parents})
        for found in files:
            try:
                source = self.read(found.path)
            except Unparsed:
                continue  # a folder, or data
            own = listing.python_files if sources.is_python(source) else listing.other_files
            own.append(Path(os.path.realpath(found.path)))
            if _may_have_engine(source.text) or ("FLAGS_" in source.text and flags.NAME.search(source.text)):
                listing.telling.append(source)
        return listing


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
