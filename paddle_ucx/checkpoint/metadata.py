"""What a checkpoint holds, in the terms that every format and both planners share.

A global tensor is the tensor as one process would hold it. Ranks hold shards of it, and files hold chunks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from math import prod
from operator import add, sub
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.errors import UnmergeableError, some_of

if TYPE_CHECKING:
    from paddle_ucx.checkpoint.formats.tensor_file import TensorFile

Shape = tuple[int, ...]

MAX_PADDLE_DIMENSIONS = 9
_CODES = "I8", "U8"  # the dtypes of quantized values


@dataclass(frozen=True, slots=True)
class Box:
    """A block of a tensor."""

    offset: Shape
    shape: Shape

    @staticmethod
    @lru_cache(maxsize=1024)  # a model has many tensors of few shapes
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @property
    def end(self) -> Shape:
        return tuple(map(add, self.offset, self.shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offset, self.end))

    def intersection(self, other: Box) -> Box | None:
        offset = tuple(map(max, self.offset, other.offset))
        shape = tuple(map(sub, map(min, self.end, other.end), offset))
        return Box(offset, shape) if min(shape, default=1) > 0 else None

    def moved(self, source: Shape, target: Shape) -> Box:
        """The same block, in coordinates that have the point `source` at `target`."""
        return Box(tuple(map(add, map(sub, self.offset, source), target)), self.shape)

    def is_inside(self, shape: Shape) -> bool:
        """Also checks the types, since boxes come from files."""
        return len(shape) == len(self.offset) == len(self.shape) and all(
            type(start) is type(size) is type(limit) is int and start >= 0 and 0 <= size <= limit - start
            for limit, start, size in zip(shape, self.offset, self.shape, strict=True)
        )

    def transposed(self) -> Box:
        return Box(self.offset[::-1], self.shape[::-1])


def boxes_of_range(shape: Shape, start: int, stop: int) -> list[Box]:
    """The elements from `start` to `stop` of a flattened tensor, as boxes that follow each other in memory.

    There are at most two for each axis.
    """
    if start >= stop or not shape:
        return [Box((), ())] if start < stop else []
    inner = shape[1:]
    row = prod(inner)
    first, last = -(-start // row), stop // row  # the rows that lie wholly within the range

    def within(index: int, begin: int, end: int) -> list[Box]:
        boxes = boxes_of_range(inner, begin - index * row, end - index * row)
        return [Box((index, *box.offset), (1, *box.shape)) for box in boxes]

    if first > last:
        return within(last, start, stop)
    rows = [Box((first, *(0,) * len(inner)), (last - first, *inner))] if last > first else []
    return [*within(first - 1, start, first * row), *rows, *within(last, last * row, stop)]


def covers(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Whether the boxes hold each element of the shape exactly once. The time is linear in their number."""
    if len(shape) > MAX_PADDLE_DIMENSIONS:
        return False
    # How often an element is covered is the sum of these signed corners before it.
    corners: Counter[Shape] = Counter()
    for box in boxes:
        if not box.is_inside(shape):
            return False
        edges = [
            [(start, 1), *([(end, -1)] if end < limit else [])]
            for start, end, limit in zip(box.offset, box.end, shape, strict=True)
        ]
        for corner in product(*edges) if box.size else ():
            corners[tuple(index for index, _ in corner)] += prod(sign for _, sign in corner)
    remaining = {corner: count for corner, count in corners.items() if count}
    return remaining == ({(0,) * len(shape): 1} if prod(shape) else {})


@dataclass(frozen=True, slots=True)
class FlatBlock:
    """Consecutive elements of a flat tensor, taken as a tensor of this shape."""

    start: int
    shape: Shape


@dataclass(frozen=True, slots=True)
class ShardSpec:
    """One box of a global tensor that a rank holds. A fused weight is several, in one local tensor."""

    global_shape: Shape
    box: Box
    local_offset: Shape  # where the box starts in the rank's tensor, or in `block` of it
    block: FlatBlock | None = None  # if the rank's tensor is a flat range

    @staticmethod
    @lru_cache(maxsize=1024)
    def whole(shape: Shape) -> ShardSpec:
        box = Box.whole(shape)
        return ShardSpec(shape, box, box.offset)

    @property
    def is_whole(self) -> bool:
        return self.box.shape == self.global_shape and not self.block


@dataclass(frozen=True, slots=True)
class Quantization:
    """The coding of one of Adam's moments in 8 bits (O1) or 4 (O2)."""

    stage: Literal["O1", "O2"]
    moment: int  # 1 or 2
    scales: tuple[StoredChunk, ...]


@dataclass(frozen=True, slots=True)
class Encoding:
    """The way in which a file's tensor holds a chunk, if it is not simply that chunk in row-major order."""

    stored_shape: Shape
    stored_offset: Shape  # where the chunk starts in the file's tensor
    axes: Shape  # for each axis of the chunk, the stored tensor's: (1, 0) is transposed, or Fortran order
    quantization: Quantization | None = None

    @classmethod
    def plain(cls, shape: Shape) -> Encoding:
        return cls(shape, (0,) * len(shape), tuple(range(len(shape))))

    def in_stored_order(self, values: Shape) -> Shape:
        return tuple(values[self.axes.index(axis)] for axis in range(len(values)))

    def fits(self, shape: Shape) -> bool:
        """Whether a chunk of this shape lies within the file's tensor."""
        return (
            all(type(axis) is int for axis in self.axes)
            and sorted(self.axes) == list(range(len(shape)))
            and Box(self.stored_offset, self.in_stored_order(shape)).is_inside(self.stored_shape)
        )


@dataclass(frozen=True, slots=True)
class StoredChunk:
    """A box of a global tensor, and the bytes of a file that hold it."""

    box: Box
    file: TensorFile
    byte_offset: int  # of the file's tensor, from the start of the file
    dtype: str  # as in safetensors, with BF16 for a U16 that means bfloat16
    encoding: Encoding | None = None

    @property
    def stored_shape(self) -> Shape:
        return self.encoding.stored_shape if self.encoding else self.box.shape

    @property
    def quantization(self) -> Quantization | None:
        return self.encoding.quantization if self.encoding else None

    def transposed(self) -> StoredChunk:
        encoding = self.encoding or Encoding.plain(self.box.shape)
        return replace(self, box=self.box.transposed(), encoding=replace(encoding, axes=encoding.axes[::-1]))


class ChunkIndex(Protocol):
    """The chunks of a tensor that lies in many files, of which only the needed ones are opened."""

    def overlapping(self, box: Box) -> Sequence[StoredChunk]: ...


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A global tensor in a checkpoint."""

    key: str
    shape: Shape
    dtype: str  # as in `StoredChunk`
    stored_dtype: str  # as the header spells it
    path: Path  # the file or folder that errors name
    format: str | None  # the framework whose conventions its file declares
    chunks: tuple[StoredChunk, ...] | ChunkIndex
    is_transposed: bool = False  # then `shape` is the reverse of the shape that `chunks` cover
    is_fused: bool = False  # whether each rank that saved it held several boxes of it
    shard_count: int = 1  # in a flex_checkpoint, whose fused weights lie in an order that depends on it
    column_blocks: int = 1  # the equal blocks into which those shards cut its last axis

    @property
    def quantization(self) -> Quantization | None:
        return (
            self.chunks[0].quantization if self.dtype in _CODES and isinstance(self.chunks, tuple) else None
        )

    @property
    def only_chunk(self) -> StoredChunk:
        """Of a tensor that comes from a file's header."""
        [chunk] = self.chunks_in(Box.whole(self.shape))
        return chunk

    @property
    def loaded_dtype(self) -> str | None:
        """NumPy's name for it. None if no tensor of Paddle's can hold it."""
        return "float32" if self.quantization else ELEMENT_TYPES[self.dtype].name

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ELEMENT_TYPES[self.dtype].bits // 8

    @property
    def may_be_bfloat16(self) -> bool:
        """Whether its file does not say which of the two meanings its U16 has."""
        return self.dtype == "U16" and self.format is None

    def read_as(self, dtype: str | None) -> StoredTensor:
        """Where the file leaves the meaning of U16 open, a reader that wants bfloat16 settles it."""
        if dtype != "bfloat16" or not self.may_be_bfloat16:
            return self
        chunks = self.chunks_in(Box.whole(self.shape))
        return replace(
            self,
            dtype="BF16",
            chunks=tuple(replace(chunk, dtype="BF16") for chunk in chunks),
            is_transposed=False,
        )

    def transposed(self) -> StoredTensor:
        return replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def chunks_in(self, box: Box) -> Sequence[StoredChunk]:
        """At least those that overlap the box. This may read the headers of their files."""
        if self.is_transposed:
            return [chunk.transposed() for chunk in self.transposed().chunks_in(box.transposed())]
        return self.chunks if isinstance(self.chunks, tuple) else self.chunks.overlapping(box)

    def chunks_moved(self, box: Box, origin: Shape) -> Iterator[StoredChunk]:
        """Those of exactly this box, as chunks of another tensor that has it at `origin`."""
        for chunk in self.chunks_in(box):
            if common := chunk.box.intersection(box):
                encoding = chunk.encoding or Encoding.plain(chunk.box.shape)
                skipped = encoding.in_stored_order(tuple(map(sub, common.offset, chunk.box.offset)))
                encoding = replace(encoding, stored_offset=tuple(map(add, encoding.stored_offset, skipped)))
                yield replace(chunk, box=common.moved(box.offset, origin), encoding=encoding)


@dataclass(frozen=True, slots=True)
class SavedShard:
    """The tensor that this rank held at the save."""

    tensor: StoredTensor
    specs: tuple[ShardSpec, ...] | None  # None if there is no global tensor, or it has another rank's values


@dataclass(frozen=True)
class CheckpointMetadata:
    """The tensors of one part of a checkpoint, such as its model or its optimizer. Each format gives one."""

    name: str
    path: Path
    files: Sequence[TensorFile]  # those whose headers have been read
    tensors: Mapping[str, StoredTensor]
    warnings: Sequence[str] = ()
    per_rank: Mapping[str, str] = field(default_factory=dict)  # the keys with no global tensor, and why
    is_local: bool = False  # whether `tensors` are one rank's shards, each as if it were whole
    announces_master_weights: bool = False
    second_copies: tuple[str, ...] = ()  # keys that a file holds, and that the index places in another
    saved_shards: Mapping[str, SavedShard] = field(default_factory=dict)  # at the saved layout only
    ties: Sequence[Sequence[str]] = ()  # for each tied weight of the saved job, all of its names
    outranking: frozenset[str] = frozenset()  # keys whose values count over those of a tied weight's others
    # As stored, the tensors that may be fused, and of which the reader may know better. See `formats.fused`.
    undeclared: Mapping[str, StoredTensor] = field(default_factory=dict)

    def with_keys(self, new_key: Callable[[str], str | None]) -> CheckpointMetadata:
        """None leaves a tensor out."""

        def renamed(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
            named = ((new_key(key), tensor) for key, tensor in tensors.items())
            return {name: replace(tensor, key=name) for name, tensor in named if name is not None}

        per_rank = {
            name: reason for key, reason in self.per_rank.items() if (name := new_key(key)) is not None
        }
        return replace(
            self, tensors=renamed(self.tensors), per_rank=per_rank, undeclared=renamed(self.undeclared)
        )

    def require_global(self, keys: Iterable[str]) -> None:
        if names := sorted(self.per_rank.keys() & keys):
            reason, is_declarable = self.per_rank[names[0]], self.undeclared.get(names[0])
            remedy = (
                "Declare them with slices=, as in ucx.Slice.column(0, 1, fused=2) for all of a fused weight"
                if is_declarable and is_declarable.shard_count > 1
                else "Resume at the saved parallel layout. If they are tensor-parallel shards or experts, "
                "save them again from there with slices="
            )
            raise UnmergeableError(
                self.path,
                f"the {self.name} tensors {some_of([key for key in names if self.per_rank[key] == reason])} "
                f"were saved for each rank apart, since {reason}",
                remedy,
            )
