"""Every part under a path, opened or with the reason why not. Shared by `inspect` and `verify`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.checkpoint.index import Part, misses_master_weights, open_part
from paddle_ucx.checkpoint.locate import PARTS, UnmergeableError, existing_path, locate, parts_at
from paddle_ucx.console import FINE, FOUND, counted, size_text
from paddle_ucx.errors import CheckpointError, UnavailableError


class Finding(NamedTuple):
    label: str
    outcome: Part | CheckpointError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint folder, an index or a safetensors file")
    parser.add_argument("--part", choices=PARTS, help="only this part (default: all that are there)")


def survey(arguments: argparse.Namespace) -> list[Finding]:
    """Damage is a finding. What says nothing about the checkpoint's health is raised."""
    path = existing_path(arguments.path)
    names = [arguments.part] if arguments.part else parts_at(path)
    findings = [finding for name in names for finding in _examine(path, name, name)]
    if path.is_dir() and not arguments.part:
        _note_absent_parts(path, names, findings)
    return findings


def _note_absent_parts(folder: Path, names: list[str], findings: list[Finding]) -> None:
    # Master weights alone will do: skip_save_model_weight leaves only them.
    if names == ["optimizer"]:
        remedy = "Copy the whole checkpoint again, or check one part with --part"
        findings.append(Finding("model", CheckpointError(folder, "it has no model weights", remedy)))
    parts = [outcome for _, outcome in findings if isinstance(outcome, Part)]
    if "master_weights" not in names and misses_master_weights(parts):
        for part in parts:
            if part.announces_master_weights:
                part.warnings.append(f"{folder}: the index announces master weights, but there are none")


def _examine(path: Path, name: str, label: str) -> Iterator[Finding]:
    try:
        yield Finding(label, open_part(locate(path, name)))
    except UnmergeableError:
        for file in locate(path, name).files:
            yield from _examine(file, name, file.stem)
    except UnavailableError:
        raise
    except CheckpointError as error:
        yield Finding(label, error)


def exit_status(findings: list[Finding]) -> int:
    return FINE if all(isinstance(outcome, Part) for _, outcome in findings) else FOUND


def file_bytes(part: Part) -> int:
    return sum(shard.fingerprint.size for shard in part.shards)


def summary(part: Part) -> str:
    tensors, files = counted(len(part.tensors), "tensor"), counted(len(part.shards), "file")
    return f"{tensors}, {size_text(file_bytes(part))} in {files}"
