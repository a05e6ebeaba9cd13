"""From the location of a part to its metadata, by the reader of whichever format it is in."""

from dataclasses import replace

from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.formats import converted, native, unified
from paddle_ucx.checkpoint.formats.detect import Location
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.metadata import CheckpointMetadata


def read_part(location: Location, as_stored: bool = False, every_file: bool = False) -> CheckpointMetadata:
    """`as_stored` leaves the tensors that `save` converted for a library as they are in the files."""
    manifest = manifests.read(location.folder)
    if manifest and location.files == [location.path] and location.path.name not in manifest.files:
        manifest = None  # the user's own file, which only lies in a checkpoint's folder
    return (
        unified.read_metadata(location, manifest)
        if as_stored
        else read_part_with(location, manifest, every_file)
    )


def read_part_with(
    location: Location, manifest: Manifest | None, every_file: bool = False
) -> CheckpointMetadata:
    """For a caller that has the folder's manifest already."""
    if manifest and location.part in manifest.parts and location.path == location.folder:
        # Raises for whole weights that were saved beside the shards later.
        manifests.checksums_of(location.index_file or location.files[0], manifest)
        return native.read_metadata(manifest, location.part, every_file)
    part = unified.read_metadata(location, manifest)
    return replace(part, tensors=converted.as_in_model(part.files, part.tensors))
