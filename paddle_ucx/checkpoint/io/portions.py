"""The ranges of a file that one of several writers takes, and the file's checksums from all of theirs.

Ranges begin and end with the chunks of the checksums, so no two writers touch one page.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, DIGITS, Checksums
from paddle_ucx.errors import CheckpointError

if TYPE_CHECKING:
    from paddle_ucx.storage.base import Buffer

Range = tuple[int, int]  # from one byte up to another


class Share(NamedTuple):
    """A writer's place in the plan. The fractions are of the chunks that no `reserved` tensor touches."""

    start: int
    stop: int
    denominator: int
    reserved: Collection[str]
    takes_reserved: bool


class Portion(NamedTuple):
    """The bytes that a `Share` comes to."""

    size: int  # of the file
    header_digest: str
    ranges: Sequence[Range]

    def overlap(self, start: int, stop: int) -> list[Range]:
        first = bisect_right(self.ranges, start, key=lambda span: span[1])
        common = ((max(start, begin), min(stop, end)) for begin, end in self.ranges[first:])
        return [(begin, end) for begin, end in common if begin < end]

    def cut(self, buffers: Iterable["Buffer"], offset: int) -> Iterator[memoryview]:
        """What it has of buffers that lie end to end from `offset`."""
        for buffer in buffers:
            view = memoryview(buffer)  # type: ignore[arg-type]
            for start, stop in self.overlap(offset, offset + len(view)):
                yield view[start - offset : stop - offset]
            offset += len(view)


def size_of(header: bytes, places: Mapping[str, Range]) -> int:
    return max((stop for _, stop in places.values()), default=len(header))


def portion_of(share: Share, header: bytes, places: Mapping[str, Range]) -> Portion:
    size = size_of(header, places)
    spans = (places[key] for key in share.reserved)
    reserved = {chunk for start, stop in spans for chunk in _chunks(start, stop)}
    common = [chunk for chunk in _chunks(0, size) if chunk not in reserved]
    # Rounded down, since the header may make one more chunk than the plan has counted, and a short one.
    first, last = (len(common) * edge // share.denominator for edge in (share.start, share.stop))
    taken = sorted([*common[first:last], *(reserved if share.takes_reserved else ())])
    runs = ([chunk for _, chunk in run] for _, run in groupby(enumerate(taken), lambda at: at[1] - at[0]))
    ranges = [(run[0] * CHUNK_BYTES, min(size, (run[-1] + 1) * CHUNK_BYTES)) for run in runs]
    return Portion(size, checksums.digest([header]), ranges)


def joined(name: str, written: Iterable[Sequence[Any]]) -> Checksums:
    """From each writer's `Portion` and the `Checksums` of its ranges. Raises unless they make up one file."""
    by_start, layouts, head = [], set(), None
    for portion, sums in ((Portion(*portion), Checksums(*sums)) for portion, sums in written):
        layouts.add((portion.size, portion.header_digest))
        head, position = head or sums.head, 0
        for start, stop in portion.ranges:
            digits = len(_chunks(start, stop)) * DIGITS
            by_start.append((start, stop, sums.chunks[position : position + digits]))
            position += digits
    by_start.sort()
    size = min(layouts)[0]
    starts, stops = [start for start, _, _ in by_start], [stop for _, stop, _ in by_start]
    if len(layouts) > 1 or [*starts, size] != [0, *stops]:
        raise CheckpointError(
            name, "the ranks that wrote it disagree about its content", "Run one version on every rank"
        )
    return Checksums(size, "".join(digests for _, _, digests in by_start), head=head)


def _chunks(start: int, stop: int) -> range:
    return range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES)) if start < stop else range(0)
