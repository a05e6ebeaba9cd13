"""Tensors that are made of the rows of others. Only their chunks are cut and moved, and nothing is read."""

from collections.abc import Sequence
from dataclasses import replace

from paddle_ucx.checkpoint.metadata import Box, StoredChunk, StoredTensor
from paddle_ucx.errors import CheckpointError


def stacked(key: str, parts: Sequence[tuple[StoredTensor, int, int]]) -> StoredTensor:
    """Each part is a tensor, its first row to take and the number of rows."""
    first = parts[0][0]
    zeros, row_shape = (0,) * (len(first.shape) - 1), first.shape[1:]
    chunks: list[StoredChunk] = []
    position = 0
    for tensor, start, length in parts:
        if tensor.dtype != first.dtype:
            cause = f"it would join {first.key!r} and {tensor.key!r}, whose dtypes differ"
            raise CheckpointError(key, cause, "Export it with a dtype first, in the layout that it has")
        chunks += tensor.chunks_moved(Box((start, *zeros), (length, *row_shape)), (position, *zeros))
        position += length
    return replace(first, key=key, shape=(position, *row_shape), chunks=tuple(chunks), is_transposed=False)
