"""Take a checkpoint's files as they are now, after a deliberate edit, and give them new checksums."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from paddle_ucx.checkpoint import access, audit, filenames, manifest
from paddle_ucx.checkpoint.files import exists, is_folder
from paddle_ucx.checkpoint.index import open_part_with
from paddle_ucx.checkpoint.locate import UnmergeableError, existing_path, locate, parts_among
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.console import FINE, counted, print_json, print_line
from paddle_ucx.errors import CheckpointError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint's folder")


def run(arguments: argparse.Namespace) -> int:
    folder = Path(os.path.realpath(existing_path(arguments.path)))
    if not is_folder(folder) or not manifest.is_ours(folder):
        raise CheckpointError(
            arguments.path, "it is no folder that paddle-ucx has saved", "Other checkpoints need no accepting"
        )
    if exists(folder / manifest.UNFINISHED):
        raise CheckpointError(folder, "its save has not finished", "Use an earlier checkpoint")
    old = manifest.read_or_empty(folder)
    names = [
        name
        for name in audit.files_in(folder)
        if name in old.files or filenames.is_state(name) or filenames.is_editable(name)
    ]
    new = old._replace(files=audit.sync_and_measure(folder, names))
    _require_loadable(new)
    manifest.write(new)
    access.copy(folder / next(filter(filenames.has_tensors, names)), folder / manifest.NAME)
    report = {
        "added": sorted(new.files.keys() - old.files.keys()),
        "removed": sorted(old.files.keys() - new.files.keys()),
        "changed": [
            name for name in names if name in old.files and old.files[name][:2] != new.files[name][:2]
        ],
    }
    if arguments.json:
        print_json({"path": arguments.path, **report})
        return FINE
    for change, changed in report.items():
        for name in changed:
            print_line(f"{change}: {name}")
    print_line(f"The manifest now has the checksums of {counted(len(names), 'file')}.")
    return FINE


def _require_loadable(listing: Manifest) -> None:
    """A file that is cut short, or weights that are gone, are no edit."""
    folder, names = listing.folder, sorted(listing.files)
    weights = [name for name in names if filenames.has_tensors(name) and not name.startswith("optimizer")]
    if all(name.endswith(".json") for name in weights):
        raise CheckpointError(folder, "it has no weights", "Copy them again, or use an earlier checkpoint")
    for part in parts_among(
        [name for name in names if name.endswith(".safetensors")] + _weight_indexes(names)
    ):
        with suppress(UnmergeableError):
            open_part_with(locate(folder, part, names), listing)


def _weight_indexes(names: list[str]) -> list[str]:
    """Only an optimizer may have lost all of its files and kept its index."""
    return [name for name in names if name.endswith(".json") and filenames.is_model_state(name)]
