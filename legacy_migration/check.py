"""Running the rules over files."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from legacy_migration import proof, sources, workers
from legacy_migration.discovery import Found
from legacy_migration.findings import Finding, Hit, Rule
from legacy_migration.project import Project
from legacy_migration.redaction import Redaction
from legacy_migration.rules import RULES, unchecked_file
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Edit, Source, Unparsed
from legacy_migration.suppression import Suppressions

_WORDS = [shlex.split(one) for rule in RULES.values() for one in rule.words]
_WITH_CONFIG_WORDS = _WORDS + [shlex.split(one) for rule in RULES.values() for one in rule.config_words]
_TEST_FOLDERS = {"test", "tests", "testdata", "fixtures"}


@dataclass
class Report:
    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    # Files that are not meant to parse, and have none of the words that a rule needs.
    notes: list[Finding] = field(default_factory=list)
    edits: dict[Path, list[Edit]] = field(default_factory=dict)  # the proven ones that can be made at once


class _Outcome(NamedTuple):
    findings: list[Finding]
    edits: list[Edit]
    is_note: bool = False


def check(files: Sequence[Found], rules: Collection[Rule], project: Project) -> Report:
    checker = _Checker(rules, project, files)
    findings: dict[object, Finding] = {}
    report = Report(sum(not one.obstacle for one in files))
    for file, outcome in zip(files, workers.each(checker.check, files), strict=True):
        if outcome.edits:
            report.edits[file.path] = outcome.edits
        if outcome.is_note:
            report.notes += outcome.findings
        else:
            # The configs that inherit a value all find it where it is written.
            for finding in outcome.findings:
                if (key := (*finding[:4], finding.message)) not in findings or finding.fixable:
                    findings[key] = finding
    report.findings = sorted(findings.values(), key=lambda one: one[:4])
    return report


class _Checker:
    def __init__(self, rules: Collection[Rule], project: Project, files: Sequence[Found]) -> None:
        self._rules, self._project = rules, project
        self._names = {os.path.realpath(one.path): str(one.path) for one in files}

    def check(self, file: Found) -> _Outcome:
        try:
            if file.obstacle:
                raise Unparsed(file.obstacle)
            source = self._project.read(file.path)
        except Unparsed as failure:
            return self._outcome(Parsed(Source(file.path, b""), failure=failure))
        has = cache(source.text.__contains__)
        is_telling = any(
            all(map(has, words)) for words in (_WORDS if sources.is_python(source) else _WITH_CONFIG_WORDS)
        )
        parsed = self._project.parsed(source) if is_telling else sources.parse(source, only_validate=True)
        if not is_telling and not parsed.failure:
            return _Outcome([], [])
        # Tests keep files that are broken on purpose, and a first line only suggests a kind.
        is_excused = (source.text.startswith("#!") and not file.path.suffix) or not _TEST_FOLDERS.isdisjoint(
            file.path.parent.parts
        )
        try:
            return self._outcome(parsed)._replace(
                is_note=is_excused and not is_telling and not source.names_paddle
            )
        except RecursionError:
            return self._outcome(sources.unparsed(source, sources.TOO_DEEP))

    def _outcome(self, parsed: Parsed) -> _Outcome:
        is_installed = parsed.code and parsed.code.calls("legacy_migration.install")
        suppressions = cache(Suppressions)
        hits = [
            (rule, hit)
            for rule in self._rules
            if not (rule.is_supplied and is_installed)
            for hit in rule.find(parsed, self._project)
            if not suppressions(hit.source).cover(hit.source.line_number(hit.offset), rule.id)
        ]
        hits.sort(key=lambda pair: pair[1].offset)
        fixes = {
            position: hit.fix
            for position, (_, hit) in enumerate(hits)
            if isinstance(hit.fix, Fix) and hit.source is parsed.source
        }
        selection = proof.select(parsed.source, fixes)
        for position, cause in selection.rejected.items():
            rule, hit = hits[position]
            hits[position] = rule, hit._replace(fix=cause)
        unfixed = {rule.id for rule, hit in hits if not isinstance(hit.fix, Fix)}
        fixed = {rule.id for rule, _ in hits} - unfixed
        redaction = Redaction(parsed)
        return _Outcome([self._finding(rule, hit, redaction, fixed) for rule, hit in hits], selection.edits)

    def _finding(self, rule: Rule, hit: Hit, redaction: Redaction, fixed: set[str]) -> Finding:
        source, offset = hit.source, min(hit.offset, len(hit.source.text))
        if not (is_own := source is redaction.source):
            redaction = Redaction(Parsed(source))
        remedy = hit.remedy or rule.replacement
        if isinstance(hit.fix, str):
            remedy += f". `fix` leaves it to you, because {hit.fix}"
        # Where a file does not parse, nothing tells a name from a value.
        excerpt, excerpt_column = ("", 0) if rule is unchecked_file.RULE else redaction.excerpt(offset)
        return Finding(
            str(source.path) if is_own else self._names.get(os.path.realpath(source.path), str(source.path)),
            source.line_number(offset),
            offset - source.line_around(offset)[0] + 1,
            rule.id,
            hit.severity or rule.severity,
            hit.message,
            remedy,
            excerpt,
            excerpt_column,
            fixable=is_own and (isinstance(hit.fix, Fix) or hit.follows in fixed),
        )
