"""flex_checkpoints for tests: Paddle's own, and a writer for any geometry that needs no ranks."""

import pickle
from typing import NamedTuple

import ml_dtypes
import numpy as np
from paddle.distributed.flex_checkpoint.dcp.metadata import LocalTensorIndex, LocalTensorMetadata, Metadata

from paddle_ucx.checkpoint import audit, manifest
from tests.samples import DATA

FLEX = DATA / "flex"


class Piece(NamedTuple):
    """A box of a whole array, or a range of the flattened box."""

    whole: np.ndarray
    offset: tuple
    shape: tuple
    flat_range: tuple | None = None
    order: str = "C"

    @property
    def values(self):
        box = self.whole[
            (*(slice(at, at + size) for at, size in zip(self.offset, self.shape, strict=True)), ...)
        ]
        box = box.ravel()[slice(*self.flat_range)] if self.flat_range else box
        return np.array(box.view("u2") if box.dtype == ml_dtypes.bfloat16 else box, order=self.order)


def whole(array):
    return Piece(array, (0,) * array.ndim, array.shape)


def by_columns(arrays, ranks):
    """Each rank's pieces of matrices."""
    return [
        {
            key: Piece(array, (0, rank * array.shape[1] // ranks), (len(array), array.shape[1] // ranks))
            for key, array in arrays.items()
        }
        for rank in range(ranks)
    ]


def write_flex(folder, ranks, save_id=0):
    """`ranks` has each rank's pieces by key. Equal pieces are replicas. As in Paddle, old metadata stays."""
    folder.mkdir(parents=True, exist_ok=True)
    metadata, replicas = Metadata({}, {}, {}), {}
    for rank, pieces in enumerate(ranks):
        name = f"{rank}_{save_id}.distcp"
        for key, (array, offset, shape, flat_range, _) in pieces.items():
            flat = flat_range is not None, flat_range
            described = LocalTensorMetadata(offset, shape, array.dtype.name, array.shape, *flat)
            replica = replicas[key, described] = replicas.get((key, described), -1) + 1
            if not replica:
                metadata.state_dict_metadata.setdefault(key, []).append(described)
            metadata.storage_metadata[LocalTensorIndex(key, offset, *flat, replica, shape)] = name
        arrays = {key: piece.values for key, piece in pieces.items() if piece.values.size}
        (folder / name).write_bytes(pickle.dumps(arrays, 4))
    if not (path := folder / f"{save_id}.metadata").exists():
        path.write_bytes(pickle.dumps(metadata, 4))
    return folder


def commit(folder):
    """Give the folder a manifest, as an attached trainer does."""
    manifest.write(manifest.Manifest(folder, audit.compute_checksums(folder, audit.files_in(folder))))


def expected(name):
    """The whole tensors of a recorded sample, as they were in memory."""
    views = {"layer.bfloat16": ml_dtypes.bfloat16, "float8": ml_dtypes.float8_e4m3fn}
    with np.load(FLEX / f"{name}.npz") as arrays:
        return {key: array.view(views.get(key, array.dtype)) for key, array in arrays.items()}
