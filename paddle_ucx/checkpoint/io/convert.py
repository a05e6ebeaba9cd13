"""Putting bytes that were read into their target: picked out, cast and transposed."""

import numpy as np

from paddle_ucx.checkpoint.io.dequantize import dequantize
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.planning.byte_ranges import STORED_DTYPES, Piece, Read
from paddle_ucx.checkpoint.planning.strides import Array
from paddle_ucx.errors import CheckpointError

_TILE = 256
# Rows whose distance is a power of two evict each other from the CPU's cache.
_TILE_PADDING = 32


def deliver(read: Read, data: Array, file: OpenFile) -> None:
    """Fill the read's pieces from `data`, the bytes of its range."""
    for piece in read.pieces:
        _, chunk, origin, target = piece
        values: Array = np.ndarray(
            target.shape,
            STORED_DTYPES[chunk.dtype],
            data,
            piece.offset - read.offset,
            piece.stored_strides,
        )
        if chunk.quantization:
            values = dequantize(values, origin, chunk.quantization, file)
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
            piece.key, f"it has values too large for {target.dtype.name}", "Load it in a wider dtype"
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
