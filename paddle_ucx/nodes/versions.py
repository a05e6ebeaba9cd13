"""The saves that one disk holds under a checkpoint's name, and which of all disks' saves counts."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx._util.jsontext import checksum
from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage import lookup
from paddle_ucx.storage.names import PREPARED_PREFIX, previous_of


class Version(NamedTuple):
    """One save. Each save over a checkpoint continues its `series`, with the next `generation`."""

    save_id: str
    series: str
    generation: int

    @classmethod
    def of(cls, manifest: Manifest) -> "Version":
        save_id = manifest.save_id or checksum(manifest.files)
        record = manifest.node_local
        return cls(save_id, record.series, record.generation) if record else cls(save_id, save_id, 0)


def committed(folder: Path) -> list[Manifest]:
    """Its own, and that of the checkpoint which a save over it has set aside."""
    return _intact([folder, previous_of(folder)])


def prepared(folder: Path) -> list[Manifest]:
    return _intact(path for path, name in prepared_folders(folder.parent).items() if name == folder.name)


def prepared_folder(folder: Path, save_id: str) -> Path:
    """It has links to a node's files of a save, until all nodes have committed that."""
    return folder.parent / f"{PREPARED_PREFIX}{save_id}.{folder.name}"


def prepared_folders(parent: Path) -> dict[Path, str]:
    """With the names of their checkpoints."""
    names = storage.names_in(parent) if storage.is_folder(parent) else []
    return {parent / name: name.split(".", 3)[-1] for name in names if name.startswith(PREPARED_PREFIX)}


def current(path: Path, by_rank: dict[int, list[Version]]) -> Version | None:
    """A node that was away during a save still has the one before. Clocks are never asked."""
    holders = {version: rank for rank, versions in reversed(by_rank.items()) for version in versions}
    if (newest := max(holders, key=lambda version: version.generation, default=None)) is None:
        return None
    for other in holders.keys() - {newest}:
        if other.series != newest.series or other.generation == newest.generation:
            first, second = sorted([holders[newest], holders[other]])
            raise CheckpointError(
                path,
                f"the disks of ranks {first} and {second} hold saves of two jobs there",
                "Delete the folder on the nodes that have the one that you don't mean",
            )
    return newest


def _intact(folders: Iterable[Path]) -> list[Manifest]:
    """Another node's copy stands in for a manifest that is damaged."""
    intact = []
    for folder in filter(storage.is_folder, folders):
        try:
            manifest = manifests.read(lookup.checked_files_folder(folder))
        except UnavailableError:
            raise
        except CheckpointError:
            continue
        intact += [manifest] if manifest else []
    return intact
