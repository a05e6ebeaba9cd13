"""Timing the reader on a user's files, without Paddle and in bounded memory."""

import os
import time

import numpy as np

from paddle_ucx.checkpoint.files import OpenFile
from paddle_ucx.checkpoint.index import Part
from paddle_ucx.checkpoint.plan import READ_BYTES, Read
from paddle_ucx.checkpoint.reader import Reader
from paddle_ucx.checkpoint.threads import ThreadCount

# More than a CPU's cache, as a model is.
_SINK_BUFFERS = 64


class Trial:
    """The first `max_bytes` of a part's files, read and thrown away."""

    def __init__(self, part: Part, max_bytes: int) -> None:
        self.nbytes = 0
        self._reads: list[Read] = []
        sink = np.empty((_SINK_BUFFERS, READ_BYTES), np.uint8)
        for shard in part.shards:
            end = min(shard.fingerprint.size, max_bytes - self.nbytes)
            for offset in range(0, end, READ_BYTES):
                buffer = sink[len(self._reads) % _SINK_BUFFERS, : end - offset]
                self._reads.append(Read(shard, offset, len(buffer), len(buffer), [buffer], []))
            self.nbytes += end

    def speed(self, count: ThreadCount, cold: bool) -> float:
        """Bytes a second. Only this host's page cache can be dropped, not a file server's."""
        if cold:
            for shard in {read.shard for read in self._reads}:
                with OpenFile(shard.path) as file:
                    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        with Reader(count) as reader:
            reader.run(self._reads)
        return self.nbytes / (time.perf_counter() - started)
