"""Threads that carry out planned reads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter
from queue import LifoQueue

import numpy as np

from paddle_ucx._util.workers import Workers
from paddle_ucx.checkpoint.io.convert import deliver
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.planning.byte_ranges import READ_BYTES, Read, joined, plan_reads
from paddle_ucx.checkpoint.planning.strides import Array

# These bound the memory of reads that are converted, whatever the number of threads.
_SCRATCH_BUFFERS = 8
_MAPPED_WINDOWS = 3
_TICK_SECONDS = 0.01
# Requests to an object store: the largest, and how many are under way from the start.
_REMOTE_READ_BYTES, _REMOTE_READS = 32 << 20, 8


class Reader:
    """A pool of threads for one batch of reads at a time. Once it is closed, none writes any more.

    Each thread works forward through a queue of its own, which suits the kernel's readahead. When
    its queue is empty it takes the far half of the longest one, so all finish together.
    """

    def __init__(self, count: ThreadCount) -> None:
        self.threads = count.start
        self.bytes_read = 0
        self.on_progress: Callable[[int], object] = lambda bytes_read: None
        self._count = count
        self._workers = Workers("ucx-read")
        self._queues: list[deque[Read]] = []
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
        if reads and reads[0].file.is_remote:
            # A small batch keeps its small reads, so that they still run side by side.
            reads = joined(reads, min(_REMOTE_READ_BYTES, sum(read.size for read in reads) // _REMOTE_READS))
            self.threads = max(self.threads, min(_REMOTE_READS, self._count.limit))
        count = min(self.threads, len(reads))
        self._queues = []
        for queue in range(count):
            self._add_worker(deque(reads[len(reads) * queue // count : len(reads) * (queue + 1) // count]))

    def finish(self) -> None:
        """Wait for the batch, and add threads while the storage leaves the cores idle."""
        since, cpu_since = time.perf_counter(), time.process_time()
        while self._workers.running:
            self._workers.wait(_TICK_SECONDS)
            self.on_progress(self.bytes_read)
            elapsed = time.perf_counter() - since
            if elapsed < _TICK_SECONDS:
                continue
            wanted = self._count.adjusted(len(self._queues), (time.process_time() - cpu_since) / elapsed)
            extra = min(wanted - len(self._queues), sum(map(len, self._queues)))
            if extra > 0:
                for _ in range(extra):
                    self._add_worker(deque())
                self.threads = max(self.threads, len(self._queues))
                since, cpu_since = time.perf_counter(), time.process_time()

    def _add_worker(self, queue: deque[Read]) -> None:
        with self._lock:
            self._queues.append(queue)
        self._workers.add(lambda: self._work(queue))

    def _work(self, queue: deque[Read]) -> None:
        for stored, reads in groupby(self._drain(queue), attrgetter("file")):
            # A descriptor for each thread, since the kernel tracks readahead by descriptor.
            with stored.opened() as file:
                for read in reads:
                    self._perform(read, file)
                    with self._lock:
                        self.bytes_read += read.wanted

    def _drain(self, queue: deque[Read]) -> Iterator[Read]:
        while not self._workers.stopped:
            with self._lock:
                if not queue:
                    longest = max(self._queues, key=len)
                    queue.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
                if not queue:
                    return
                read = queue.popleft()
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
        with self._windows, file.mapped(read.offset, read.size) as window:
            is_mapped = window is not None
            if window is not None and not self._workers.stopped:
                deliver(read, window, file)
            del window  # unmaps it
        return is_mapped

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
