"""A report's findings, counted by rule."""

from collections import defaultdict
from typing import NamedTuple

from legacy_migration.checker.check import Report


class RuleCount(NamedTuple):
    """The numbers of one rule."""

    rule: str
    findings: int
    errors: int
    fixable: int
    files: int


def count_by_rule(report: Report) -> list[RuleCount]:
    """The rule with the most findings comes first."""
    by_rule = defaultdict(list)
    for finding in report.findings:
        by_rule[finding.rule].append(finding)
    counts = (
        RuleCount(
            rule,
            findings=len(findings),
            errors=sum(finding.severity == "error" for finding in findings),
            fixable=sum(finding.fixable for finding in findings),
            files=len({finding.path for finding in findings}),
        )
        for rule, findings in by_rule.items()
    )
    return sorted(counts, key=lambda count: (-count.findings, count.rule))
