"""Writing safetensors files on threads, straight from the tensors' memory, with their checksums.

The safetensors library needs every tensor on the host at once, and would have to be read back for checksums.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_ucx import jsontext
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import boxes, checksums, convert, layout
from paddle_ucx.checkpoint.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.dtypes import STORED_AS
from paddle_ucx.checkpoint.files import MAX_BUFFERS, after
from paddle_ucx.checkpoint.header import Block
from paddle_ucx.checkpoint.threads import streaming_threads
from paddle_ucx.checkpoint.transfer import stream_bytes
from paddle_ucx.checkpoint.workers import run_all
from paddle_ucx.errors import CheckpointError

_WINDOW_BYTES = 4 * CHUNK_BYTES
_METADATA = "__metadata__"


class Converted(NamedTuple):
    """A tensor of another layout. It is put together on the host when its turn comes."""

    dtype: str
    shape: tuple[int, ...]
    blocks: list[tuple[Block, Memory]]

    @property
    def itemsize(self) -> int:
        return self.blocks[0][1].itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def values(self) -> boxes.Array:
        plain = f"u{self.itemsize}"  # NumPy moves integers fastest
        stored, on_host = np.empty(self.shape, plain), {}
        for block, memory in self.blocks:
            if id(memory) not in on_host:
                [flat] = stream_bytes(memory, memory.nbytes)
                on_host[id(memory)] = flat.view(plain).reshape(memory.shape)
            convert.copy(*layout.both_views(block, stored, on_host[id(memory)]))
        return boxes.as_bytes(stored)


Contents = Mapping[str, Memory | Converted]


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
) -> dict[str, Checksums]:
    """Write and sync new files, given each one's tensors by key. Raises OSError."""
    count = streaming_threads(threads)
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("xb", buffering=0)) for name in contents]
        streams = [
            _tasks(name, file.fileno(), memories, (metadata or {}).get(name, {"format": "np"}))
            for (name, memories), file in zip(contents.items(), files, strict=True)
        ]
        # By turns, because most filesystems let one thread at a time write to a file.
        written = run_all(
            filter(None, (one for turn in zip_longest(*streams) for one in turn)), count, "ucx-write"
        )
        run_all((partial(os.fsync, file.fileno()) for file in files), count, "ucx-write")
    return {
        name: Checksums(
            sum(size for owner, size, _ in written if owner == name),
            "".join(digests for owner, _, digests in written if owner == name),
        )
        for name in contents
    }


def content_digest(memory: Memory) -> str:
    described = repr((memory.dtype, memory.shape)).encode()
    return checksums.digest([described]) + checksums.digest(stream_bytes(memory, _WINDOW_BYTES))


def _tasks(name: str, descriptor: int, memories: Contents, metadata: Mapping[str, str]) -> Iterator[Any]:
    # The widest types first, so that every tensor is aligned.
    ordered = dict(sorted(memories.items(), key=lambda entry: -entry[1].itemsize))

    def buffers() -> Iterator[Any]:
        yield _header(name, ordered, metadata)
        for memory in ordered.values():
            yield from (
                [memory.values()] if isinstance(memory, Converted) else stream_bytes(memory, _WINDOW_BYTES)
            )

    for number, window in enumerate(checksums.windows(buffers(), _WINDOW_BYTES)):
        yield partial(_write, name, descriptor, window, number * _WINDOW_BYTES)


def _header(name: str, memories: Contents, metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {_METADATA: metadata}
    end = 0
    for key, memory in memories.items():
        start, end = end, end + memory.nbytes
        entries[key] = {"dtype": STORED_AS[memory.dtype], "shape": memory.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > jsontext.MAX_BYTES:
        raise CheckpointError(name, f"{len(memories):,} tensors are too many for one header", "Fuse some")
    return len(text).to_bytes(8, "little") + text


def _write(name: str, descriptor: int, window: list[memoryview], offset: int) -> tuple[str, int, str]:
    digests, size = checksums.digests(window), sum(map(len, window))
    done = 0
    while done < size:
        count = os.pwritev(descriptor, window[:MAX_BUFFERS], offset + done)
        done += count
        window = after(window, count) if done < size else []
    # Starts the writeback now, so that the disk works during the save and not only in the fsync.
    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
    return name, size, digests
