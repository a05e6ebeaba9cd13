"""Findings as JSON, and as SARIF 2.1.0, which code-scanning services read."""

import os
from pathlib import Path
from textwrap import shorten
from urllib.parse import quote

from legacy_migration.checker.check import Finding, Report
from legacy_migration.checker.output.text import explanation
from legacy_migration.checker.rules import RULES
from legacy_migration.checker.rules.base import Rule
from paddle_ucx import __version__
from paddle_ucx._util.jsontext import Json

_MAX_DESCRIPTION = 1000  # to fit code-scanning services; the help text has all of it
_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def as_json(report: Report) -> dict[str, Json]:
    def fields(finding: Finding) -> Json:
        plain = {name: getattr(finding, name) for name in ("rule", "severity", "path", "line", "column")}
        return plain | {"message": f"{finding.message}. {finding.remedy}.", "fixable": finding.fixable}

    notes = {"notes": list(map(fields, report.notes))} if report.notes else {}
    return {"findings": list(map(fields, report.findings)), **notes}


def as_sarif(report: Report) -> dict[str, Json]:
    rules = list(map(_rule, RULES.values()))
    driver: Json = {"name": "legacy-migration", "version": __version__, "rules": rules}
    results = [*map(_result, report.findings), *(_result(note) | {"level": "note"} for note in report.notes)]
    run: Json = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(rule: Rule) -> Json:
    return {
        "id": rule.id,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": shorten(f"{rule.reason}.", _MAX_DESCRIPTION)},
        "help": {"text": "\n\n".join(explanation(rule))},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding) -> dict[str, Json]:
    path, here = Path(os.path.abspath(finding.path)), Path.cwd()
    uri = quote(os.fsencode(path.relative_to(here))) if path.is_relative_to(here) else path.as_uri()
    region = {"startLine": finding.line, "startColumn": finding.column}
    # In SARIF's messages braces are placeholders and brackets are links.
    escapes = str.maketrans({"{": "{{", "}": "}}", "[": r"\[", "]": r"\]"})
    text = f"{finding.message}. {finding.remedy}.".translate(escapes)
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }
