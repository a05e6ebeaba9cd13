"""Writing safetensors files on threads, straight from the tensors' memory, with their checksums.

The safetensors library needs every tensor on the host at once, and would have to be read back for checksums.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_ucx import storage
from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json
from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import places
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.dtypes import STORED_AS
from paddle_ucx.checkpoint.formats import converted as layout
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io import checksums, convert, staging
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.staging import Read, Staging
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.base import Buffer, FileWriter

_WINDOW_BYTES = 4 * CHUNK_BYTES
_METADATA = "__metadata__"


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


class _Written(NamedTuple):
    """A window of a file that has been written."""

    file_name: str
    size: int
    digests: str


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
        flat, end = np.empty(memory.nbytes, np.uint8), 0
        for piece in self._read(memory):
            flat[end : end + len(piece)] = piece
            end += len(piece)
        return flat


def require_storable(key: str, memory: Memory) -> None:
    if memory.dtype not in STORED_AS:
        raise CheckpointError(key, f"safetensors has no {memory.dtype}", "Keep it in another dtype")
    if key == _METADATA:
        raise CheckpointError(key, "safetensors reserves this name", "Rename the tensor")


def write_files(
    folder: Path,
    contents: Mapping[str, Contents],
    threads: int | None,
    metadata: Mapping[str, Mapping[str, str]] | None = None,
    read: Read | None = None,
) -> dict[str, Checksums]:
    """Write and sync new files, and any subfolders that their names ask for. Raises OSError."""
    count, read = streaming_threads(threads), read or Staging().read
    sources = [memory for entries in contents.values() for memory in _memories_in(entries)]
    subfolders = {(folder / name).parent for name in contents} - {folder}
    for subfolder in subfolders:
        storage.make_folder(subfolder)
    with ExitStack() as stack:
        files = {name: stack.enter_context(closing(storage.create(folder / name))) for name in contents}
        streams = [
            _tasks(name, file, contents[name], (metadata or {}).get(name, {"format": "np"}), read)
            for name, file in files.items()
        ]
        # The files take turns, because most filesystems let one thread at a time write to a file.
        tasks = filter(None, chain.from_iterable(zip_longest(*streams)))
        windows = run_all(tasks, count, "ucx-write", staging.windows_ahead(sources, count))
        run_all((file.finish for file in files.values()), count, "ucx-write")
    for subfolder in subfolders:
        storage.sync_folder(subfolder)
    return {
        name: Checksums(
            sum(window.size for window in windows if window.file_name == name),
            "".join(window.digests for window in windows if window.file_name == name),
        )
        for name in contents
    }


def _memories_in(contents: Contents) -> Iterator[Memory]:
    for entry in contents.values():
        yield from (memory for _, memory in entry.blocks) if isinstance(entry, Converted) else [entry]


def _tasks(
    name: str, file: FileWriter, memories: Contents, metadata: Mapping[str, str], read: Read
) -> Iterator[Callable[[], _Written]]:
    # The widest types first, so that every tensor is aligned.
    ordered = dict(sorted(memories.items(), key=lambda entry: -entry[1].itemsize))
    sources = _HostCopies(memories, read)

    def buffers() -> Iterator[Buffer]:
        yield _header(name, ordered, metadata)
        for memory in ordered.values():
            yield from ([memory.values(sources.take)] if isinstance(memory, Converted) else read(memory))

    for number, window in enumerate(checksums.windows(buffers(), _WINDOW_BYTES)):
        yield partial(_write, name, file, window, number * _WINDOW_BYTES)


def _header(name: str, memories: Contents, metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Json] = {_METADATA: metadata}
    end = 0
    for key, memory in memories.items():
        start, end = end, end + memory.nbytes
        entries[key] = {"dtype": STORED_AS[memory.dtype], "shape": memory.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > jsontext.MAX_BYTES:
        raise CheckpointError(name, f"{len(memories):,} tensors are too many for one header", "Fuse some")
    return len(text).to_bytes(8, "little") + text


def _write(name: str, file: FileWriter, window: list[memoryview], offset: int) -> _Written:
    digests = checksums.digests(window)
    file.write(window, offset)
    return _Written(name, sum(map(len, window)), digests)
