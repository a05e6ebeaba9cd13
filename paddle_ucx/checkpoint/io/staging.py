"""Reading tensors' bytes: in place on the host, and from a device through a few reused buffers."""

import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from paddle_ucx.backend import copies, places
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.metadata import Box
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.checkpoint.planning.strides import Array

BUFFER_BYTES = 4 << 20

_ALIGNMENT = 64
_WINDOWS_AHEAD = 12

# Gives a tensor's elements in order, as pieces of flat host bytes.
Read = Callable[[Memory], Iterator[Array]]


class Staging:
    """Packs what it copies into buffers. One is used again once nothing refers to any piece of it.

    Args:
        is_settled: Whether no queued work writes to the tensors, so that a read need not wait for any.
    """

    def __init__(self, is_settled: bool = False) -> None:
        self._is_settled = is_settled
        self._free: list[Array] = []
        self._rest: Array = np.empty(0, np.uint8)  # of the buffer that is being filled

    def read(self, memory: Memory, start: int = 0) -> Iterator[Array]:
        """A `Read`. Of a contiguous tensor it can leave out the bytes before `start`."""
        if start == memory.nbytes:
            return
        if memory.strides is not None:
            for box in _in_order(memory, BUFFER_BYTES):
                if memory.device == places.HOST:
                    yield _read_box(memory, box)
                else:
                    yield from self.read(copies.gathered(memory, box.slices))
        elif memory.device == places.HOST:
            yield read_range(memory, start, memory.nbytes)
        else:
            while start < memory.nbytes:
                piece = self._take(memory.nbytes - start, memory.device)
                yield _download(memory, start, piece, self._is_settled)
                start += len(piece)

    def _take(self, wanted: int, device: str) -> Array:
        if not len(self._rest):
            buffer = self._free.pop() if self._free else copies.allocate_staging(BUFFER_BYTES, device)
            # Through a memoryview, so that NumPy makes this array the base of each piece, and not the buffer.
            self._rest = np.frombuffer(buffer.data, np.uint8)
            weakref.finalize(self._rest, self._free.append, buffer)
        piece, self._rest = self._rest[:wanted], self._rest[wanted + -wanted % _ALIGNMENT :]
        return piece


def identity(memory: Memory) -> object:
    """Equal for tensors that show the same bytes alike, as long as they exist."""
    return memory[1:]


def read_into(memory: Memory, data: Array, read: Read) -> Array:
    end = 0
    for piece in read(memory):
        data[end : end + len(piece)] = piece
        end += len(piece)
    return data


def wait_for(memories: Iterable[Memory]) -> None:
    """Until no stream of their devices has work left. A copy by itself waits only for the current one."""
    for device in {memory.device for memory in memories} - {places.HOST}:
        places.synchronize(device)


def windows_ahead(memories: Iterable[Memory], threads: int) -> int:
    """How many windows may be with the threads at once. Those from a device each hold a buffer, or two."""
    is_staged = any(memory.device != places.HOST for memory in memories)
    return min(2 * threads, _WINDOWS_AHEAD) if is_staged else 2 * threads


def read_range(memory: Memory, start: int, stop: int) -> Array:
    """Some bytes of a contiguous tensor, between two of its elements."""
    stop = min(stop, memory.nbytes)
    if memory.device == places.HOST:
        return strides.as_bytes(memory.array())[start:stop]
    return _download(memory, start, np.empty(stop - start, np.uint8))


def read_first(memory: Memory, limit: int) -> Array:
    """Its first bytes, at most `limit`. They end with a row, unless it is contiguous on the host."""
    if not memory.nbytes or (memory.device == places.HOST and memory.strides is None):
        return read_range(memory, 0, limit)
    return _read_box(memory, next(iter(_in_order(memory, limit))))


def _in_order(memory: Memory, limit: int) -> Iterable[Box]:
    return strides.split(
        memory.shape, strides.dense_strides(memory.shape, memory.itemsize), memory.itemsize, limit
    )


def _read_box(memory: Memory, box: Box) -> Array:
    if memory.device == places.HOST:
        return strides.as_bytes(np.ascontiguousarray(strides.view(memory.array(), box)))
    if memory.strides is None:
        nbytes = box.size * memory.itemsize
        return copies.download(memory, box.offset, np.empty(nbytes, np.uint8))
    dense = copies.gathered(memory, box.slices)
    return read_range(dense, 0, dense.nbytes)


def _download(memory: Memory, start: int, data: Array, is_settled: bool = False) -> Array:
    first = np.unravel_index(start // memory.itemsize, memory.shape)
    return copies.download(memory, tuple(map(int, first)), data, is_settled)
