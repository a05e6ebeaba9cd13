"""Writing safetensors files straight from the tensors' memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_ucx.backend import places
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.dtypes import STORED_AS
from paddle_ucx.checkpoint.formats import converted as layout
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io import convert, staging, stream_writer
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.portions import Portion, Range, Share
from paddle_ucx.checkpoint.io.staging import Read, Staging
from paddle_ucx.checkpoint.io.stream_writer import METADATA, FileStream, TensorStream, write_streams
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.base import Buffer

PLAIN_METADATA = {"format": "np"}


class Converted(NamedTuple):
    """A tensor that is stored in another layout. It is assembled on the host just before it is written."""

    dtype: str
    shape: tuple[int, ...]
    blocks: list[tuple[Block, Memory]]

    @property
    def itemsize(self) -> int:
        return self.blocks[0][1].itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def values(self, on_host: Callable[[Memory], strides.Array]) -> strides.Array:
        plain = f"u{self.itemsize}"  # NumPy moves integers fastest
        stored = np.empty(self.shape, plain)
        for block, memory in self.blocks:
            convert.copy(*layout.both_views(block, stored, on_host(memory).view(plain).reshape(memory.shape)))
        return strides.as_bytes(stored)


Contents = Mapping[str, Memory | Converted]


class _HostCopies:
    """The sources of converted tensors, each kept on the host until its last block has been taken.

    A fused weight feeds several stored tensors.
    """

    def __init__(self, contents: Contents, read: Read) -> None:
        converted = (entry for entry in contents.values() if isinstance(entry, Converted))
        self._blocks_left = Counter(id(memory) for entry in converted for _, memory in entry.blocks)
        self._on_host: dict[int, strides.Array] = {}
        self._read = read

    def take(self, memory: Memory) -> strides.Array:
        flat = self._on_host.pop(id(memory)) if id(memory) in self._on_host else self._download(memory)
        self._blocks_left[id(memory)] -= 1
        if self._blocks_left[id(memory)]:
            self._on_host[id(memory)] = flat
        return flat

    def _download(self, memory: Memory) -> strides.Array:
        if memory.device == places.HOST and memory.strides is None:
            return staging.read_range(memory, 0, memory.nbytes)
        return staging.read_into(memory, np.empty(memory.nbytes, np.uint8), self._read)


def require_storable(key: str, memory: Memory) -> None:
    if memory.dtype not in STORED_AS:
        raise CheckpointError(key, f"safetensors has no {memory.dtype}", "Keep it in another dtype")
    if key == METADATA:
        raise CheckpointError(key, "safetensors reserves this name", "Rename the tensor")


def write_files(
    folder: Path,
    contents: Mapping[str, Contents],
    threads: int | None,
    metadata: Mapping[str, Mapping[str, str]] | None = None,
    read: Read | None = None,
    portions: Mapping[str, Portion] | None = None,
) -> dict[str, Checksums]:
    """Write and sync new files, and any subfolders that their names ask for. Raises OSError."""
    count, read = streaming_threads(threads), read or Staging().read
    sources = [memory for entries in contents.values() for memory in _memories_in(entries)]
    files = {
        name: FileStream(
            _streams(entries, read), (metadata or {}).get(name, PLAIN_METADATA), (portions or {}).get(name)
        )
        for name, entries in contents.items()
    }
    return write_streams(folder, files, count, staging.windows_ahead(sources, count))


def portion_of(
    name: str, contents: Contents, metadata: Mapping[str, str], share: Share
) -> tuple[Portion, dict[str, list[Range]]]:
    """With its ranges of the stored tensors that it touches. Nothing is read."""
    return stream_writer.portion_of(name, FileStream(_streams(contents, Staging().read), metadata), share)


def _memories_in(contents: Contents) -> Iterator[Memory]:
    for entry in contents.values():
        yield from (memory for _, memory in entry.blocks) if isinstance(entry, Converted) else [entry]


def _streams(contents: Contents, read: Read) -> dict[str, TensorStream]:
    sources = _HostCopies(contents, read)

    def buffers(entry: Memory | Converted) -> Iterable[Buffer]:
        return [entry.values(sources.take)] if isinstance(entry, Converted) else read(entry)

    return {
        key: TensorStream(STORED_AS[entry.dtype], entry.shape, partial(buffers, entry))
        for key, entry in contents.items()
    }
