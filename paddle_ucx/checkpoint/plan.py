"""From boxes of tensors to byte ranges of files. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np

from paddle_ucx.checkpoint import boxes
from paddle_ucx.checkpoint.boxes import Array, Shape
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.files import MAX_BUFFERS
from paddle_ucx.checkpoint.header import Shard, StoredTensor

# Large enough to hide the cost of a call; small enough to share out evenly and to stop between.
READ_BYTES = 4 << 20
# A range with gaps is mostly mapped, not copied, and each mapping costs more than a call.
SPARSE_BYTES = 16 << 20
# Passing over a gap this wide costs more than another call.
_SKIPPED_GAP_BYTES = 64 << 10
# Dequantising makes several float32 arrays for each stored byte.
_QUANTISED_EXPANSION = 8

STORED_DTYPES = {code: np.dtype(element.name) for code, element in ELEMENT_TYPES.items() if element.name}


class Piece(NamedTuple):
    """The box of `tensor` that starts at `origin` and has the shape of `target`, to be put there."""

    tensor: StoredTensor
    origin: Shape
    target: Array

    @property
    def stored_strides(self) -> Shape:
        return boxes.dense_strides(self.tensor.shape, STORED_DTYPES[self.tensor.dtype].itemsize)

    @property
    def offset(self) -> int:
        return self.tensor.offset + boxes.distance(self.origin, self.stored_strides)


@dataclass(slots=True)
class Read:
    """One byte range of a file.

    Either it goes as it is into `buffers`, end to end, or `pieces` are picked out of it and converted.
    """

    shard: Shard
    offset: int
    size: int
    wanted: int  # bytes of the range that are used
    buffers: list[Array]
    pieces: list[Piece]

    @property
    def has_gaps(self) -> bool:
        return self.wanted < self.size


def plan_reads(
    pieces: Iterable[Piece], limit: int = READ_BYTES, sparse_limit: int = SPARSE_BYTES
) -> list[Read]:
    """Reads in file order: large pieces are cut, and small neighbours merged.

    A read spans at most `limit` bytes, or `sparse_limit` if only some of them are wanted.
    """
    by_shard: dict[Shard, list[Read]] = defaultdict(list)
    for piece in pieces:
        if piece.target.size:
            by_shard[piece.tensor.shard].extend(_reads_for(piece, limit, sparse_limit))
    return [read for reads in by_shard.values() for read in _merged(reads, limit, sparse_limit)]


def _reads_for(piece: Piece, limit: int, sparse_limit: int) -> Iterator[Read]:
    tensor, origin, target = piece
    dtype = STORED_DTYPES[tensor.element_type]
    verbatim = target.dtype == dtype and not tensor.quantisation
    if verbatim and target.shape == tensor.shape and target.flags.c_contiguous:
        yield from _direct_reads(tensor.shard, tensor.offset, target, limit)
        return
    strides = piece.stored_strides
    if verbatim and _is_one_run(target, strides):
        yield from _direct_reads(tensor.shard, piece.offset, target, limit)
        return
    if tensor.quantisation:
        span_limit = max(1, limit // _QUANTISED_EXPANSION)
    elif boxes.span(target.shape, strides, dtype.itemsize) > target.size * dtype.itemsize:
        span_limit = sparse_limit
    else:
        span_limit = limit
    span_limit = _short_of_wide_gaps(target.shape, strides, dtype.itemsize, span_limit)
    for box in boxes.split(target.shape, strides, dtype.itemsize, span_limit):
        part = Piece(tensor, tuple(map(add, origin, boxes.origin_of(box))), boxes.view(target, box))
        offset = tensor.offset + boxes.distance(part.origin, strides)
        if verbatim and _is_one_run(part.target, strides):
            yield from _direct_reads(tensor.shard, offset, part.target, limit)
        else:
            size = boxes.span(part.target.shape, strides, dtype.itemsize)
            yield Read(tensor.shard, offset, size, part.target.size * dtype.itemsize, [], [part])


def _is_one_run(target: Array, stored_strides: Shape) -> bool:
    """Whether the box has no gaps, in the file or in memory."""
    return (
        target.flags.c_contiguous
        and boxes.span(target.shape, stored_strides, target.itemsize) == target.nbytes
    )


def _direct_reads(shard: Shard, offset: int, target: Array, limit: int) -> Iterator[Read]:
    flat = boxes.as_bytes(target)
    # Cut at round offsets of the file, so that no two reads share a chunk with one checksum.
    for edge in range(-(offset % limit), len(flat), limit):
        start = max(edge, 0)
        buffer = flat[start : edge + limit]
        yield Read(shard, offset + start, len(buffer), len(buffer), [buffer], [])


def _short_of_wide_gaps(shape: Shape, strides: Shape, itemsize: int, limit: int) -> int:
    """Lower the limit so that no read reaches across a wide gap."""
    for axis in reversed(range(len(shape))):
        inner = boxes.span(shape[axis + 1 :], strides[axis + 1 :], itemsize)
        if shape[axis] > 1 and strides[axis] - inner >= _SKIPPED_GAP_BYTES:
            return min(limit, inner)
    return limit


def _merged(reads: list[Read], limit: int, sparse_limit: int) -> Iterator[Read]:
    current, *rest = sorted(reads, key=attrgetter("offset"))
    for read in rest:
        end = current.offset + current.size
        size = max(end, read.offset + read.size) - current.offset
        if read.buffers:
            joins = read.offset == end and 0 < len(current.buffers) < MAX_BUFFERS and read.offset % limit > 0
        else:
            joins = read.offset <= end and not current.buffers
        if joins and size <= (sparse_limit if current.has_gaps and read.has_gaps else limit):
            current.size = size
            current.wanted += read.wanted
            current.buffers += read.buffers
            current.pieces += read.pieces
        else:
            yield current
            current = read
    yield current
