"""From boxes of tensors to byte ranges of files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import add, attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.metadata import Box, Shape, StoredChunk
from paddle_ucx.checkpoint.planning.load import ReadItem
from paddle_ucx.checkpoint.planning.strides import Array, as_bytes, dense_strides, distance, span, split, view

if TYPE_CHECKING:
    from paddle_ucx.checkpoint.formats.tensor_file import TensorFile

# Large enough to hide the cost of a call; small enough to spread evenly and to stop between.
READ_BYTES = 4 << 20
# A range with gaps is mostly mapped, not copied, and each mapping costs more than a call.
SPARSE_BYTES = 16 << 20
# Reading through a gap this wide costs more than another call.
_SKIPPED_GAP_BYTES, _SKIPPED_REMOTE_GAP_BYTES = 64 << 10, 2 << 20
# Dequantizing makes several float32 arrays for each stored byte.
_QUANTIZED_EXPANSION = 8
_MAX_BUFFERS = 1024  # that one call takes

STORED_DTYPES = {code: np.dtype(element.name) for code, element in ELEMENT_TYPES.items() if element.name}


class Piece(NamedTuple):
    """A box of a file's tensor, and the memory to put it in. Both have the axes of the file's tensor."""

    key: str
    chunk: StoredChunk
    origin: Shape
    target: Array

    @property
    def stored_strides(self) -> Shape:
        return dense_strides(self.chunk.stored_shape, STORED_DTYPES[self.chunk.dtype].itemsize)

    @property
    def offset(self) -> int:
        return self.chunk.byte_offset + distance(self.origin, self.stored_strides)


@dataclass(slots=True)
class Read:
    """One byte range of a file.

    Either it goes as it is into `buffers`, end to end, or `pieces` are picked out of it and converted.
    """

    file: TensorFile
    offset: int
    size: int
    wanted: int  # bytes of the range that are used
    buffers: list[Array]
    pieces: list[Piece]

    @property
    def has_gaps(self) -> bool:
        return self.wanted < self.size


def pieces_of(items: Iterable[ReadItem], target: Array, origin: Shape | None = None) -> Iterator[Piece]:
    """The pieces that fill `target`: the rank's whole tensor, or its box at `origin`."""
    for item in items:
        chunk = item.chunk
        if origin is None and not chunk.encoding and item.box.shape == chunk.box.shape == target.shape:
            yield Piece(item.key, chunk, item.local_offset, target)
            continue
        zeros = (0,) * target.ndim
        window = Box(origin or zeros, target.shape)
        if local := Box(item.local_offset, item.box.shape).intersection(window):
            filled = view(target, local.moved(window.offset, zeros))
            start = local.moved(item.local_offset, item.box.offset).moved(chunk.box.offset, zeros).offset
            if encoding := chunk.encoding:
                start = tuple(map(add, encoding.stored_offset, encoding.in_stored_order(start)))
                filled = filled.transpose(encoding.in_stored_order(tuple(range(target.ndim))))
            yield Piece(item.key, chunk, start, filled)


def plan_reads(
    pieces: Iterable[Piece], limit: int = READ_BYTES, sparse_limit: int = SPARSE_BYTES
) -> list[Read]:
    """Reads in file order: large pieces are cut, and small neighbours merged.

    A read spans at most `limit` bytes, or `sparse_limit` if only some are wanted and they may be mapped.
    """

    def sparse_in(file: TensorFile) -> int:
        return limit if file.checksums else sparse_limit

    by_file: dict[TensorFile, list[Read]] = defaultdict(list)
    for piece in pieces:
        if piece.target.size:
            by_file[piece.chunk.file].extend(_reads_for(piece, limit, sparse_in(piece.chunk.file)))
    return [read for file, reads in by_file.items() for read in _merged(reads, limit, sparse_in(file))]


def _reads_for(piece: Piece, limit: int, sparse_limit: int) -> Iterable[Read]:
    _, chunk, _, target = piece
    is_plain = not chunk.encoding and target.dtype == STORED_DTYPES[chunk.dtype]
    if is_plain and target.shape == chunk.box.shape and target.flags.c_contiguous:
        return _direct_reads(chunk.file, chunk.byte_offset, target, limit)
    return _reads_of_box(piece, limit, sparse_limit)


def _reads_of_box(piece: Piece, limit: int, sparse_limit: int) -> Iterator[Read]:
    key, chunk, origin, target = piece
    dtype = STORED_DTYPES[chunk.dtype]
    verbatim = target.dtype == dtype and not chunk.quantization
    strides = piece.stored_strides
    if verbatim and _is_one_run(target, strides):
        yield from _direct_reads(chunk.file, piece.offset, target, limit)
        return
    if chunk.quantization:
        span_limit = max(1, limit // _QUANTIZED_EXPANSION)
    elif span(target.shape, strides, dtype.itemsize) > target.size * dtype.itemsize:
        span_limit = sparse_limit
    else:
        span_limit = limit
    gap = _SKIPPED_REMOTE_GAP_BYTES if chunk.file.is_remote else _SKIPPED_GAP_BYTES
    span_limit = _short_of_wide_gaps(target.shape, strides, dtype.itemsize, span_limit, gap)
    for box in split(target.shape, strides, dtype.itemsize, span_limit):
        part = Piece(key, chunk, tuple(map(add, origin, box.offset)), view(target, box))
        offset = chunk.byte_offset + distance(part.origin, strides)
        if verbatim and _is_one_run(part.target, strides):
            yield from _direct_reads(chunk.file, offset, part.target, limit)
        else:
            size = span(part.target.shape, strides, dtype.itemsize)
            yield Read(chunk.file, offset, size, part.target.size * dtype.itemsize, [], [part])


def _is_one_run(target: Array, stored_strides: Shape) -> bool:
    """Whether the box has no gaps, in the file or in memory."""
    return target.flags.c_contiguous and span(target.shape, stored_strides, target.itemsize) == target.nbytes


def _direct_reads(file: TensorFile, offset: int, target: Array, limit: int) -> list[Read]:
    flat, size = as_bytes(target), target.nbytes
    if offset % limit + size <= limit:
        return [Read(file, offset, size, size, [flat], [])]
    # Cut at round offsets of the file, so that no two reads share the bytes of one checksum.
    reads = []
    for edge in range(-(offset % limit), size, limit):
        start = max(edge, 0)
        buffer = flat[start : edge + limit]
        reads.append(Read(file, offset + start, len(buffer), len(buffer), [buffer], []))
    return reads


def joined(reads: list[Read], limit: int) -> list[Read]:
    """With a remote file's adjacent direct reads as one, up to `limit` bytes, since each is a request."""
    result: list[Read] = []
    for read in reads:
        last = result[-1] if result and read.file.is_remote and read.buffers else None
        is_adjacent = last and last.file is read.file and last.offset + last.size == read.offset
        if last and is_adjacent and last.buffers and (size := last.size + read.size) <= limit:
            result[-1] = Read(
                read.file, last.offset, size, last.wanted + read.wanted, last.buffers + read.buffers, []
            )
        else:
            result.append(read)
    return result


def _short_of_wide_gaps(shape: Shape, strides: Shape, itemsize: int, limit: int, gap: int) -> int:
    """Lower the limit so that no read reaches across a wide gap."""
    for axis in reversed(range(len(shape))):
        inner = span(shape[axis + 1 :], strides[axis + 1 :], itemsize)
        if shape[axis] > 1 and strides[axis] - inner >= gap:
            return min(limit, inner)
    return limit


def _merged(reads: list[Read], limit: int, sparse_limit: int) -> Iterator[Read]:
    current, *rest = sorted(reads, key=attrgetter("offset"))
    for read in rest:
        end = current.offset + current.size
        size = max(end, read.offset + read.size) - current.offset
        if read.buffers:
            joins = read.offset == end and 0 < len(current.buffers) < _MAX_BUFFERS and read.offset % limit > 0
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
