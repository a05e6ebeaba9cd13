"""What a rule must know of the other files, also of those that were not named."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from legacy_migration import removed, sources
from legacy_migration.discovery import discover, repository_of
from legacy_migration.sources import flags, inheritance
from legacy_migration.sources.documents import Config, Document
from legacy_migration.sources.flags import Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_names import AUTO, RUNTIME
from legacy_migration.sources.text import Source, Unparsed

MAX_FILES = 100_000

STOCK_ENGINE, OUR_ENGINE = f"{AUTO}.Engine", f"{RUNTIME}.Engine"

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+[\w.]+[ \t]+)?import[ \t]+(?:\([^()]*\)|(?:.*\\\n)*.*)", re.MULTILINE
)


class _Survey(NamedTuple):
    engines: set[str]
    needed_flags: set[str]
    local_modules: set[str]
    imported: set[str]
    deciding_modules: set[str]  # they make an Engine, or use the executor flag


class Project:
    """The repositories of the paths, or else the paths' folders. They are read only if a rule asks."""

    def __init__(self, paths: Sequence[Path], edited: Mapping[str, Source] | None = None) -> None:
        """`edited` holds, by real path, what `fix` has not written yet."""
        self._paths, self._edited = paths, edited or {}
        self._bases: dict[Path, Parsed] = {}

    def read(self, path: Path) -> Source:
        return (self._edited and self._edited.get(os.path.realpath(path))) or Source.read(path)

    def configs(self, parsed: Parsed) -> Iterator[Config]:
        return (self.config(document)[0] for document in parsed.documents)

    def config(self, document: Document) -> tuple[Config, Unparsed | None]:
        return inheritance.config_of(document, self._base)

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

    def has_module(self, name: str) -> bool:
        return bool(self._survey and name in self._survey.local_modules)

    @property
    def imports_engine_code(self) -> bool:
        """Then a flag that one file sets may reach an Engine in another."""
        return not self._survey or bool(
            self._survey.deciding_modules & (self._survey.imported | {"conftest"})
        )

    def _base(self, path: Path) -> Parsed:
        if path not in self._bases:
            try:
                self._bases[path] = sources.parse(self.read(path))
            except Unparsed as failure:
                self._bases[path] = Parsed(Source(path, b""), failure=failure)
        return self._bases[path]

    @cached_property
    def _survey(self) -> _Survey | None:
        """None if there is too much to read, and then the rules assume the worst."""
        roots = dict.fromkeys([*self._paths, *map(_root_of, self._paths)])
        files = list(islice(discover(list(roots)), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            return None
        survey = _Survey(set(), set(), set(), set(), set())
        for found in files:
            try:
                _note(survey, self.read(found.path))
            except Unparsed:
                continue  # a folder, or data
        return survey


def _root_of(path: Path) -> Path:
    if repository := repository_of(path):
        return repository
    is_below = Path(os.path.abspath(path)).is_relative_to(Path.cwd()) and not path.is_absolute()
    return Path() if is_below else path if os.path.isdir(path) else path.parent


def _note(survey: _Survey, source: Source) -> None:
    text, path = source.text, Path(os.path.abspath(source.path))
    is_python = path.suffix == ".py"
    module = path.parent.name if path.stem == "__init__" else path.stem
    if is_python:
        survey.local_modules.update((module, path.parent.name))
        survey.imported.update(re.findall(r"\w+", " ".join(_IMPORT.findall(text))))
    may_have_engine = "Engine" in text and ("auto" in text or "legacy_migration" in text)
    if not may_have_engine and not ("FLAGS_" in text and flags.NAME.search(text)):
        return
    parsed = sources.parse(source)
    code = parsed.code
    engines = {path for _, path in code.uses(STOCK_ENGINE, OUR_ENGINE)} if code else set()
    survey.engines.update(
        {OUR_ENGINE} if code and engines and code.calls("legacy_migration.install") else engines
    )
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
    # By the text, so that a use which no parser understood counts too. A Python string begins at its quote.
    for found in source.outside_comments(flags.NAME):
        if parsed.failure or not harmless & {found.start(), found.start() - 1}:
            survey.needed_flags.add(found[0])
