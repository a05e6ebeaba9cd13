"""Timing the reader on a user's files, without Paddle and in bounded memory."""

import time

import numpy as np

from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.byte_ranges import READ_BYTES, Read

# More than a CPU's cache, as a model is.
_SINK_BUFFERS = 64


class Trial:
    """The first `max_bytes` of a part's files, read and thrown away."""

    def __init__(self, part: CheckpointMetadata, max_bytes: int) -> None:
        self.nbytes = 0
        self._reads: list[Read] = []
        sink = np.empty((_SINK_BUFFERS, READ_BYTES), np.uint8)
        for file in part.files:
            end = min(file.fingerprint.size, max_bytes - self.nbytes)
            for offset in range(0, end, READ_BYTES):
                buffer = sink[len(self._reads) % _SINK_BUFFERS, : end - offset]
                self._reads.append(Read(file, offset, len(buffer), len(buffer), [buffer], []))
            self.nbytes += end

    def speed(self, count: ThreadCount, cold: bool) -> float:
        """Bytes a second. Only this host's page cache can be dropped, not a file server's."""
        if cold:
            for path in {read.file.path for read in self._reads}:
                with OpenFile(path) as file:
                    file.drop_cache()
        started = time.perf_counter()
        with Reader(count) as reader:
            reader.run(self._reads)
        return self.nbytes / (time.perf_counter() - started)
