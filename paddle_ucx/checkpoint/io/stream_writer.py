"""Writing safetensors files on threads, from streams of bytes, with their checksums.

The safetensors library needs every tensor on the host at once, and would have to be read back for checksums.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, chain, count, pairwise, zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.io import checksums, portions
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.portions import Portion, Range, Share
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.base import Buffer, FileWriter
from paddle_ucx.storage.shared_files import SharedWriter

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
    portion: Portion | None = None  # if other processes write the rest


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
    shared = {name: file.portion for name, file in contents.items() if file.portion}
    layouts = {name: _layout(name, file) for name, file in contents.items()}
    buffers = {name: _bytes_of(file, *layouts[name]) for name, file in contents.items()}
    sizes = {name: portions.size_of(*layout) for name, layout in layouts.items()}
    return write_buffers(folder, buffers, threads, ahead, sizes, shared)


def write_buffers(
    folder: Path,
    contents: Mapping[str, Iterable[Buffer]],
    threads: int,
    ahead: int,
    sizes: Mapping[str, int] | None = None,
    shared: Mapping[str, Portion] | None = None,
) -> dict[str, Checksums]:
    """Write and sync new files, with at most `ahead` windows unwritten at a time. Raises OSError.

    An object store chooses its parts by the `sizes`.
    Of a `shared` file, the buffers and the checksums are those of the portion's ranges.
    """
    sizes, shared = sizes or {}, shared or {}

    def create(name: str) -> FileWriter:
        if name in shared:
            return SharedWriter(folder / name, shared[name].size)
        return storage.create(folder / name, sizes.get(name))

    subfolders = {(folder / name).parent for name in contents} - {folder}
    for subfolder in subfolders:
        storage.make_folder(subfolder)
    with ExitStack() as stack:
        files = {name: stack.enter_context(closing(create(name))) for name in contents}
        streams = [_tasks(name, file, contents[name], shared.get(name)) for name, file in files.items()]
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
    yield from _bytes_of(content, *_layout(name, content))


def _bytes_of(content: FileStream, header: bytes, places: Mapping[str, Range]) -> Iterator[Buffer]:
    """All of the file, or its portion. A tensor that this touches is read to its end, for its digest."""
    if (portion := content.portion) is None:
        yield header
        for key in places:
            yield from content.tensors[key].read()
        return
    yield from portion.cut([header], 0)
    for key, (start, stop) in places.items():
        if portion.overlap(start, stop):
            yield from portion.cut(content.tensors[key].read(), start)


def portion_of(name: str, content: FileStream, share: Share) -> tuple[Portion, dict[str, list[Range]]]:
    """With the ranges that it has of each tensor that it touches."""
    header, places = _layout(name, content)
    portion = portions.portion_of(share, header, places)
    return portion, {
        key: [(begin - start, end - start) for begin, end in overlap]
        for key, (start, stop) in places.items()
        if (overlap := portion.overlap(start, stop))
    }


def _tasks(
    name: str, file: FileWriter, buffers: Iterable[Buffer], portion: Portion | None
) -> Iterator[Callable[[], _Written]]:
    sizes = {
        offset: min(WINDOW_BYTES, stop - offset)
        for start, stop in (portion.ranges if portion else ())
        for offset in range(start, stop, WINDOW_BYTES)
    }
    offsets = sizes if portion else count(0, WINDOW_BYTES)
    for window, offset in zip(
        checksums.windows(buffers, WINDOW_BYTES, sizes.values()), offsets, strict=False
    ):
        yield partial(_write, name, file, window, offset)


def _layout(name: str, content: FileStream) -> tuple[bytes, dict[str, Range]]:
    """The header, and where in the file each tensor lies."""
    # The widest types first, so that every tensor is aligned.
    tensors = dict(sorted(content.tensors.items(), key=lambda entry: -entry[1].bits))
    edges = pairwise(accumulate((tensor.nbytes for tensor in tensors.values()), initial=0))
    places = dict(zip(tensors, edges, strict=True))
    entries: dict[str, Json] = {METADATA: content.metadata} if content.metadata else {}
    for key, tensor in tensors.items():
        entries[key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": places[key]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > jsontext.MAX_BYTES:
        raise CheckpointError(name, f"{len(tensors):,} tensors are too many for one header", "Fuse some")
    header = len(text).to_bytes(8, "little") + text
    return header, {key: (len(header) + start, len(header) + stop) for key, (start, stop) in places.items()}


def _write(name: str, file: FileWriter, window: list[memoryview], offset: int) -> _Written:
    digests = checksums.digests(window)
    file.write(window, offset)
    return _Written(name, sum(map(len, window)), digests, None if offset else checksums.of_head(window))
