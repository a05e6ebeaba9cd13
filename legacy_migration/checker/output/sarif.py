"""Findings as SARIF 2.1.0, within the limits of GitHub's code scanning, which rejects a file past them."""

import gzip
import json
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

MAX_RESULTS = 25_000
MAX_GZIPPED_BYTES = 7_400_000  # the limit is 10 MB, and the upload is in Base64
_SHOWN_RESULTS = 5_000
_MAX_DESCRIPTION = 1000  # the help text has all of it
_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = "error", "warning", "note"
# In SARIF's messages braces are placeholders and brackets are links.
_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "[": r"\[", "]": r"\]"})


def as_sarif(report: Report) -> tuple[dict[str, Json], str | None]:
    """The log, and a notice if GitHub will not show all findings. The most severe ones are kept."""
    results = [_result(finding, finding.severity) for finding in report.findings]
    results += [_result(note, "note") for note in report.notes]
    by_severity = sorted(range(len(results)), key=lambda at: _LEVELS.index(str(results[at]["level"])))
    count = min(len(results), MAX_RESULTS)
    while True:
        notice = _notice(count, len(results))
        log = _log([results[at] for at in sorted(by_severity[:count])], notice)
        if not count or len(gzip.compress(json.dumps(log, indent=2).encode(), 6)) <= MAX_GZIPPED_BYTES:
            return log, notice
        count = count * 3 // 4


def _notice(count: int, total: int) -> str | None:
    remedy = "For all of them, use --format json, or check fewer rules or folders"
    if count < total:
        kept = f"only the {count:,} most severe of {total:,} findings are given"
        return f"To stay within GitHub's limits, {kept}. {remedy}."
    if count > _SHOWN_RESULTS:
        return f"GitHub shows only the {_SHOWN_RESULTS:,} most severe of these {total:,} findings. {remedy}."
    return None


def _log(results: list[Json], notice: str | None) -> dict[str, Json]:
    rules = list(map(_rule, RULES.values()))
    driver: Json = {"name": "legacy-migration", "version": __version__, "rules": rules}
    run: dict[str, Json] = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    if notice:
        notification: Json = {"level": "warning", "message": {"text": notice}}
        run["invocations"] = [{"executionSuccessful": True, "toolExecutionNotifications": [notification]}]
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(rule: Rule) -> Json:
    return {
        "id": rule.id,
        "shortDescription": {"text": shorten(rule.summary, _MAX_DESCRIPTION)},
        "fullDescription": {"text": shorten(f"{rule.reason}.", _MAX_DESCRIPTION)},
        "help": {"text": "\n\n".join(explanation(rule))},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding, level: str) -> dict[str, Json]:
    path, here = Path(finding.path), Path.cwd()
    path = Path(os.path.realpath(path.parent), path.name)
    uri = quote(os.fsencode(path.relative_to(here))) if path.is_relative_to(here) else path.as_uri()
    line, column, cell, stored_line = finding.location
    text = f"{finding.message}. {finding.remedy}."
    region: Json = {"startLine": line, "startColumn": column}
    if cell:  # a region is of the file as it is stored
        region, text = {"startLine": stored_line}, f"Cell {cell}, line {line}: {text}"
    return {
        "ruleId": finding.rule,
        "level": level,
        "message": {"text": text.translate(_ESCAPES)},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }
