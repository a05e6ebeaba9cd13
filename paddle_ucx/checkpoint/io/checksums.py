"""A file's checksums: one for each chunk, so that a part of it can be checked without the rest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from paddle_ucx.storage.base import Buffer

CHUNK_BYTES = 1 << 20
DIGITS = 16


class Checksums(NamedTuple):
    """A file's entry in a manifest."""

    size: int
    chunks: str  # the digests, end to end
    values: str | None = None  # of a JSON file's values, which stay the same when the text is reformatted
    head: str | None = None  # `<size>:<digest>` of a safetensors header, to check it without the first chunk

    def of_chunk(self, number: int) -> str:
        return self.chunks[number * DIGITS : (number + 1) * DIGITS]


def merged(by_rank: Iterable[Mapping[str, Any]]) -> dict[str, Checksums]:
    """What each rank has sent of its files, as JSON."""
    return {name: Checksums(*fields) for files in by_rank for name, fields in files.items()}


def hasher() -> Any:
    from xxhash import xxh3_64  # here, so that `doctor` starts in a broken environment

    return xxh3_64()


def digest(buffers: Iterable["Buffer"]) -> str:
    # Unlike the one-call functions, `update` releases the GIL.
    state = hasher()
    for buffer in buffers:
        state.update(buffer)
    return str(state.hexdigest())


def of_head(start: Sequence["Buffer"]) -> str | None:
    """From the buffers at a file's start. None if they hold no whole header that is smaller than a chunk."""
    first = b"".join(next(windows(start, CHUNK_BYTES), []))
    size = 8 + int.from_bytes(first[:8], "little")
    return f"{size}:{digest([first[:size]])}" if first[8:9] == b"{" and size < len(first) else None


def by_chunk(buffers: Sequence["Buffer"], offset: int) -> Iterator[tuple[int, list[memoryview]]]:
    """Cut buffers that lie end to end from `offset` at the chunks' edges. Yields where each run starts."""
    start, views = offset, []
    for buffer in buffers:
        rest = memoryview(buffer)  # type: ignore[arg-type]
        while len(rest):
            view = rest[: CHUNK_BYTES - offset % CHUNK_BYTES]
            views.append(view)
            rest, offset = rest[len(view) :], offset + len(view)
            if not offset % CHUNK_BYTES:
                yield start, views
                start, views = offset, []
    if views:
        yield start, views


def windows(buffers: Iterable["Buffer"], size: int, first: Iterable[int] = ()) -> Iterator[list[memoryview]]:
    """Cut a stream into runs of the `first` sizes and then of `size`, however it came, and a rest."""
    window: list[memoryview] = []
    sizes = iter(first)
    room = next(sizes, size)
    for buffer in buffers:
        rest = memoryview(buffer)  # type: ignore[arg-type]
        while len(rest) >= room:
            yield [*window, rest[:room]]
            rest, window, room = rest[room:], [], next(sizes, size)
        if len(rest):
            window.append(rest)
            room -= len(rest)
    if window:
        yield window


def digests(buffers: Sequence["Buffer"]) -> str:
    """Of a range that starts at a chunk's edge, and ends at one or with the file."""
    return "".join(digest(views) for _, views in by_chunk(buffers, 0))
