"""From the location of a part to its metadata, by the reader of whichever format it is in."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.formats import converted, flex, fused, native, pickled, unified
from paddle_ucx.checkpoint.formats.detect import Location, locate, stored_parts
from paddle_ucx.checkpoint.formats.part_names import FLEX_FOLDERS, trainers_format
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, some_of

_WEIGHTS = "model", "peft_model"


def read_part(location: Location, as_stored: bool = False, every_file: bool = False) -> CheckpointMetadata:
    """`as_stored` leaves converted and fused tensors as they are in the files, for a library's loader."""
    manifest = manifest_of(location)
    if as_stored and location.format == "safetensors":
        return unified.read_metadata(location, manifest)
    if as_stored and location.format == "flex":
        return flex.read_metadata(location, manifest, every_file)
    return read_part_with(location, manifest, every_file)


def read_part_with(
    location: Location, manifest: Manifest | None, every_file: bool = False
) -> CheckpointMetadata:
    """For a caller that has the folder's manifest already."""
    part = _read(location, manifest, every_file)
    warnings = _compare_formats(location, manifest, part)
    ties: Any = manifest.job.get("ties", ()) if manifest and manifest.job else ()
    return replace(part, warnings=[*part.warnings, *warnings], ties=ties)


def require_same_weights(folder: Path) -> list[str]:
    """For a caller that opens a folder's files itself. Returns warnings about what cannot be compared."""
    names, warnings = storage.names_in(folder), []
    for part in stored_parts(folder, names).keys() & _WEIGHTS:
        try:
            location = locate(folder, part, names)
        except CheckpointError:
            continue  # the caller's loader will say so, if it needs the part
        warnings += _compare_formats(location, manifest_of(location)) if location.rivals else []
    return warnings


def manifest_of(location: Location) -> Manifest | None:
    """The one that the part's files must match."""
    if location.format == "flex":
        return flex_manifest(location.folder)
    manifest = manifests.read(location.folder)
    if manifest and location.files == [location.path] and location.path.name not in manifest.files:
        return None  # the user's own file, which only lies in a checkpoint's folder
    return manifest


def flex_manifest(folder: Path) -> Manifest | None:
    """A trainer commits each part of a flex_checkpoint with the checkpoint that it lies in."""
    if manifest := manifests.read(folder):
        return manifest
    if folder.name in FLEX_FOLDERS.values():
        return manifests.read(folder.parent)
    with suppress(CheckpointError):  # any other folder may only happen to lie there
        manifest = manifests.read(folder.parent)
    return (
        manifest if manifest and any(name.startswith(f"{folder.name}/") for name in manifest.files) else None
    )


def _read(location: Location, manifest: Manifest | None, every_file: bool = False) -> CheckpointMetadata:
    if location.format == "flex":
        part = flex.read_metadata(location, manifest, every_file)
        is_trainers = location.folder.name in FLEX_FOLDERS.values()
        return fused.as_recorded(part, manifest) or fused.by_names(part, is_trainers)
    is_one_pickle = location.format == "pickle" and len(location.files) == 1  # which keeps its own keys
    if (
        manifest
        and location.part in manifest.parts
        and location.path == location.folder
        and not is_one_pickle
    ):
        # Raises for whole weights that were saved beside the shards later.
        manifests.checksums_of(location.index_file or location.files[0], manifest)
        return native.read_metadata(manifest, location.part, every_file)
    part = unified.read_metadata(location, manifest)
    if location.format == "pickle":
        part = pickled.as_part(part)
    else:
        part = replace(part, tensors=converted.as_in_model(part.files, part.tensors))
    return fused.as_recorded(part, manifest) or part


def _compare_formats(
    location: Location, manifest: Manifest | None, part: CheckpointMetadata | None = None
) -> list[str]:
    """Raises if the folder has other weights in another format. Optimizers' keys differ between formats."""
    warnings = []
    for rival in location.rivals if location.part in _WEIGHTS else ():
        from paddle_ucx.checkpoint.formats.rivals import compare  # brings NumPy

        is_committed = manifest is not None and rival.name in manifest.files
        if manifest and is_committed and trainers_format(list(manifest.files)) == location.format:
            continue  # a callback's export, beside the weights that the training state belongs to
        both = f"{location.name!r} and {rival.name!r}"
        try:
            part = part or _read(location, manifest)
            shared, different = compare(part, _read(rival, manifest if is_committed else None))
        except CheckpointError as error:
            # A clone of a hub's repository often has only pointers for the format that it does not need.
            shared, reason = [], f"{Path(error.subject).name}: {error.cause}"
        else:
            reason = "they share no key"
        if not shared:
            warnings.append(
                f"{location.path}: {both} may hold different weights, as they cannot be compared ({reason})"
            )
        elif different:
            raise CheckpointError(
                location.path,
                f"it holds two versions of its {location.part}: {both} differ in {some_of(different, 3)}",
                "Name the file that you mean, or remove the stale one",
            )
    return warnings
