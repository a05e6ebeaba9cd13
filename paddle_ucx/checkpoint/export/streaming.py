"""Reading a global tensor from start to end, through one buffer."""

from collections.abc import Iterator

import numpy as np

from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.stream_writer import WINDOW_BYTES
from paddle_ucx.checkpoint.metadata import ShardSpec, StoredTensor
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.checkpoint.planning.byte_ranges import pieces_of, plan_reads
from paddle_ucx.checkpoint.planning.load import plan_load
from paddle_ucx.checkpoint.planning.strides import Array

# Rows of a transposed tensor are columns in its file, so each filling of the buffer passes over all of it.
BUFFER_BYTES = 64 << 20


class Streamer:
    """Streams one tensor at a time."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._buffer = np.empty(BUFFER_BYTES, np.uint8)

    def read(self, tensor: StoredTensor, dtype: str) -> Iterator[Array]:
        """Its bytes in row-major order, in pieces that the caller may keep."""
        if 0 in tensor.shape:
            return
        itemsize, zeros = np.dtype(dtype).itemsize, (0,) * len(tensor.shape)
        for box in strides.split(
            tensor.shape, strides.dense_strides(tensor.shape, itemsize), itemsize, BUFFER_BYTES
        ):
            values: Array = np.ndarray(box.shape, np.dtype(dtype), self._buffer)
            items = plan_load(tensor.key, ShardSpec(tensor.shape, box, zeros), tensor.chunks_in(box))
            self._reader.run(plan_reads(pieces_of(items, values)))
            flat = strides.as_bytes(values)
            for start in range(0, len(flat), WINDOW_BYTES):
                yield flat[start : start + WINDOW_BYTES].copy()

    def are_equal(self, first: StoredTensor, second: StoredTensor) -> bool:
        dtype = first.loaded_dtype
        if dtype is None or (first.shape, dtype) != (second.shape, second.loaded_dtype):
            return False
        return checksums.digest(self.read(first, dtype)) == checksums.digest(self.read(second, dtype))
