"""Where a project makes Engines, and which flags it still needs."""

import ast
import re
from functools import cached_property
from itertools import product
from pathlib import Path

from legacy_migration import removed
from legacy_migration.checker import parsers
from legacy_migration.checker.analysis.index import ProjectIndex, may_have_engine
from legacy_migration.checker.analysis.module_finder import module_name
from legacy_migration.checker.parsers import flags
from legacy_migration.checker.parsers.flags import FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import AUTO, RUNTIME
from legacy_migration.checker.parsers.text import real_path

PADDLE_ENGINE, RUNTIME_ENGINE = f"{AUTO}.Engine", f"{RUNTIME}.Engine"
ENGINES = PADDLE_ENGINE, RUNTIME_ENGINE
TO_STATIC = "paddle.distributed.to_static", f"{AUTO}.api.to_static"
_TO_STATIC_NAME = re.compile(r"to_static\b(?<!\wto_static)(?<!jit\.to_static)")


class EngineUsage:
    """A project's uses of the Engine and of the removed flags."""

    def __init__(self, index: ProjectIndex) -> None:
        self._index = index
        self.files: dict[Path, set[str]] = {}  # they name an Engine, of these classes
        self.flag_dependents: set[Path] = set()  # they may make an Engine, or use the executor flag
        self.factories: set[tuple[str, str]] = set()  # a module or package, and its function or class
        self.classes: set[str] = set()
        self._needed_flags: set[str] = set()
        for path in index.files.with_engine_or_flag:
            self._add(index.parse_file(path))

    @property
    def has_engine(self) -> bool:
        return self._index.files.is_too_large or bool(self.classes)

    @property
    def all_engines_migrated(self) -> bool:
        return self.classes == {RUNTIME_ENGINE}

    @cached_property
    def to_static_files(self) -> list[Path]:
        codes = (
            (path, self._index.parse_file(path).code)
            for path, text in self._index.python_texts.items()
            if "distributed" in text and "to_static" in text and _TO_STATIC_NAME.search(text)
        )
        return [path for path, code in codes if code and any(code.uses(*TO_STATIC))]

    @property
    def has_to_static(self) -> bool:
        return self._index.files.is_too_large or bool(self.to_static_files)

    def flag_is_removable(self, flag: str) -> bool:
        """Whether nothing reads it, and no setting of the executor flag differs from its absence."""
        return self._index.files.is_complete and flag not in self._needed_flags

    def _add(self, parsed: ParsedFile) -> None:
        text, path = parsed.source.text, real_path(parsed.source.path)
        if parsed.code:
            self._add_engines(parsed.code, path)
        may_depend = removed.EXECUTOR_FLAG in text or (parsed.failure and may_have_engine(text))
        if path in self.files or (may_depend and parsers.is_python(parsed.source)):
            self.flag_dependents.add(path)
        self._needed_flags |= _needed_flags(parsed)

    def _add_engines(self, code: PythonCode, path: Path) -> None:
        if not (classes := {name for _, name in code.uses(*ENGINES)}):
            return
        self.files[path] = {RUNTIME_ENGINE} if code.calls_install else classes
        self.classes |= self.files[path]
        outer = (node for call in code.calls(*ENGINES) for node in code.ancestors(call))
        factories = {node.name for node in outer if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        self.factories.update(product([module_name(path), *self._index.files.package_names(path)], factories))


def _needed_flags(parsed: ParsedFile) -> set[str]:
    harmless = {
        use.offset
        for use in parsed.flags
        if use.kind is not FlagUseKind.MENTION
        and parsed.source.text[use.offset - 2 : use.offset] != "${"  # ${FLAG:=1} reads it too
        and (use.name != removed.EXECUTOR_FLAG or use.selects_new_executor)
    }
    # The text is searched too, for uses that no parser understood. A Python string begins at its quote.
    return {use.name for use in parsed.flags if use.offset not in harmless} | {
        match[0]
        for match in parsed.source.outside_comments(flags.NAME)
        if parsed.failure or not harmless & {match.start(), match.start() - 1}
    }
