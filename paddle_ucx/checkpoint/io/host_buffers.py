"""The host memory of snapshots. It is kept between saves, since new pages cost more than the copy."""

import mmap  # noqa: TID251 (anonymous memory, and no file)
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from paddle_ucx._util import host_memory
from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import copies
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.planning.strides import Array

_CHECKED_BYTES = 256 << 20
_MAPPED_BYTES = 1 << 20
_MADV_WIPEONFORK = 18

_Kind = tuple[int, str]  # the size, and the device that copies into it


class HostBuffers:
    """One buffer for each tensor of a snapshot. One snapshot at a time uses them."""

    def __init__(self) -> None:
        self._spare: dict[_Kind, list[Array]] = defaultdict(list)
        self._taken: list[tuple[_Kind, Array]] = []

    def take(self, memories: Sequence[Memory], threads: int) -> list[Array] | None:
        """None if the host has no room for them."""
        kinds = [(memory.nbytes, memory.device) for memory in memories]
        reused = {number: self._spare[kind].pop() for number, kind in enumerate(kinds) if self._spare[kind]}
        missing = [number for number in range(len(kinds)) if number not in reused]
        if (new := self._allocate([kinds[number] for number in missing], threads)) is None:
            self.drop_spare()
            return None
        buffers = reused | dict(zip(missing, new, strict=True))
        self._taken += [(kinds[number], buffer) for number, buffer in buffers.items()]
        return [buffers[number] for number in range(len(kinds))]

    def give_back(self) -> None:
        """Keep what the last snapshot took, and nothing else."""
        self.drop_spare()
        while self._taken:
            kind, buffer = self._taken.pop()
            self._spare[kind].append(buffer)

    def drop_spare(self) -> None:
        self._spare.clear()

    def _allocate(self, kinds: list[_Kind], threads: int) -> list[Array] | None:
        if not (needed := sum(nbytes for nbytes, _ in kinds)):
            return [np.empty(0, np.uint8) for _ in kinds]
        self._make_room(needed)
        buffers: list[Array] = []
        while len(buffers) < len(kinds):
            # Step by step and with the pages touched, so that the ranks of a host see each other's.
            if needed > host_memory.spare_bytes():
                return None
            batch, size = [], 0
            while size < _CHECKED_BYTES and len(buffers) < len(kinds):
                try:
                    batch.append(_new_buffer(*kinds[len(buffers)]))
                except (MemoryError, OSError):
                    return None
                buffers.append(batch[-1])
                size += len(batch[-1])
            run_all((partial(buffer[:: mmap.PAGESIZE].fill, 0) for buffer in batch), threads, "ucx-snapshot")
            needed -= size
        return buffers

    def _make_room(self, needed: int) -> None:
        """Free as much of the last snapshot, whose tensors were others."""
        for kind in sorted(self._spare, key=lambda kind: abs(kind[0] - needed)):
            while self._spare[kind] and needed >= _MAPPED_BYTES:
                needed -= len(self._spare[kind].pop())


def _new_buffer(nbytes: int, device: str) -> Array:
    if nbytes and copies.can_pin(device):
        return copies.allocate_staging(nbytes, device)
    if nbytes < _MAPPED_BYTES:
        return np.empty(nbytes, np.uint8)
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # A forked data loader worker would keep the old pages, and make the next snapshot copy each of them.
    for advice in _MADV_WIPEONFORK, mmap.MADV_HUGEPAGE:
        with suppress(OSError):
            pages.madvise(advice)
    return np.frombuffer(pages, np.uint8)
