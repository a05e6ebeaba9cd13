"""Threads that carry out planned reads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter
from queue import LifoQueue

import numpy as np

from paddle_ucx.checkpoint import pages
from paddle_ucx.checkpoint.boxes import Array
from paddle_ucx.checkpoint.convert import deliver
from paddle_ucx.checkpoint.files import OpenFile
from paddle_ucx.checkpoint.plan import READ_BYTES, Read, plan_reads
from paddle_ucx.checkpoint.threads import ThreadCount
from paddle_ucx.checkpoint.workers import Workers

# These bound the memory of reads that are converted, whatever the number of threads.
_SCRATCH_BUFFERS = 8
_MAPPED_WINDOWS = 3
_TICK_SECONDS = 0.01


class Reader:
    """Runs one batch of reads at a time. Once it is closed, no thread writes any more.

    Each thread works forward through a lane of its own, which suits the kernel's readahead. When
    its lane is empty it takes the far half of the longest one, so all finish together.
    """

    def __init__(self, count: ThreadCount) -> None:
        self.threads = count.start
        self.bytes_read = 0
        self.on_progress: Callable[[int], object] = lambda bytes_read: None
        self._count = count
        self._workers = Workers("ucx-read")
        self._lanes: list[deque[Read]] = []
        self._lock = threading.Lock()
        self._windows = threading.Semaphore(_MAPPED_WINDOWS)
        self._scratch: LifoQueue[Array | None] = LifoQueue()
        for _ in range(_SCRATCH_BUFFERS):
            self._scratch.put(None)

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()

    def run(self, reads: list[Read]) -> None:
        self.start(reads)
        self.finish()

    def start(self, reads: list[Read]) -> None:
        count = min(self.threads, len(reads))
        self._lanes = []
        for lane in range(count):
            self._add_worker(deque(reads[len(reads) * lane // count : len(reads) * (lane + 1) // count]))

    def finish(self) -> None:
        """Wait for the batch, and add threads while the storage leaves the cores idle."""
        since, cpu_since = time.perf_counter(), time.process_time()
        while self._workers.running:
            self._workers.wait(_TICK_SECONDS)
            self.on_progress(self.bytes_read)
            elapsed = time.perf_counter() - since
            if elapsed < _TICK_SECONDS:
                continue
            wanted = self._count.adjusted(len(self._lanes), (time.process_time() - cpu_since) / elapsed)
            extra = min(wanted - len(self._lanes), sum(map(len, self._lanes)))
            if extra > 0:
                for _ in range(extra):
                    self._add_worker(deque())
                self.threads = max(self.threads, len(self._lanes))
                since, cpu_since = time.perf_counter(), time.process_time()

    def _add_worker(self, lane: deque[Read]) -> None:
        with self._lock:
            self._lanes.append(lane)
        self._workers.add(lambda: self._work(lane))

    def _work(self, lane: deque[Read]) -> None:
        for shard, reads in groupby(self._drain(lane), attrgetter("shard")):
            # A descriptor for each thread, since the kernel tracks readahead by descriptor.
            with OpenFile(shard.path, shard.fingerprint, shard.checksums) as file:
                for read in reads:
                    self._perform(read, file)
                    with self._lock:
                        self.bytes_read += read.wanted

    def _drain(self, lane: deque[Read]) -> Iterator[Read]:
        while not self._workers.stopped:
            with self._lock:
                if not lane:
                    longest = max(self._lanes, key=len)
                    lane.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
                if not lane:
                    return
                read = lane.popleft()
            yield read

    def _perform(self, read: Read, file: OpenFile) -> None:
        if read.buffers:
            file.read_into(read.buffers, read.offset, read.size)
        elif read.has_gaps and self._pick_from_page_cache(read, file):
            return
        elif read.size > READ_BYTES:
            for smaller in plan_reads(read.pieces, sparse_limit=READ_BYTES):
                self._perform(smaller, file)
        else:
            self._read_and_convert(read, file)

    def _pick_from_page_cache(self, read: Read, file: OpenFile) -> bool:
        """A column slice is thousands of short runs: too many for a call each, too few to copy the gaps."""
        with self._windows, pages.mapped(file.fd, read.offset, read.size) as window:
            found = window is not None
            if window is not None and not self._workers.stopped:
                file.check([window], read.offset)
                deliver(read, window, file)
            del window  # unmaps it
        return found

    def _read_and_convert(self, read: Read, file: OpenFile) -> None:
        scratch = self._scratch.get()
        try:
            if scratch is None:
                scratch = np.empty(READ_BYTES, np.uint8)
            if not self._workers.stopped:
                file.read_into([scratch[: read.size]], read.offset, read.size)
                deliver(read, scratch, file)
        finally:
            self._scratch.put(scratch)
