"""Running the rules over files."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache

from legacy_migration import sources, workers
from legacy_migration.discovery import Found
from legacy_migration.findings import Finding, Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules import RULES
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.text import Source, Unparsed
from legacy_migration.suppression import Suppressions

_EXCERPT = 100  # characters on each side
_WORDS = [shlex.split(one) for rule in RULES.values() for one in rule.words]
_WITH_CONFIG_WORDS = _WORDS + [shlex.split(one) for rule in RULES.values() for one in rule.config_words]
_TEST_FOLDERS = {"test", "tests", "testdata", "fixtures"}


@dataclass
class Report:
    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    # Files that are not meant to parse, and have none of the words that a rule needs.
    notes: list[Finding] = field(default_factory=list)


def check(files: Sequence[Found], rules: Collection[Rule], project: Project) -> Report:
    checker = _Checker(rules, project, files)
    findings: dict[object, Finding] = {}
    report = Report(sum(not one.obstacle for one in files))
    for is_aside, found in workers.each(checker.check, files):
        if is_aside:
            report.notes += found
        else:
            # The configs that inherit a value all find it where it is written.
            for one in found:
                if (key := (*one[:4], one.message)) not in findings or one.fix:
                    findings[key] = one
    report.findings = sorted(findings.values(), key=lambda one: one[:4])
    return report


class _Checker:
    def __init__(self, rules: Collection[Rule], project: Project, files: Sequence[Found]) -> None:
        self._rules, self._project = rules, project
        self._names = {os.path.realpath(one.path): str(one.path) for one in files}

    def check(self, file: Found) -> tuple[bool, list[Finding]]:
        try:
            if file.obstacle:
                raise Unparsed(file.obstacle)
            source = self._project.read(file.path)
        except Unparsed as failure:
            return False, self._findings(Parsed(Source(file.path, b""), failure=failure))
        has = cache(source.text.__contains__)
        is_telling = any(
            all(map(has, words)) for words in (_WORDS if sources.is_python(source) else _WITH_CONFIG_WORDS)
        )
        parsed = self._project.parsed(source) if is_telling else sources.parse(source, only_validate=True)
        if not is_telling and not parsed.failure:
            return False, []
        # Tests keep files that are broken on purpose, and a first line only suggests a kind.
        is_excused = (source.text.startswith("#!") and not file.path.suffix) or not _TEST_FOLDERS.isdisjoint(
            file.path.parent.parts
        )
        try:
            return is_excused and not is_telling and not source.names_paddle, self._findings(parsed)
        except RecursionError:
            return False, self._findings(sources.unparsed(source, sources.TOO_DEEP))

    def _findings(self, parsed: Parsed) -> list[Finding]:
        is_installed = parsed.code and parsed.code.calls("legacy_migration.install")
        suppressions = cache(Suppressions)
        hits = [
            (rule, hit)
            for rule in self._rules
            if not (rule.is_supplied and is_installed)
            for hit in rule.find(parsed, self._project)
            if not suppressions(hit.source).cover(hit.source.line_number(hit.offset), rule.id)
        ]
        unfixed = {rule.id for rule, hit in hits if not hit.fix}
        fixed = {rule.id for rule, hit in hits if hit.fix} - unfixed
        return [self._finding(rule, hit, hit.source is parsed.source, fixed) for rule, hit in hits]

    def _finding(self, rule: Rule, hit: Hit, is_own: bool, fixed: set[str]) -> Finding:
        source, offset = hit.source, min(hit.offset, len(hit.source.text))
        start, end = source.line_around(offset)
        shown = max(start, offset - _EXCERPT)
        return Finding(
            str(source.path) if is_own else self._names.get(os.path.realpath(source.path), str(source.path)),
            source.line_number(offset),
            offset - start + 1,
            rule.id,
            hit.severity or rule.severity,
            hit.message,
            hit.remedy or rule.replacement,
            source.text[shown : min(end, offset + _EXCERPT)],
            offset - shown,
            fixable=is_own and (bool(hit.fix) or hit.follows in fixed),
            fix=hit.fix if is_own else None,
        )
