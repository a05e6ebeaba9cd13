"""Check a checkpoint's indexes, headers and file sizes, and its checksums if it has a manifest."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util.console import FINE, FOUND, counted, error_fields, print_json, print_line
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.formats.detect import find, named_folder
from paddle_ucx.checkpoint.formats.dispatch import flex_manifest
from paddle_ucx.checkpoint.formats.part_names import FLEX_METADATA, parts_among
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.cli import survey
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.names import MANIFEST


def add_arguments(parser: argparse.ArgumentParser) -> None:
    survey.add_arguments(parser)
    parser.add_argument("--quick", action="store_true", help="do not read tensor data for its checksums")


def run(arguments: argparse.Namespace) -> int:
    try:
        path = find(arguments.path)
        committed = _manifest_at(path)
        if committed and committed.save_id == path.name and storage.files_folder(path.parent) == path:
            manifest.FORMAT.read(path.parent / MANIFEST)  # a load takes only the subfolder's name from it
    except UnavailableError:
        raise
    except CheckpointError as error:
        return _report(arguments, [], {"files": 0, "errors": [error], "edited": []})
    if committed and committed.node_local and committed.folder == path:
        present = audit.files_in(path)
        here = {name: listed for name, listed in committed.files.items() if name in present}
        if elsewhere := len(committed.files) - len(here):
            arguments.part = None
            audited = _audit(replace(committed, files=here), path, [], arguments)
            return _report(arguments, [], audited | {"on_other_nodes": elsewhere})
    try:
        findings = survey.survey(arguments)
    except UnavailableError:
        # An attached trainer gives checksums also to what only its library can open.
        if not committed or committed.folder != path or arguments.part or parts_among(list(committed.files)):
            raise
        findings = []
    return _report(arguments, findings, _audit(committed, path, findings, arguments) if committed else None)


def _manifest_at(path: Path) -> manifest.Manifest | None:
    folder = path if storage.is_folder(path) else path.parent
    names = storage.names_in(folder) if folder == path else [path.name]
    if any(map(FLEX_METADATA.fullmatch, names)):
        return manifest.read(folder) or flex_manifest(named_folder(folder))
    return manifest.read(folder)


def _audit(
    committed: manifest.Manifest, path: Path, findings: list[survey.Finding], arguments: argparse.Namespace
) -> dict[str, Any]:
    names = list(committed.files)
    if arguments.part or path != committed.folder:
        files = {
            file.path for _, part in findings if isinstance(part, CheckpointMetadata) for file in part.files
        }
        names = [name for name in names if committed.folder / name in files]
    errors, edited = [], []
    for name in names:
        try:
            (audit.check_sizes if arguments.quick else audit.check)(committed, [name])
        except UnavailableError:
            raise
        except CheckpointError as error:
            if filenames.is_editable(name):
                edited.append(name)
            else:
                errors.append(error)
    return {"files": len(names) - len(edited), "errors": errors, "edited": edited}


def _report(
    arguments: argparse.Namespace, findings: list[survey.Finding], audited: dict[str, Any] | None
) -> int:
    status = FOUND if audited and audited["errors"] else survey.exit_status(findings)
    if arguments.json:
        parts = {
            label: {"ok": True, "warnings": outcome.warnings}
            if isinstance(outcome, CheckpointMetadata)
            else {"ok": False, "error": error_fields(outcome)}
            for label, outcome in findings
        }
        listed = audited and audited | {"errors": list(map(error_fields, audited["errors"]))}
        print_json({"path": arguments.path, "ok": status == FINE, "parts": parts, "manifest": listed})
        return status
    for label, outcome in findings:
        if isinstance(outcome, CheckpointMetadata):
            print_line(f"{label}: ok, {survey.summary(outcome)}")
            for warning in outcome.warnings:
                print_line(f"  warning: {warning}")
        else:
            print_line(f"{label}: DAMAGED: {outcome}")
    for error in audited["errors"] if audited else ():
        print_line(f"manifest: DAMAGED: {error}")
    for name in audited["edited"] if audited else ():
        print_line(f"note: {name} was edited or removed after the save. No resume reads it.")
    checked = "sizes" if arguments.quick else "sizes and checksums"
    if status == FINE and audited and "on_other_nodes" in audited:
        print_line(
            f"The {checked} of this node's {counted(audited['files'], 'file')} match. "
            f"Not checked: {counted(audited['on_other_nodes'], 'file')} on other nodes."
        )
    elif status == FINE and audited and audited["files"]:
        print_line(f"The structure is sound, and the {checked} of {counted(audited['files'], 'file')} match.")
    elif status == FINE:
        print_line("The structure is sound. Tensor values were not checked: the files carry no checksums.")
    return status
