"""Findings and rules for people, and as JSON."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unicodedata import east_asian_width

from legacy_migration.check import Report
from legacy_migration.findings import Finding, Rule
from legacy_migration.rules import RULES
from paddle_ucx.console import counted


def as_text(report: Report) -> Iterator[str]:
    for finding in report.findings:
        yield from _described(finding)
    for note in report.notes:
        yield f"{note.path}:{note.line}:{note.column}: note: {note.message} [{note.rule}]"
    counts = Counter(finding.severity for finding in report.findings)
    found = " and ".join(counted(counts[kind], kind) for kind in sorted(counts))
    yield f"{found or 'Nothing found'} in {counted(report.files, 'file')}."
    if fixable := sum(finding.fixable for finding in report.findings):
        yield f"`legacy-migration fix` repairs {fixable}, marked *."
    if report.notes:
        yield f"{counted(len(report.notes), 'file')} could not be parsed. A search found no sign of Paddle."


def _described(finding: Finding) -> Iterator[str]:
    place = f"{finding.path}:{finding.line}:{finding.column}"
    yield f"{place}: {finding.severity}: {finding.message} [{finding.rule}]{' *' * finding.fixable}"
    if excerpt := finding.excerpt.replace("\t", " ").strip():
        before = finding.excerpt[: finding.excerpt_column].lstrip()
        yield f"    {excerpt}"
        yield "    " + " " * sum(1 + (east_asian_width(char) in "WF") for char in before) + "^"
    yield f"    {finding.remedy}."
    yield ""


def as_json(report: Report) -> dict[str, Any]:
    def fields(one: Finding) -> dict[str, Any]:
        named = {name: getattr(one, name) for name in ("rule", "severity", "path", "line", "column")}
        return named | {"message": f"{one.message}. {one.remedy}.", "fixable": one.fixable}

    notes = {"notes": list(map(fields, report.notes))} if report.notes else {}
    return {"findings": list(map(fields, report.findings))} | notes


def explanation(rule: Rule) -> list[str]:
    """Its paragraphs, in Markdown."""
    fixes = f"`fix` {rule.fixes}." if rule.fixes else "It needs a person."
    return [f"{rule.summary} ({rule.severity}).", f"{rule.reason}.", f"{rule.replacement}. {fixes}"]


def rules_page() -> str:
    paragraphs = [
        "# Rules",
        "What [the checker](checker.md) looks for. `legacy-migration rules --markdown` writes this page.",
    ]
    for rule in RULES.values():
        paragraphs += f"## {rule.id}", *explanation(rule)
    return "\n\n".join(textwrap.fill(one, 120, break_on_hyphens=False) for one in paragraphs)
