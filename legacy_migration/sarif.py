"""Findings as SARIF 2.1.0, which code-scanning services read."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from legacy_migration.check import Report
from legacy_migration.findings import Finding, Rule
from legacy_migration.report import explanation
from legacy_migration.rules import RULES
from paddle_ucx import __version__

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def as_sarif(report: Report) -> dict[str, Any]:
    driver = {"name": "legacy-migration", "version": __version__, "rules": list(map(_rule, RULES.values()))}
    results = [*map(_result, report.findings), *(_result(one) | {"level": "note"} for one in report.notes)]
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.id,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": f"{rule.reason}."},
        "help": {"text": "\n\n".join(explanation(rule))},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding) -> dict[str, Any]:
    path, here = Path(os.path.abspath(finding.path)), Path.cwd()
    uri = quote(os.fsencode(path.relative_to(here))) if path.is_relative_to(here) else path.as_uri()
    region = {"startLine": finding.line, "startColumn": finding.column}
    # In SARIF's messages braces are placeholders and brackets are links.
    text = f"{finding.message}. {finding.remedy}.".translate(
        str.maketrans({"{": "{{", "}": "}}", "[": r"\[", "]": r"\]"})
    )
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }
