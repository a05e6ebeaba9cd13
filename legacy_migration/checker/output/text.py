"""Findings and rules as text for people."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from unicodedata import east_asian_width

from legacy_migration.checker.check import Finding, Report
from legacy_migration.checker.output.statistics import count_by_rule
from legacy_migration.checker.rules import RULES
from legacy_migration.checker.rules.base import Rule
from paddle_ucx._util.console import counted

LARGE_REPORT = 20  # findings, from which a report ends with their numbers by rule


def as_text(report: Report, only_statistics: bool = False) -> Iterator[str]:
    if not only_statistics:
        for finding in report.findings:
            yield from _described(finding)
        for note in report.notes:
            yield f"{_location(note)}: note: {note.message} [{note.rule}]"
    if len(report.findings) >= (1 if only_statistics else LARGE_REPORT):
        yield "findings  errors  fixable  files  rule"
        for rule, findings, errors, fixable, files in count_by_rule(report):
            yield f"{findings:8,}{errors:8,}{fixable:9,}{files:7,}  {rule}"
        yield ""
    counts = Counter(finding.severity for finding in report.findings)
    summary = " and ".join(counted(counts[kind], kind) for kind in sorted(counts))
    yield f"{summary or 'Nothing found'} in {counted(report.files, 'file')}."
    if fixable := sum(finding.fixable for finding in report.findings):
        yield f"`legacy-migration fix` repairs {fixable}" + ("." if only_statistics else ", marked *.")
    if report.notes:
        yield f"{counted(len(report.notes), 'file')} could not be parsed. A search found no sign of Paddle."


def _location(finding: Finding) -> str:
    return f"{finding.location.in_file(finding.path)}:{finding.location.column}"


def _described(finding: Finding) -> Iterator[str]:
    rule = f"[{finding.rule}]" + " *" * finding.fixable
    yield f"{_location(finding)}: {finding.severity}: {finding.message} {rule}"
    if excerpt := finding.excerpt.replace("\t", " ").strip():
        before = finding.excerpt[: finding.excerpt_column].lstrip()
        yield f"    {excerpt}"
        yield "    " + " " * sum(1 + (east_asian_width(char) in "WF") for char in before) + "^"
    yield f"    {finding.remedy}."
    yield ""


def explanation(rule: Rule) -> list[str]:
    """The paragraphs that document a rule, in Markdown."""
    fixes = f"`fix` {rule.fixes}." if rule.fixes else "It needs a person."
    return [f"{rule.summary} ({rule.severity}).", f"{rule.reason}.", f"{rule.replacement}. {fixes}"]


def rules_page() -> str:
    paragraphs = [
        "# Rules",
        "What [the checker](checker.md) looks for. `legacy-migration rules --markdown` writes this page.",
    ]
    for rule in RULES.values():
        paragraphs += f"## {rule.id}", *explanation(rule)
    return "\n\n".join(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in paragraphs)
