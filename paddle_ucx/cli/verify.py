"""Check a checkpoint's indexes, headers and file sizes, without reading tensor data."""

import argparse

from paddle_ucx.checkpoint.index import Part
from paddle_ucx.cli import survey
from paddle_ucx.cli.output import FINE, error_fields, print_json, print_line

add_arguments = survey.add_arguments


def run(arguments: argparse.Namespace) -> int:
    findings = survey.survey(arguments)
    status = survey.exit_status(findings)
    if arguments.json:
        parts = {
            label: {"ok": True, "warnings": outcome.warnings}
            if isinstance(outcome, Part)
            else {"ok": False, "error": error_fields(outcome)}
            for label, outcome in findings
        }
        print_json({"path": arguments.path, "ok": status == FINE, "parts": parts})
        return status
    for label, outcome in findings:
        if isinstance(outcome, Part):
            print_line(f"{label}: ok, {survey.summary(outcome)}")
            for warning in outcome.warnings:
                print_line(f"  warning: {warning}")
        else:
            print_line(f"{label}: DAMAGED: {outcome}")
    if status == FINE:
        print_line("The structure is sound. Tensor values were not checked: the files carry no checksums.")
    return status
