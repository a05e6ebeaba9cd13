"""Take a checkpoint's files as they are now, after a deliberate edit, and give them new checksums."""

import argparse
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util.console import FINE, counted, print_json, print_line
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.formats.detect import locate, refuse_two_versions
from paddle_ucx.checkpoint.formats.dispatch import read_part_with
from paddle_ucx.checkpoint.formats.headers import read_header
from paddle_ucx.checkpoint.formats.part_names import PARTS, STATE_PART, parts_among, rank_file_name
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.errors import CheckpointError, UnavailableError, UnmergeableError
from paddle_ucx.storage import access, lookup
from paddle_ucx.storage.names import MANIFEST
from paddle_ucx.storage.transaction import locked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint's folder")


def run(arguments: argparse.Namespace) -> int:
    path = storage.real_path(storage.existing_path(arguments.path))
    with locked(path) if storage.is_url(path) else nullcontext():  # the store may lack conditional puts
        return _accept(path, arguments)


def _accept(path: Path, arguments: argparse.Namespace) -> int:
    if storage.is_unfinished(path):
        raise CheckpointError(path, "its save has not finished", "Use an earlier checkpoint")
    folder = _files_folder(path)
    if not (manifest.is_ours(path) or manifest.is_ours(folder)):
        raise CheckpointError(
            arguments.path, "it is no folder that paddle-ucx has saved", "Other checkpoints need no accepting"
        )
    refuse_two_versions(path, folder)
    old, committed = manifest.read_or_empty(folder), storage.status(path / MANIFEST)
    manifest.require_on_this_node(old, old.files)
    if not old.files and folder != path:
        old = manifest.read_or_empty(path)  # the other copy
    names = [
        name
        for name in audit.files_in(folder)
        if name in old.files or filenames.is_state(name) or filenames.is_editable(name)
    ]
    remaining = {STATE_PART, *map(filenames.part_in, names)}
    remaining |= {"master_weights"} if any(name.endswith(".pdopt") for name in names) else set()
    parts = {part: table for part, table in old.parts.items() if part in remaining}
    files = audit.sync_and_checksum(folder, names)
    new = replace(old, folder=folder, files=files, parts=parts, directory=None)
    _require_loadable(new)
    manifest.write(new)
    access.copy(folder / next(filter(filenames.has_tensors, names)), folder / MANIFEST)
    if folder != path:
        content = manifest.encode(replace(new, directory=folder.name))
        if not storage.storage_for(path).put_if(path / MANIFEST, content, committed):
            raise CheckpointError(path, "a job has saved over it meanwhile", "Stop that job")
        access.copy(folder / MANIFEST, path / MANIFEST)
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
    if not old.files and any(rank_file_name(part, 0) in names for part in PARTS):
        print_line("note: only the lost manifest said how shards join. Resume at the saved parallel layout.")
    print_line(f"The manifest now has the checksums of {counted(len(names), 'file')}.")
    return FINE


def _files_folder(path: Path) -> Path:
    """Also if the manifest that named a subfolder is lost, or the files were moved out of that subfolder."""
    if not storage.is_folder(path):
        return path
    if (folder := storage.files_folder(path)) != path:
        return folder if storage.is_folder(folder) and audit.files_in(folder) else path
    if any(map(filenames.has_tensors, storage.names_in(path))) or manifest.read_or_empty(path).files:
        return path
    subfolders = lookup.committed_subfolders(path)
    return subfolders[0] if len(subfolders) == 1 else path


def _require_loadable(edited: Manifest) -> None:
    """A file that is cut short, or weights that are gone, are damage and not an edit."""
    folder, names = edited.folder, sorted(edited.files)
    weights = [name for name in names if filenames.has_tensors(name) and not name.startswith("optimizer")]
    if all(name.endswith(".json") for name in weights):
        raise CheckpointError(folder, "it has no weights", "Copy them again, or use an earlier checkpoint")
    for part in parts_among(
        [name for name in names if name.endswith(".safetensors")] + _weight_indexes(names)
    ):
        with suppress(UnmergeableError):
            read_part_with(locate(folder, part, names), edited, every_file=True)
    for name in names:
        if filenames.is_tensor_state(name) and name.endswith((".pdparams", ".pdopt", ".distcp")):
            with suppress(UnavailableError):  # it has objects that only its library can open
                read_header(folder / name)


def _weight_indexes(names: list[str]) -> list[str]:
    """Only an optimizer may have lost all of its files and kept its index."""
    return [name for name in names if name.endswith(".json") and filenames.is_model_state(name)]
