"""Host copies of tensors as they were at one moment, for a save that goes on beside training."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from paddle_ucx._util import host_memory
from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import copies, places, streams, tensors
from paddle_ucx.backend.protocols import internals
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.backend.write_guard import WriteGuard
from paddle_ucx.checkpoint.io import staging
from paddle_ucx.checkpoint.io.host_buffers import HostBuffers
from paddle_ucx.checkpoint.io.portions import Range
from paddle_ucx.checkpoint.io.staging import identity
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.planning.strides import Array
from paddle_ucx.errors import CheckpointError

# Kernels change running statistics and the like where no guard sees it. Those are smaller than this.
OVERLAPPED_BYTES = 256 << 10
# What a rank may copy of the tensors that others write, so that training need not wait for the comparison.
EXTRA_BYTES = 64 << 20
RELEASE_SECONDS = 10.0

_PIECE_BYTES = 32 << 20
_POLL_SECONDS = 0.001

buffers = HostBuffers()


class _Copy(NamedTuple):
    """A tensor's memory, and the buffer for its bytes."""

    source: Memory
    buffer: Array


class Snapshot:
    """The tensors of one save. The training thread adds them, and the save's thread calls `complete`.

    With `overlaps`, large tensors that only an update changes are copied while training continues, and
    whatever would write to them waits. `close` must follow.
    """

    def __init__(self, overlaps: bool, threads: int | None = None) -> None:
        self._overlaps, self._threads = overlaps, thread_count(threads).start
        self._sources: dict[object, Memory] = {}
        self._overlapped: set[object] = set()
        self._later: list[_Copy] = []  # for the save's thread to make
        self._queued: list[tuple[streams.Event | None, list[_Copy]]] = []  # on a stream of the device
        self._held: dict[object, Memory] = {}
        self._guards: list[WriteGuard] = []
        self._lock, self._released = threading.RLock(), threading.Event()
        self._blocks_training = self._blocks_update = self._is_spoiled = False

    def add(self, memories: Sequence[Memory], is_stable: Callable[[Memory], bool]) -> list[Memory] | None:
        """Their copies, which are filled by the end of `complete`. None if the host has no room for them.

        Args:
            is_stable: Whether a forward and backward pass leave that tensor alone.
        """
        staging.wait_for(memories)
        new = {identity(memory): memory for memory in memories if identity(memory) not in self._overlapped}
        if (planned := self._plan(list(new.values()))) is None:
            return None
        later = [copy for copy in planned if self._may_overlap(copy.source, is_stable)]
        self._overlapped.update(identity(copy.source) for copy in later)
        self._copy_now([copy for copy in planned if identity(copy.source) not in self._overlapped])
        if later:
            self._begin_copies(later)
        return list(map(self.of, memories))

    def hold(self, memories: Iterable[Memory], is_stable: Callable[[Memory], bool]) -> tuple[bool, bool]:
        """Keep tensors as they are until `release`, without the memory for a copy. `block` must follow.

        Returns whether all of training must wait for that, and whether the optimizer's step must.
        """
        new = {identity(memory): memory for memory in memories}.values()
        stable = [memory for memory in new if memory.strides is None and self._may_overlap(memory, is_stable)]
        guarded = set(map(identity, stable))
        rest = [memory for memory in new if identity(memory) not in guarded]
        is_little = self._overlaps and sum(memory.nbytes for memory in rest) <= EXTRA_BYTES
        if is_little and self.add(rest, lambda _: False) is not None:
            rest = []
        self._held |= {identity(memory): copies.alias(memory) for memory in (*stable, *rest)}
        if stable:
            self._guards.append(WriteGuard(stable, self._before_write))
        return bool(rest), bool(stable)

    def block(self, training: bool, update: bool) -> None:
        """Wait for `release` wherever any rank does.

        One that went ahead would wait for that rank in `item()`, which keeps the GIL from this save's thread.
        """
        self._blocks_training |= training
        self._blocks_update |= update
        if update and not self._guards:
            self._guards.append(WriteGuard([], self._before_write))

    def has(self, memory: Memory) -> bool:
        """Whether that live tensor has a copy."""
        return identity(memory) in self._sources

    def of(self, memory: Memory) -> Memory:
        """The copy of a tensor, or the held memory."""
        return self._held.get(identity(memory)) or self._sources[identity(memory)]

    def reading(self) -> AbstractContextManager[object]:
        """Within the block, what `of` gives stays as it is."""
        return self._lock

    def wait_if_unguarded(self) -> None:
        """For the training thread, once the save's thread runs."""
        try:
            if self._blocks_training:
                self._wait_for_release()
        except BaseException:
            self._is_spoiled = not self._released.is_set()
            raise

    def complete(self) -> None:
        """Wait for the copies, and raise unless they have the values of their moment."""
        with self._lock:
            self._finish_copies()
            if not self._blocks_update:
                self._drop_guards()
        self._require_unchanged()

    def copy_held(self, memories: Iterable[Memory]) -> bool:
        """Copy those of them that are held. False if the host has no room for that."""
        with self._lock:
            held = {key: self._held[key] for key in map(identity, memories) if key in self._held}
            if (planned := self._plan(list(held.values()))) is None:
                return False
            self._copy_now(planned)
            for key in held:
                del self._held[key]
            return True

    def copy_ranges(self, wanted: Mapping[object, Sequence[Range]]) -> bool:
        """As `copy_held`, for some bytes of contiguous tensors, by `identity`. The other bytes are zeros."""
        with self._lock:
            for key in wanted.keys() & self._held.keys():
                if sum(stop - start for start, stop in wanted[key]) > host_memory.spare_bytes():
                    return False
                try:
                    buffer = np.zeros(self._held[key].nbytes, np.uint8)  # only its written pages take memory
                except MemoryError:
                    return False
                for start, stop in wanted[key]:
                    _copy_range(self._held[key], buffer, start, stop)
                self._sources[key] = _in_buffer(self._held.pop(key), buffer)
            return True

    def release(self) -> None:
        """Let training change the held tensors. Raises if it has done so already."""
        with self._lock:
            self._drop_guards()
            self._held.clear()
            self._blocks_update = False
            self._released.set()
        self._require_unchanged()

    def close(self) -> None:
        with suppress(CheckpointError):
            self._later.clear()
            self._finish_copies()  # a device must not write to a buffer that the next snapshot has
            self.release()
        self._sources.clear()
        buffers.give_back()

    def _may_overlap(self, memory: Memory, is_stable: Callable[[Memory], bool]) -> bool:
        if not (self._overlaps and memory.nbytes >= OVERLAPPED_BYTES and tensors.is_tensor(memory.tensor)):
            return False
        # A copy from any other device would have to change the current one, which all threads share.
        is_at_hand = memory.device in (places.HOST, places.current_device())
        return is_at_hand and _is_dense(memory) and is_stable(memory)

    def _plan(self, memories: list[Memory]) -> list[_Copy] | None:
        if (taken := buffers.take(memories, self._threads)) is None:
            return None
        for memory, buffer in zip(memories, taken, strict=True):
            self._sources[identity(memory)] = _in_buffer(memory, buffer)
        return [_Copy(memory, buffer) for memory, buffer in zip(memories, taken, strict=True) if len(buffer)]

    def _copy_now(self, planned: list[_Copy]) -> None:
        on_host = []
        for source, buffer in planned:
            if not _is_dense(source):
                staging.read_into(source, buffer, staging.Staging(is_settled=True).read)
            elif source.device != places.HOST:
                copies.download(source, (0,) * len(source.shape), buffer, is_settled=True)
            elif len(buffer) < OVERLAPPED_BYTES:  # not worth a change of thread
                np.copyto(buffer, _bytes_of(source))
            else:
                on_host.append(_Copy(source, buffer))
        pieces = list(_pieces(on_host))
        run_all(pieces, self._threads, "ucx-snapshot", len(pieces))

    def _begin_copies(self, later: list[_Copy]) -> None:
        self._guards.append(WriteGuard([copy.source for copy in later], self._before_write))
        # Aliases, since sharding and offloading give a live tensor other memory.
        later = [_Copy(copies.alias(source), buffer) for source, buffer in later]
        # A copy into memory that is not pinned keeps its thread until it is done.
        queues = copies.can_pin(places.current_device()) and streams.can_overlap()
        self._later += [copy for copy in later if not queues or copy.source.device == places.HOST]
        if on_device := [copy for copy in later if queues and copy.source.device != places.HOST]:
            # From this thread, since Paddle has one current stream for all.
            with streams.guard(stream := streams.side_stream("snapshot")):
                try:
                    for source, buffer in on_device:
                        copies.queue_download(source, buffer)
                finally:
                    self._queued.append((streams.record(stream), on_device))

    def _finish_copies(self) -> None:
        self._copy_now(self._later)
        # Waiting in Paddle would keep the GIL from the training thread.
        while not all(event is None or event.query() for event, _ in self._queued):
            time.sleep(_POLL_SECONDS)
        self._later, self._queued = [], []
        self._overlapped.clear()  # without their aliases, other tensors may get those addresses

    def _before_write(self) -> None:
        with self._lock:
            self._finish_copies()
            if not self._blocks_update:
                self._drop_guards()
                return
        self._wait_for_release()

    def _wait_for_release(self) -> None:
        # A replica's read may be queued behind a collective that this rank has yet to join.
        if self._overlaps and not self._released.wait(RELEASE_SECONDS):
            with self._lock:
                if self.copy_held(list(self._held.values())):
                    self._drop_guards()
                    return
        self._released.wait()

    def _drop_guards(self) -> None:
        while self._guards:
            self._is_spoiled |= self._guards[-1].has_missed_a_write()
            self._guards.pop().close()

    def _require_unchanged(self) -> None:
        if self._is_spoiled:
            raise CheckpointError(
                "the snapshot",
                "a tensor was changed before it had been copied, so nothing was saved",
                "Pass overlap=False, which copies all tensors before training continues",
            )


def _in_buffer(memory: Memory, buffer: Array) -> Memory:
    # A transposed tensor is copied as it lies, and the writer turns it.
    return memory._replace(
        tensor=internals(buffer),
        device=places.HOST,
        address=buffer.ctypes.data if memory.nbytes else 0,
        strides=memory.strides if _is_dense(memory) else None,
    )


def _copy_range(source: Memory, buffer: Array, start: int, stop: int) -> None:
    start -= start % source.itemsize
    for piece in staging.Staging(is_settled=True).read(source, start):
        size = min(len(piece), stop - start)
        buffer[start : start + size] = piece[:size]
        if (start := start + size) == stop:
            return


def _is_dense(memory: Memory) -> bool:
    """Whether its elements fill the bytes from its address on, in any order of the axes."""
    if memory.strides is None:
        return True
    reach = memory.itemsize
    for stride, size in sorted(zip(memory.strides, memory.shape, strict=True)):
        if size > 1 and stride != reach:
            return False
        reach *= size
    return True


def _bytes_of(memory: Memory) -> Array:
    return memory._replace(dtype="uint8", shape=(memory.nbytes,), strides=None).array()


def _pieces(planned: list[_Copy]) -> Iterator[Callable[[], None]]:
    for source, buffer in planned:
        data = _bytes_of(source)
        for start in range(0, len(buffer), _PIECE_BYTES):
            yield partial(np.copyto, buffer[start : start + _PIECE_BYTES], data[start : start + _PIECE_BYTES])
