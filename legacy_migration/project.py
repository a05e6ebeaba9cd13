"""What a rule must know of the other files, also of those that were not named."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, product, takewhile
from pathlib import Path

from legacy_migration import removed, sources
from legacy_migration.discovery import discover, repository_of
from legacy_migration.sources import flags, inheritance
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

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+[\w.]+[ \t]+)?import[ \t]+(?:\([^()]*\)|(?:.*\\\n)*.*)", re.MULTILINE
)


@dataclass
class _Survey:
    engines: set[str] = field(default_factory=set)
    needed_flags: set[str] = field(default_factory=set)
    deciding_modules: set[str] = field(default_factory=set)  # they make an Engine, or use the executor flag
    engine_makers: set[tuple[str, str]] = field(default_factory=set)
    # The Python files of each module or package.
    modules: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    python_files: list[Path] = field(default_factory=list)


class Project:
    """The repositories of the paths, or else the paths' folders. They are read only if a rule asks."""

    def __init__(self, paths: Sequence[Path], edited: Mapping[str, Source] | None = None) -> None:
        """`edited` holds, by real path, what `fix` has not written yet."""
        self._paths, self._edited = paths, edited or {}
        self.parse, self._takers = cache(self._parse), cache(self._find_takers)

    def read(self, path: Path) -> Source:
        return (self._edited and self._edited.get(os.path.realpath(path))) or Source.read(path)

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
            for path, text in self._python_texts()
            if "distributed" in text and "to_static" in text.replace("jit.to_static", "")
        )
        return not self._survey or any(code and any(code.uses(*TO_STATIC)) for code in likely)

    def makes_engine(self, module: str, name: str) -> bool:
        """Whether that function or class of a module or package does."""
        return bool(self._survey and (module, name) in self._survey.engine_makers)

    def files_of(self, module: str) -> list[Path]:
        """Of all modules and packages of this name."""
        return self._survey.modules.get(module, []) if self._survey else []

    def may_take(self, name: str, path: Path) -> bool:
        """Whether another file may get the name from this one."""
        path = Path(os.path.abspath(path))
        return not self._survey or any(one != path for one in self._takers(_module_of(path), name))

    @cached_property
    def imports_engine_code(self) -> bool:
        """Then a flag that one file sets may reach an Engine in another."""
        return not self._survey or bool(self._survey.deciding_modules & {"conftest", *self._importers})

    def _parse(self, path: Path) -> Parsed:
        try:
            return sources.parse(self.read(path))
        except Unparsed as failure:
            return Parsed(Source(path, b""), failure=failure)

    def _find_takers(self, module: str, name: str) -> list[Path]:
        return [path for path, text in self._importers.get(module, ()) if name in text]

    def _python_texts(self) -> Iterator[tuple[Path, str]]:
        return ((path, self.read(path).text) for path in (self._survey or _Survey()).python_files)

    @cached_property
    def _importers(self) -> dict[str, list[tuple[Path, str]]]:
        """The files whose imports have each word."""
        importers = defaultdict(list)
        for path, text in self._python_texts():
            for word in set(re.findall(r"\w+", " ".join(_IMPORT.findall(text)))):
                importers[word].append((path, text))
        return importers

    @cached_property
    def _survey(self) -> _Survey | None:
        """None if there is too much to read, and then the rules assume the worst."""
        roots = dict.fromkeys(map(_root_of, self._paths))
        # Git often ignores a file of settings, such as .env.
        files = list(islice(discover([*self._paths, *roots], only_folders=True), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            return None
        survey, outside = _Survey(), {one for root in roots for one in Path(os.path.abspath(root)).parents}
        for found in files:
            try:
                _note(survey, self.read(found.path), outside)
            except Unparsed:
                continue  # a folder, or data
        return survey


def _root_of(path: Path) -> Path:
    if repository := repository_of(path):
        return repository
    is_below = Path(os.path.abspath(path)).is_relative_to(Path.cwd()) and not path.is_absolute()
    return Path() if is_below else path if os.path.isdir(path) else path.parent


def _module_of(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem


def _note(survey: _Survey, source: Source, outside: set[Path]) -> None:
    text, path = source.text, Path(os.path.abspath(source.path))
    is_python, module = sources.is_python(source), _module_of(path)
    names = {module, *(one.name for one in takewhile(lambda one: one.parent not in outside, path.parents))}
    if is_python:
        for name in names:
            survey.modules[name].append(path)
        survey.python_files.append(path)
    may_have_engine = "Engine" in text and ("auto" in text or "legacy_migration" in text)
    if not may_have_engine and not ("FLAGS_" in text and flags.NAME.search(text)):
        return
    parsed = sources.parse(source)
    code = parsed.code
    engines = {path for _, path in code.uses(*ENGINES)} if code else set()
    survey.engines.update(
        {OUR_ENGINE} if code and engines and code.calls("legacy_migration.install") else engines
    )
    if code and engines:
        survey.engine_makers.update(product(names, _engine_makers(code)))
    if is_python and (engines or removed.EXECUTOR_FLAG in text or (parsed.failure and may_have_engine)):
        survey.deciding_modules.add(module)

    harmless = {
        use.offset
        for use in parsed.flags
        if use.way is not Way.MENTION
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
