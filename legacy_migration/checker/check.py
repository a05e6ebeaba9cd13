"""Running the rules over files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker import parsers, verification, workers
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.discovery import DiscoveredFile
from legacy_migration.checker.output.redaction import Redaction
from legacy_migration.checker.parsers import settings
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit, Source, SourceError, real_path
from legacy_migration.checker.rules import matches_prefilter
from legacy_migration.checker.rules.base import Rule, Severity, Violation
from legacy_migration.checker.rules.unchecked_file import UNCHECKED_FILE
from legacy_migration.checker.suppression import Suppressions

_TEST_FOLDERS = {"test", "tests", "testdata", "fixtures"}


class Finding(NamedTuple):
    """A violation as it is reported. It holds only text that may be shown."""

    path: str
    line: int
    column: int
    rule: str
    severity: Severity
    message: str
    remedy: str
    excerpt: str
    excerpt_column: int
    fixable: bool

    @property
    def sort_key(self) -> tuple[str, int, int, str]:
        return self.path, self.line, self.column, self.rule


@dataclass
class Report:
    """The result of checking some files."""

    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    # For files that may be broken on purpose, and have nothing that a rule looks for.
    notes: list[Finding] = field(default_factory=list)
    edits: dict[Path, list[Edit]] = field(default_factory=dict)  # verified, and free of conflicts


class _FileResult(NamedTuple):
    """The result of checking one file."""

    findings: list[Finding]
    edits: list[Edit]
    is_note: bool = False


def check(files: Sequence[DiscoveredFile], rules: Collection[Rule], index: ProjectIndex) -> Report:
    results = workers.parallel_map(_Checker(rules, Project(index), files).check, files)
    report, findings = Report(sum(not file.obstacle for file in files)), {}
    for file, result in zip(files, results, strict=True):
        if result.edits:
            report.edits[file.path] = result.edits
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

    def __init__(self, rules: Collection[Rule], project: Project, files: Sequence[DiscoveredFile]) -> None:
        self._rules, self._project = rules, project
        self._given_paths = {real_path(file.path): file.path for file in files}

    def check(self, file: DiscoveredFile) -> _FileResult:
        index = self._project.index
        try:
            if file.obstacle:
                raise SourceError(file.obstacle)
            source = index.read(file.path)
        except SourceError as failure:
            return self._result(ParsedFile(Source(file.path, b""), failure=failure))
        is_relevant = matches_prefilter(source.text)
        parsed = index.parse(source) if is_relevant else parsers.parse(source, only_validate=True)
        if not is_relevant and not parsed.failure:
            return _FileResult([], [])
        # Tests keep files that are broken on purpose, and a `#!` line only suggests a kind.
        is_kind_guessed = source.text.startswith("#!") and not file.path.suffix
        may_be_broken = is_kind_guessed or not _TEST_FOLDERS.isdisjoint(file.path.parent.parts)
        is_note = may_be_broken and not is_relevant and not source.names_paddle
        try:
            return self._result(parsed)._replace(is_note=is_note)
        except RecursionError:
            return self._result(parsers.unparsed(source, parsers.TOO_DEEP))

    def _violations(self, parsed: ParsedFile) -> Iterator[tuple[Rule, Violation]]:
        configs, suppressions = list(self._project.configs(parsed)), cache(Suppressions)
        flags = parsed.flags + [use for config in configs for use in settings.inherited_flags(config)]
        for rule in self._rules:
            if not (rule.fixed_by_install and parsed.calls_install):
                for violation in rule.find(parsed, configs, flags, self._project):
                    if not suppressions(violation.source).cover(violation.offset, rule.id):
                        yield rule, violation

    def _result(self, parsed: ParsedFile) -> _FileResult:
        violations = sorted(self._violations(parsed), key=lambda pair: pair[1].offset)
        fixes = {
            position: violation.fix
            for position, (_, violation) in enumerate(violations)
            if isinstance(violation.fix, Fix) and violation.source is parsed.source
        }
        selection = verification.select(parsed.source, fixes)
        for position, cause in selection.rejected.items():
            rule, violation = violations[position]
            violations[position] = rule, violation._replace(fix=cause)
        unfixed_rules = {rule.id for rule, violation in violations if not isinstance(violation.fix, Fix)}
        fixed_rules = {rule.id for rule, _ in violations} - unfixed_rules
        redaction = Redaction(parsed)
        findings = [self._finding(rule, violation, redaction, fixed_rules) for rule, violation in violations]
        return _FileResult(findings, selection.edits)

    def _finding(
        self, rule: Rule, violation: Violation, redaction: Redaction, fixed_rules: set[str]
    ) -> Finding:
        source, offset = violation.source, min(violation.offset, len(violation.source.text))
        path, is_inherited = source.path, source is not redaction.source
        if is_inherited:
            path, redaction = self._given_paths.get(real_path(path), path), Redaction(ParsedFile(source))
        remedy = violation.remedy or rule.replacement
        if isinstance(violation.fix, str):
            remedy += f". `fix` leaves it to you, because {violation.fix}"
        # In a file that does not parse, a name cannot be told from a secret value.
        excerpt, excerpt_column = ("", 0) if rule is UNCHECKED_FILE else redaction.excerpt(offset)
        return Finding(
            path=str(path),
            line=source.line_number(offset),
            column=offset - source.line_around(offset)[0] + 1,
            rule=rule.id,
            severity=violation.severity or rule.severity,
            message=violation.message,
            remedy=remedy,
            excerpt=excerpt,
            excerpt_column=excerpt_column,
            fixable=not is_inherited
            and (isinstance(violation.fix, Fix) or violation.fixed_with in fixed_rules),
        )
