"""Putting bytes that were read into their target: picked out, cast and transposed."""

import numpy as np

from paddle_ucx.checkpoint.boxes import Array
from paddle_ucx.checkpoint.dequantise import dequantise
from paddle_ucx.checkpoint.dtypes import CAST_TARGETS, FLOATS
from paddle_ucx.checkpoint.files import OpenFile
from paddle_ucx.checkpoint.plan import STORED_DTYPES, Piece, Read
from paddle_ucx.errors import CheckpointError

_TILE = 512
# Rows whose distance is a power of two evict each other from the CPU's cache.
_TILE_PADDING = 32


def can_cast(source: str, target: str) -> bool:
    """Floats round to other floats; everything else may only widen, and integers never become floats."""
    if source == target:
        return True
    if source in FLOATS:
        return target in CAST_TARGETS
    if target in FLOATS:
        return source == "bool" and target in CAST_TARGETS
    return bool(np.can_cast(source, target)) and (source == "complex64") == target.startswith("complex")


def deliver(read: Read, data: Array, file: OpenFile) -> None:
    """Fill the read's pieces from `data`, the bytes of its range."""
    for piece in read.pieces:
        tensor, origin, target = piece
        values: Array = np.ndarray(
            target.shape, STORED_DTYPES[tensor.dtype], data, piece.offset - read.offset, piece.stored_strides
        )
        if tensor.quantisation:
            values = dequantise(values, origin, tensor.quantisation, file)
        if values.dtype == target.dtype:
            # NumPy moves plain integers fastest, and leaves their bits alone.
            plain = f"u{target.itemsize}"
            _copy(target.view(plain), values.view(plain))
        else:
            _cast(piece, values)


def _cast(piece: Piece, values: Array) -> None:
    target = piece.target
    try:
        with np.errstate(all="ignore", over="raise"):
            if target.dtype == np.float16 and values.dtype.name == "bfloat16":
                # The direct cast does not report overflow.
                values = values.astype(np.float32)
            _copy(target, values)
    except FloatingPointError:
        raise CheckpointError(
            piece.tensor.key, f"it has values too large for {target.dtype.name}", "Load it in a wider dtype"
        ) from None


def _copy(target: Array, values: Array) -> None:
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
