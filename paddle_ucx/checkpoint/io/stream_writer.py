"""Writing safetensors files on threads, from streams of bytes, with their checksums.

The safetensors library needs every tensor on the host at once, and would have to be read back for checksums.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.base import Buffer, FileWriter

METADATA = "__metadata__"
WINDOW_BYTES = 4 * CHUNK_BYTES


class TensorStream(NamedTuple):
    """A tensor to write. `read` is called when its turn has come, and gives its bytes in order."""

    dtype: str  # as the header spells it
    shape: tuple[int, ...]
    read: Callable[[], Iterable[Buffer]]

    @property
    def bits(self) -> int:
        return ELEMENT_TYPES[self.dtype].bits

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.bits // 8


class FileStream(NamedTuple):
    """The content of one file."""

    tensors: Mapping[str, TensorStream]
    metadata: Mapping[str, str]


class _Written(NamedTuple):
    """A window of a file that has been written."""

    file_name: str
    size: int
    digests: str
    head: str | None


def write_streams(
    folder: Path, contents: Mapping[str, FileStream], threads: int, ahead: int
) -> dict[str, Checksums]:
    """Write and sync new safetensors files. See `write_buffers`."""
    return write_buffers(
        folder, {name: bytes_of(name, file) for name, file in contents.items()}, threads, ahead
    )


def write_buffers(
    folder: Path, contents: Mapping[str, Iterable[Buffer]], threads: int, ahead: int
) -> dict[str, Checksums]:
    """Write and sync new files, with at most `ahead` windows unwritten at a time. Raises OSError."""
    subfolders = {(folder / name).parent for name in contents} - {folder}
    for subfolder in subfolders:
        storage.make_folder(subfolder)
    with ExitStack() as stack:
        files = {name: stack.enter_context(closing(storage.create(folder / name))) for name in contents}
        streams = [_tasks(name, file, contents[name]) for name, file in files.items()]
        # The files take turns, because most filesystems let one thread at a time write to a file.
        tasks = filter(None, chain.from_iterable(zip_longest(*streams)))
        windows = run_all(tasks, threads, "ucx-write", ahead)
        run_all((file.finish for file in files.values()), threads, "ucx-write")
    for subfolder in subfolders:
        storage.sync_folder(subfolder)
    return {
        name: Checksums(
            sum(window.size for window in windows if window.file_name == name),
            "".join(window.digests for window in windows if window.file_name == name),
            head=next((window.head for window in windows if window.file_name == name), None),
        )
        for name in contents
    }


def bytes_of(name: str, content: FileStream) -> Iterator[Buffer]:
    # The widest types first, so that every tensor is aligned.
    ordered = dict(sorted(content.tensors.items(), key=lambda entry: -entry[1].bits))
    yield _header(name, ordered, content.metadata)
    for tensor in ordered.values():
        yield from tensor.read()


def _tasks(name: str, file: FileWriter, buffers: Iterable[Buffer]) -> Iterator[Callable[[], _Written]]:
    for number, window in enumerate(checksums.windows(buffers, WINDOW_BYTES)):
        yield partial(_write, name, file, window, number * WINDOW_BYTES)


def _header(name: str, tensors: Mapping[str, TensorStream], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Json] = {METADATA: metadata} if metadata else {}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > jsontext.MAX_BYTES:
        raise CheckpointError(name, f"{len(tensors):,} tensors are too many for one header", "Fuse some")
    return len(text).to_bytes(8, "little") + text


def _write(name: str, file: FileWriter, window: list[memoryview], offset: int) -> _Written:
    digests = checksums.digests(window)
    file.write(window, offset)
    return _Written(name, sum(map(len, window)), digests, None if offset else checksums.of_head(window))
