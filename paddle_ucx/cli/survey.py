"""Every part under a path, opened or with the reason why not. Shared by `inspect` and `verify`."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx._util.console import FINE, FOUND, counted, size_text
from paddle_ucx.checkpoint.formats.detect import find, locate, named_folder, parts_at
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.formats.part_names import FLEX_FOLDERS, PARTS
from paddle_ucx.checkpoint.formats.unified import misses_master_weights
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, UnavailableError, UnmergeableError


class Finding(NamedTuple):
    """One part, or one rank's file of it."""

    label: str
    outcome: CheckpointMetadata | CheckpointError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint folder, an index or a file of tensors")
    parser.add_argument("--part", choices=PARTS, help="only this part (default: all that are there)")


def survey(arguments: argparse.Namespace) -> list[Finding]:
    """Damage is returned as a finding. Other errors, such as a missing permission, are raised."""
    path = find(arguments.path)
    names = [arguments.part] if arguments.part else parts_at(path)
    findings = [finding for name in names for finding in _examine(path, name, name)]
    if not arguments.part and "master_weights" not in names:
        findings += _nested_master_weights(findings)
    if storage.is_folder(path) and not arguments.part:
        _note_absent_parts(path, names, findings)
    return findings


def _nested_master_weights(findings: list[Finding]) -> list[Finding]:
    """Those within the files of a pickled optimizer."""
    nested: list[Finding] = []
    for label, part in findings:
        if isinstance(part, CheckpointMetadata) and any(file.path.suffix == ".pdopt" for file in part.files):
            name = "master_weights" if label == "optimizer" else f"{label}/master_weights"
            nested += _examine(part.path, "master_weights", name)
    return [
        finding
        for finding in nested
        if isinstance(finding.outcome, CheckpointError) or finding.outcome.tensors
    ]


def _note_absent_parts(folder: Path, names: list[str], findings: list[Finding]) -> None:
    # Master weights alone will do: skip_save_model_weight leaves only them.
    if names == ["optimizer"] and named_folder(folder).name != FLEX_FOLDERS["optimizer"]:
        remedy = "Copy the complete checkpoint again, or check one part with --part"
        findings.append(Finding("model", CheckpointError(folder, "it has no model weights", remedy)))
    parts = [outcome for _, outcome in findings if isinstance(outcome, CheckpointMetadata)]
    if "master_weights" not in names and misses_master_weights(parts):
        warning = f"{folder}: the index announces master weights, but there are none"
        for position, (label, part) in enumerate(findings):
            if isinstance(part, CheckpointMetadata) and part.announces_master_weights:
                findings[position] = Finding(label, replace(part, warnings=[*part.warnings, warning]))


def _examine(path: Path, name: str, label: str) -> Iterator[Finding]:
    try:
        part = read_part(locate(path, name), every_file=True)
        part.require_global(part.per_rank)
        yield Finding(label, part)
    except UnmergeableError:
        for file in locate(path, name).files:
            yield from _examine(file, name, file.stem)
    except UnavailableError:
        raise
    except CheckpointError as error:
        yield Finding(label, error)


def exit_status(findings: list[Finding]) -> int:
    return FINE if all(isinstance(outcome, CheckpointMetadata) for _, outcome in findings) else FOUND


def file_bytes(part: CheckpointMetadata) -> int:
    return sum(file.fingerprint.size for file in part.files)


def summary(part: CheckpointMetadata) -> str:
    tensors, files = counted(len(part.tensors), "tensor"), counted(len(part.files), "file")
    return f"{tensors}, {size_text(file_bytes(part))} in {files}"
