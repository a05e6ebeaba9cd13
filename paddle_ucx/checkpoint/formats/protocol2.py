"""The arrays of a pickle of protocol 2, which holds bytes as text: each one above 127 takes two.

Their chunks have byte offsets beyond the file's end, at which an open file gives the decoded bytes.
"""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from paddle_ucx.checkpoint.formats.tensor_file import TensorFile
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.base import ByteArray, WritableBuffer
from paddle_ucx.storage.failures import COPY_AGAIN

_BLOCK_BYTES = 256 << 10


@dataclass(eq=False)
class EncodedArray:
    """The text of one array, and what reads have learnt about the places in it."""

    offset: int
    size: int
    nbytes: int  # once it is decoded
    # Where each block starts, in the decoded bytes and in the text.
    blocks: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True, eq=False)
class Protocol2File(TensorFile):
    """A pickle with encoded arrays."""

    arrays: tuple[EncodedArray, ...] = ()  # in the file's order

    def opened(self) -> OpenFile:
        return _DecodingFile(self)


class _DecodingFile(OpenFile):
    """An open `Protocol2File`."""

    def __init__(self, file: Protocol2File) -> None:
        super().__init__(file.path, file.fingerprint, file.checksums)
        self._arrays = file.arrays

    def mapped(self, offset: int, size: int) -> AbstractContextManager["ByteArray | None"]:
        return nullcontext()

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int, size: int) -> None:
        if offset < self.fingerprint.size:
            super().read_into(buffers, offset, size)
            return
        offset -= self.fingerprint.size
        array = self._arrays[bisect_right(self._arrays, offset, key=attrgetter("offset")) - 1]
        start = offset - array.offset
        # A block's place is known only once those before it are decoded. Two threads need not both do that.
        with array.lock:
            decoded = memoryview(self._decoded(array, start, start + size))
        for buffer in buffers:
            memoryview(buffer)[:] = decoded[: len(buffer)]  # type: ignore[arg-type]
            decoded = decoded[len(buffer) :]

    def _decoded(self, array: EncodedArray, start: int, stop: int) -> bytes:
        number, parts = bisect_right(array.blocks, start, key=itemgetter(0)) - 1, []
        while (position := array.blocks[number][0]) < stop:
            block = self._block(array, number)
            parts.append(block[max(0, start - position) : stop - position])
            number += 1
        return b"".join(parts)

    def _block(self, array: EncodedArray, number: int) -> bytes:
        position, text_position = array.blocks[number]
        text = self.read(array.offset + text_position, min(_BLOCK_BYTES, array.size - text_position))
        if text.endswith((b"\xc2", b"\xc3")):  # the first of two bytes
            text = text[:-1]
        try:
            block = text.decode().encode("latin-1")
        except UnicodeError:
            block = b""
        end, text_end = position + len(block), text_position + len(text)
        if not block or (end >= array.nbytes or text_end == array.size) != (
            (end, text_end) == (array.nbytes, array.size)
        ):
            cause = f"the pickle is damaged: the array at byte {array.offset:,} does not decode to its size"
            raise CheckpointError(self.path, cause, COPY_AGAIN)
        if number + 1 == len(array.blocks):
            array.blocks.append((end, text_end))
        return block
