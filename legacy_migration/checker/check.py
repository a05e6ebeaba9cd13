"""Running the rules over files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker import parsers, violations, workers
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.discovery import DiscoveredFile
from legacy_migration.checker.job_moves import JobMoves, JobRole, held_back
from legacy_migration.checker.output.redaction import Redaction
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit, Location, Source, SourceError, real_path
from legacy_migration.checker.rules import matches_prefilter
from legacy_migration.checker.rules.base import Rule, Severity, Violation
from legacy_migration.checker.rules.unchecked_file import UNCHECKED_FILE


class Finding(NamedTuple):
    """A violation as it is reported. It holds only text that may be shown."""

    path: str
    location: Location
    rule: str
    severity: Severity
    message: str
    remedy: str
    excerpt: str
    excerpt_column: int
    fixable: bool

    @property
    def sort_key(self) -> tuple[str, int, int, int, str]:
        return self.path, self.location.cell or 0, self.location.line, self.location.column, self.rule


@dataclass
class Report:
    """The result of checking some files."""

    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    # For files that may be broken on purpose, and have nothing that a rule looks for.
    notes: list[Finding] = field(default_factory=list)
    edits: dict[Path, list[Edit]] = field(default_factory=dict)  # verified, and free of conflicts
    roles: dict[Path, JobRole] = field(default_factory=dict)  # of the files that belong to jobs


class _FileResult(NamedTuple):
    """The result of checking one file."""

    findings: list[Finding]
    edits: list[Edit]
    is_note: bool = False
    role: JobRole | None = None


def check(
    files: Sequence[DiscoveredFile],
    rules: Collection[Rule],
    index: ProjectIndex,
    refusals: Mapping[Path, str] | None = None,
    only: Collection[str] | None = None,
    with_excerpts: bool = False,
) -> Report:
    """`refusals` are the files that `fix` cannot write, with the causes. `only` narrows a later round."""
    index.preload()
    checker = _Checker(rules, Project(index), files, refusals or {}, with_excerpts)
    files = [file for file in files if only is None or str(file.path) in only]
    results = workers.parallel_map(checker.check, files)
    report, findings = Report(sum(not file.obstacle for file in files)), {}
    for file, result in zip(files, results, strict=True):
        if result.edits:
            report.edits[file.path] = result.edits
        if result.role:
            report.roles[file.path] = result.role
        if result.is_note:
            report.notes += result.findings
            continue
        for finding in result.findings:  # all configs that inherit a value report it where it is written
            if (key := (finding.sort_key, finding.message)) not in findings or finding.fixable:
                findings[key] = finding
    report.findings = sorted(findings.values(), key=lambda finding: finding.sort_key)
    return report


class _Checker:
    """The rules and the project, applied to one file at a time."""

    def __init__(
        self,
        rules: Collection[Rule],
        project: Project,
        files: Sequence[DiscoveredFile],
        refusals: Mapping[Path, str],
        with_excerpts: bool,
    ) -> None:
        self._rules, self._project, self._with_excerpts = rules, project, with_excerpts
        self._files = files
        causes = {real_path(path): cause for path, cause in refusals.items()}
        self._moves = JobMoves(project, self._rules_of, causes)

    def check(self, file: DiscoveredFile) -> _FileResult:
        index = self._project.index
        try:
            if file.obstacle:
                raise SourceError(file.obstacle)
            source = index.read(file.path)
        except SourceError as failure:
            return self._result(file, ParsedFile(Source(file.path, b""), failure=failure))
        is_relevant = matches_prefilter(source.text)
        parsed = index.parse(source) if is_relevant else parsers.parse(source, only_validate=True)
        if not is_relevant and not parsed.failure:
            return _FileResult([], [])
        # Tests keep files that are broken on purpose, and a `#!` line only suggests a kind.
        is_kind_guessed = source.text.startswith("#!") and not file.path.suffix
        may_be_broken = is_kind_guessed or file.is_test_data
        is_note = may_be_broken and not is_relevant and not source.names_paddle
        try:
            return self._result(file, parsed)._replace(is_note=is_note)
        except RecursionError:
            return self._result(file, parsers.unparsed(source, parsers.TOO_DEEP))

    @cached_property
    def _given(self) -> dict[Path, DiscoveredFile]:
        return {real_path(file.path): file for file in self._files}

    def _rules_of(self, real: Path) -> list[Rule] | None:
        file = self._given.get(real)
        return file and [rule for rule in self._rules if rule.id not in file.ignored_rules]

    def _result(self, file: DiscoveredFile, parsed: ParsedFile) -> _FileResult:
        rules = [rule for rule in self._rules if rule.id not in file.ignored_rules]
        found = [
            item
            for item in violations.find(parsed, rules, self._project)
            if not item.is_suppressed and not self._is_ignored_in_base(item.rule, item.violation, parsed)
        ]
        found, edits = violations.verified(parsed, found)
        if (role := self._moves.role_of(parsed, found)) and role.obstacle:
            found, edits = violations.verified(parsed, held_back(found, role.obstacle))
        fixed_rules = {item.rule.id for item in found} - {item.rule.id for item in found if not item.has_fix}
        redaction = Redaction(parsed)
        findings = [self._finding(rule, violation, redaction, fixed_rules) for rule, violation, _ in found]
        return _FileResult(findings, edits, role=role)

    def _is_ignored_in_base(self, rule: Rule, violation: Violation, parsed: ParsedFile) -> bool:
        base = violation.source is not parsed.source and self._given.get(real_path(violation.source.path))
        return bool(base and rule.id in base.ignored_rules)

    def _finding(
        self, rule: Rule, violation: Violation, redaction: Redaction, fixed_rules: set[str]
    ) -> Finding:
        source, offset = violation.source, min(violation.offset, len(violation.source.text))
        path, is_inherited = source.path, source is not redaction.source
        if is_inherited:
            path = self._given.get(real_path(path), DiscoveredFile(path)).path
            redaction = Redaction(ParsedFile(source))
        remedy = violation.remedy or rule.replacement
        if isinstance(violation.fix, str):
            remedy += f". `fix` leaves it to you, because {violation.fix}"
        # In a file that does not parse, a name cannot be told from a secret value.
        has_excerpt = self._with_excerpts and rule is not UNCHECKED_FILE
        excerpt, excerpt_column = redaction.excerpt(offset) if has_excerpt else ("", 0)
        return Finding(
            path=str(path),
            location=source.location(offset),
            rule=rule.id,
            severity=violation.severity or rule.severity,
            message=violation.message,
            remedy=remedy,
            excerpt=excerpt,
            excerpt_column=excerpt_column,
            fixable=not is_inherited
            and (isinstance(violation.fix, Fix) or violation.fixed_with in fixed_rules),
        )
