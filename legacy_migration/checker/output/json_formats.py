"""Findings, and their numbers by rule, as JSON."""

from legacy_migration.checker.check import Finding, Report
from legacy_migration.checker.output.statistics import count_by_rule
from paddle_ucx._util.jsontext import Json


def as_json(report: Report) -> dict[str, Json]:
    notes = {"notes": list(map(_fields, report.notes))} if report.notes else {}
    return {"findings": list(map(_fields, report.findings)), **notes}


def as_statistics(report: Report) -> dict[str, Json]:
    return {"statistics": [count._asdict() for count in count_by_rule(report)]}


def _fields(finding: Finding) -> Json:
    line, column, cell, _ = finding.location
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "path": finding.path,
        **({"cell": cell} if cell else {}),
        "line": line,
        "column": column,
        "message": f"{finding.message}. {finding.remedy}.",
        "fixable": finding.fixable,
    }
