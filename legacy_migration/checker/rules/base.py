"""What a rule is, and what it reports."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.documents import Config, Setting
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.flags import FlagUse
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.text import Source

Severity = Literal["error", "warning"]
ENGINE_RULE = "auto-engine"


class Violation(NamedTuple):
    """What a rule finds at an offset. The remedy and the severity are the rule's, unless they are given."""

    source: Source
    offset: int
    message: str
    remedy: str | None = None
    severity: Severity | None = None
    fix: Fix | str | None = None  # or why the usual fix is not made
    fixed_with: str | None = None  # the rule whose fix in this file cures it too, or lets it be fixed

    @classmethod
    def at_node(cls, code: PythonCode, node: ast.AST, message: str, remedy: str | None = None) -> "Violation":
        return cls(code.source, code.offset_of(node), message, remedy)

    @classmethod
    def at_setting(cls, setting: Setting, message: str, remedy: str | None = None) -> "Violation":
        return cls(setting.source, setting.entry.start, message, remedy)

    def as_warning(self) -> "Violation":
        return self._replace(severity="warning")


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """A kind of finding: its documentation, and a function for each kind of syntax that it looks at."""

    id: str
    severity: Severity
    summary: str
    reason: str
    replacement: str
    fixes: str | None = None  # what `fix` does about it
    fixed_by_install: bool = False
    # The prefilter: the rule finds something only in a file that has all identifiers of one of these sets.
    identifiers: Sequence[set[str]]
    in_python: Callable[[PythonCode, Project], Iterable[Violation]] | None = None
    in_config: Callable[[Config, Project], Iterable[Violation]] | None = None
    in_flag: Callable[[FlagUse, ParsedFile, Project], Iterable[Violation]] | None = None
    in_file: Callable[[ParsedFile, Project], Iterable[Violation]] | None = None

    def find(
        self, parsed: ParsedFile, configs: Sequence[Config], flags: Sequence[FlagUse], project: Project
    ) -> Iterable[Violation]:
        if self.in_python and parsed.code:
            yield from self.in_python(parsed.code, project)
        if self.in_file:
            yield from self.in_file(parsed, project)
        if self.in_config:
            yield from (violation for config in configs for violation in self.in_config(config, project))
        if self.in_flag:
            yield from (violation for use in flags for violation in self.in_flag(use, parsed, project))
