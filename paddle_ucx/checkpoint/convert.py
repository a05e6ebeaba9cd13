"""Putting bytes that were read into their target: picked out, cast and transposed."""

import numpy as np

from paddle_ucx.checkpoint.boxes import Array
from paddle_ucx.checkpoint.dequantise import dequantise
from paddle_ucx.checkpoint.dtypes import FLOATS
from paddle_ucx.checkpoint.files import OpenFile
from paddle_ucx.checkpoint.header import StoredTensor
from paddle_ucx.checkpoint.plan import STORED_DTYPES, Piece, Read
from paddle_ucx.checkpoint.quantised import is_step_count
from paddle_ucx.errors import CheckpointError

_TILE = 256
# Rows whose distance is a power of two evict each other from the CPU's cache.
_TILE_PADDING = 32


def can_cast(tensor: StoredTensor, target: str) -> bool:
    """Floats round to other floats; everything else may only widen, and integers never become floats."""
    source = str(tensor.loaded_dtype)
    if source == target:
        return True
    if source in FLOATS:
        # In 16 bits Adam's 0.999 becomes 1, and in float16 most second moments become 0.
        ruined = (is_step_count(tensor.key) and target.endswith("16")) or (
            "/moment2" in tensor.key and target == "float16"
        )
        return target in FLOATS and not ruined
    if source == "bool" and target in FLOATS:
        return True
    return "int" in target and ("int" in source or source == "bool") and bool(np.can_cast(source, target))


def deliver(read: Read, data: Array, file: OpenFile) -> None:
    """Fill the read's pieces from `data`, the bytes of its range."""
    for piece in read.pieces:
        tensor, origin, target = piece
        values: Array = np.ndarray(
            target.shape,
            STORED_DTYPES[tensor.element_type],
            data,
            piece.offset - read.offset,
            piece.stored_strides,
        )
        if tensor.quantisation:
            values = dequantise(values, origin, tensor.quantisation, file)
        if values.dtype == target.dtype:
            # NumPy moves plain integers fastest, and leaves their bits alone.
            plain = f"u{target.itemsize}"
            copy(target.view(plain), values.view(plain))
        else:
            _cast(piece, values)


def _cast(piece: Piece, values: Array) -> None:
    target = piece.target
    try:
        with np.errstate(all="ignore", over="raise"):
            if target.dtype == np.float16 and values.dtype.name == "bfloat16":
                # The direct cast does not report overflow.
                values = values.astype(np.float32)
            copy(target, values)
    except FloatingPointError:
        raise CheckpointError(
            piece.tensor.key, f"it has values too large for {target.dtype.name}", "Load it in a wider dtype"
        ) from None


def copy(target: Array, values: Array) -> None:
    if target.ndim != 2 or abs(target.strides[0]) >= abs(target.strides[1]):
        np.copyto(target, values, casting="unsafe")
        return
    rows, columns = target.shape
    tile = np.empty((min(rows, _TILE), min(columns, _TILE) + _TILE_PADDING), target.dtype)
    for row in range(0, rows, _TILE):
        for column in range(0, columns, _TILE):
            box = slice(row, row + _TILE), slice(column, column + _TILE)
            source = values[box]
            cached = tile[: source.shape[0], : source.shape[1]]
            np.copyto(cached, source, casting="unsafe")
            target[box] = cached
