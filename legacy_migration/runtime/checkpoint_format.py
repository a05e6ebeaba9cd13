"""The content of one rank's `.pdparams`, `.pdopt` and `.pdattr`: Paddle 2.6's pickles, each with a footer.

The footer holds the save's id and the file's checksum. Unpicklers stop before it, and a script that writes
the file again drops it. That tells an edited file from a damaged one.
"""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from legacy_migration.errors import MigrationError
from paddle_ucx import storage
from paddle_ucx._util import pickles
from paddle_ucx.backend.protocols import Array
from paddle_ucx.checkpoint.io.checksums import digest
from paddle_ucx.checkpoint.metadata import Box, Shape
from paddle_ucx.errors import CheckpointError

NO_SAVE_ID = "unversioned"  # stands for the id in files of Paddle 2.6 and of version 1
SAVE_ID = re.compile(rf"[0-9a-f]{{16}}-\d+-\d+|{NO_SAVE_ID}")
USE_ANOTHER_COPY = "Copy the checkpoint again, or load an earlier one"

_HEADER_KEY, _VERSION = "legacy_migration", 3
_FOOTER = re.compile(rf"\n#save ({SAVE_ID.pattern}) xxh3 ([0-9a-f]{{16}})\n\Z".encode())
_MAX_FOOTER_BYTES = 128


class DistAttr(TypedDict):
    """A `Placement` as 2.6 stores it."""

    process_shape: list[int]
    process_group: list[int]
    dims_mapping: list[int]


@dataclass(frozen=True)
class Placement:
    """A process mesh, and the way in which a variable is sharded over it."""

    mesh_shape: Shape
    ranks: tuple[int, ...]  # the mesh's, in row-major order
    dims_mapping: tuple[int, ...]  # for each axis of the variable, the mesh axis that shards it, or -1

    @classmethod
    def of(cls, stored: DistAttr) -> "Placement":
        return cls(
            tuple(stored["process_shape"]), tuple(stored["process_group"]), tuple(stored["dims_mapping"])
        )

    def dist_attr(self) -> DistAttr:
        return DistAttr(
            process_shape=list(self.mesh_shape),
            process_group=list(self.ranks),
            dims_mapping=list(self.dims_mapping),
        )

    @property
    def is_sharded(self) -> bool:
        return max(self.dims_mapping, default=-1) >= 0

    def global_shape(self, local_shape: Shape) -> Shape:
        return tuple(
            size if axis < 0 else size * self.mesh_shape[axis]
            for size, axis in zip(local_shape, self.dims_mapping, strict=True)
        )

    def box(self, global_shape: Shape, rank: int) -> Box:
        """The shard that a rank holds."""
        position = np.unravel_index(self.ranks.index(rank), self.mesh_shape)
        offset, shape = [0] * len(global_shape), list(global_shape)
        for dim, (size, axis) in enumerate(zip(global_shape, self.dims_mapping, strict=False)):
            if axis >= 0:
                index, count = int(position[axis]), self.mesh_shape[axis]
                offset[dim] = index * size // count
                shape[dim] = (index + 1) * size // count - offset[dim]
        return Box(tuple(offset), tuple(shape))

    def first_holders(self) -> list[int]:
        """For each distinct shard, the lowest rank that holds it."""
        replicated = tuple(axis for axis in range(len(self.mesh_shape)) if axis not in self.dims_mapping)
        return list(map(int, np.reshape(self.ranks, self.mesh_shape).min(replicated).flat))


class RankState(NamedTuple):
    """One rank's shards, by variable name."""

    parameters: dict[str, Array]
    optimizer_state: dict[str, Array]  # and the buffers
    placements: dict[str, Placement]


class Manifest(NamedTuple):
    """A rank's `.pdattr`."""

    save_id: str
    # Ranks whose files the save needs, as far as this rank knows. None before version 2, or if edited.
    required_ranks: Sequence[int] | None
    weight_ranks: Sequence[int] | None  # those of them that a load without the optimizer needs
    parameter_names: Mapping[str, str]  # Paddle's name for each key of the model; only on rank 0
    dist_attrs: dict[str, DistAttr]
    # From version 3 on:
    world_size: int | None = None
    replicas: int | None = None
    progress: str | None = None  # JSON, from progress.py


class ArrayFile(NamedTuple):
    """A `.pdparams` or `.pdopt`."""

    arrays: dict[str, Array]
    save_id: str | None  # None without a footer


def encode(content: Mapping[str, object], save_id: str) -> list[bytes]:
    """The pickle and its footer."""
    body, label = pickle.dumps(content, 4), f"\n#save {save_id} xxh3 ".encode()
    return [body, label + digest([body, label]).encode() + b"\n"]


def encode_manifest(manifest: Manifest) -> bytes:
    header = {
        "version": _VERSION,
        "save_id": manifest.save_id,
        "required_ranks": manifest.required_ranks,
        "weight_ranks": manifest.weight_ranks,
        "names": dict(manifest.parameter_names),
        "world_size": manifest.world_size,
        "replicas": manifest.replicas,
        "progress": manifest.progress,
    }
    return b"".join(encode({_HEADER_KEY: header, **manifest.dist_attrs}, manifest.save_id))


def read_arrays(file: Path) -> ArrayFile:
    content, save_id = _read(file)
    if not all(isinstance(value, np.ndarray) for value in content.values()):
        raise _not_an_engine_file(file)
    return ArrayFile(content, save_id)  # type: ignore[arg-type]


def read_manifest(file: Path) -> Manifest:
    content, footer_id = _read(file)
    header = content.pop(_HEADER_KEY, {})
    if not isinstance(header, dict):
        raise _not_an_engine_file(file)
    if (version := header.get("version", 1)) not in range(1, _VERSION + 1):
        raise MigrationError(file, f"it has version {version!r} of the format", "Upgrade paddle-ucx")
    save_id = str(header.get("save_id", NO_SAVE_ID))
    if not SAVE_ID.fullmatch(save_id) or not all(isinstance(value, dict) for value in content.values()):
        raise _not_an_engine_file(file)
    # A script that edited the file may have moved shards to other ranks.
    required_ranks = header.get("required_ranks") if footer_id else None
    weight_ranks = header.get("weight_ranks", required_ranks) if footer_id else None
    newer = map(header.get, ("world_size", "replicas", "progress"))
    return Manifest(save_id, required_ranks, weight_ranks, header.get("names", {}), content, *newer)  # type: ignore[arg-type]


def _read(file: Path) -> tuple[dict[str, object], str | None]:
    """The pickled dict, and the save id in the footer."""
    try:
        raw = storage.read_bytes(file)
    except CheckpointError as error:
        raise MigrationError(file, f"it cannot be read ({error.cause})", error.remedy) from error
    footer = _FOOTER.search(raw, max(len(raw) - _MAX_FOOTER_BYTES, 0))
    if footer and digest([memoryview(raw)[: footer.start(2)]]) != footer[2].decode():
        raise MigrationError(file, "it is damaged: its checksum does not match", USE_ANOTHER_COPY)
    if not footer and not raw.endswith(pickle.STOP):
        raise MigrationError(file, "it is damaged or truncated", USE_ANOTHER_COPY)
    try:
        content = pickles.load_arrays(raw)
    except Exception as error:
        cause = f"it is damaged, or Engine.save did not write it ({error})"
        raise MigrationError(file, cause, USE_ANOTHER_COPY) from error
    if not isinstance(content, dict):
        raise _not_an_engine_file(file)
    return content, footer[1].decode() if footer else None


def _not_an_engine_file(file: Path) -> MigrationError:
    return MigrationError(file, "Engine.save did not write it", USE_ANOTHER_COPY)
