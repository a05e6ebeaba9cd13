"""What a rank wants of a checkpoint: which keys, and which slice of each tensor."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from math import prod
from numbers import Integral
from typing import NamedTuple

from paddle_ucx.checkpoint import layout
from paddle_ucx.checkpoint.boxes import Array, Shape
from paddle_ucx.checkpoint.header import StoredTensor
from paddle_ucx.checkpoint.index import Part
from paddle_ucx.checkpoint.plan import Piece
from paddle_ucx.checkpoint.quantised import is_step_count
from paddle_ucx.errors import CheckpointError, some_of

KeyFilter = str | Iterable[str] | Callable[[str], bool]

_MAX_PADDLE_DIMENSIONS = 9
_MAX_ELEMENTS = 2**59


@dataclass(frozen=True)
class Slice:
    """The share of a tensor that rank `rank` of `ranks` holds, along `axis` of the loaded tensor.

    `fused` describes tensors that lie end to end on that axis and are each shared out on their own:
    their number if they are equally wide, else their widths or the ratio of their widths.
    """

    axis: int
    rank: int
    ranks: int
    fused: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        widths = tuple(self.fused) if isinstance(self.fused, Iterable) else (self.fused,)
        whole = all(isinstance(number, Integral) for number in (self.axis, self.rank, self.ranks, *widths))
        if not (whole and 0 <= self.rank < self.ranks and widths and min(widths) > 0):
            raise CheckpointError(
                self, "this is no slice", "Give integers, with 0 <= rank < ranks and fused above zero"
            )
        if isinstance(self.fused, Iterable):
            object.__setattr__(self, "fused", widths)

    @classmethod
    def row(cls, rank: int, ranks: int, fused: int | Sequence[int] = 1) -> Slice:
        """Along the first axis: row-parallel weights and vocabulary-parallel embeddings."""
        return cls(0, rank, ranks, fused)

    @classmethod
    def column(cls, rank: int, ranks: int, fused: int | Sequence[int] = 1) -> Slice:
        """Along the last axis: column-parallel weights and their biases."""
        return cls(-1, rank, ranks, fused)

    def ranges(self, key: str, shape: Shape) -> tuple[range, ...]:
        if not -len(shape) <= self.axis < len(shape):
            raise CheckpointError(
                key, f"its shape {list(shape)} has no axis {self.axis}", "Leave it out of slices="
            )
        size = shape[self.axis]
        ratio = self.fused if isinstance(self.fused, Sequence) else (1,) * self.fused
        shares = sum(ratio) * self.ranks
        ranges, start = [], 0
        for weight in ratio:
            width, remainder = divmod(size * weight, shares)
            if remainder:
                raise CheckpointError(
                    key,
                    f"its shape {list(shape)} does not divide evenly for {self}",
                    "Correct the slice, or leave the key out of slices= if every rank holds all of it",
                )
            ranges.append(range(start + self.rank * width, start + (self.rank + 1) * width))
            start += width * self.ranks
        return tuple(ranges)


class Selection(NamedTuple):
    """How a stored tensor becomes a loaded one: transposed first, then sliced."""

    tensor: StoredTensor
    shape: Shape  # as loaded
    transposed: bool = False
    axis: int = 0
    ranges: tuple[range, ...] | None = None

    @property
    def stored_bytes(self) -> int:
        return self.tensor.nbytes and self.tensor.nbytes * prod(self.shape) // prod(self.tensor.shape)

    def pieces(self, target: Array, origin: Shape | None = None) -> list[Piece]:
        """The pieces that fill `target`: the whole loaded tensor, or its box at `origin`."""
        origin = origin or (0,) * len(self.shape)
        if self.ranges is None:
            return self._pieces(origin, target)
        axis, pieces = self.axis, []
        position = -origin[axis]
        for wanted in self.ranges:
            start, stop = max(position, 0), min(position + len(wanted), target.shape[axis])
            if start < stop:
                source = (*origin[:axis], wanted.start + start - position, *origin[axis + 1 :])
                pieces += self._pieces(source, target[(slice(None),) * axis + (slice(start, stop),)])
            position += len(wanted)
        return pieces

    def _pieces(self, origin: Shape, target: Array) -> list[Piece]:
        if self.transposed:
            origin, target = origin[::-1], target.T
        if self.tensor.blocks:
            return [Piece(*fields) for fields in layout.stored_boxes(self.tensor, origin, target)]
        return [Piece(self.tensor, origin, target)]


def select(tensor: StoredTensor, share: Slice | None = None, transposed: bool = False) -> Selection:
    key, shape = tensor.key, tensor.shape
    oversized = not tensor.nbytes and prod(filter(None, shape)) > _MAX_ELEMENTS
    if tensor.loaded_dtype is None or len(shape) > _MAX_PADDLE_DIMENSIONS or oversized:
        raise CheckpointError(
            key, f"Paddle has no tensors like {tensor.dtype} {list(shape)}", "Leave it out with keys="
        )
    if transposed:
        if len(shape) != 2:
            raise CheckpointError(key, f"its shape {list(shape)} is no matrix", "Leave it out of transpose=")
        shape = shape[::-1]
    if share is None:
        return Selection(tensor, shape, transposed)
    ranges = share.ranges(key, shape)
    axis = share.axis % len(shape)
    return Selection(
        tensor, (*shape[:axis], sum(map(len, ranges)), *shape[axis + 1 :]), transposed, axis, ranges
    )


def matching(wanted: KeyFilter, keys: Collection[str], argument: str) -> set[str]:
    """The keys that a filter takes. A name or pattern that takes none is an error: it is a typo."""
    if callable(wanted):
        return set(filter(wanted, keys))
    patterns = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    return {key for pattern in patterns for key in _expand(pattern, keys, argument)}


def taken_keys(wanted: KeyFilter, keys: Collection[str]) -> set[str]:
    """For the argument `keys`, which must take some."""
    if taken := matching(wanted, keys, "keys"):
        return taken
    raise CheckpointError(
        "keys",
        f"it takes none of {some_of(sorted(keys))}",
        "Correct it. If this rank needs no tensor, leave the call out",
    )


def slices_by_key(slices: Mapping[str, Slice] | None, part: Part) -> dict[str, Slice]:
    """Resolve patterns to keys. An exact name outranks a pattern."""
    if slices is None:
        return {}
    if not isinstance(slices, Mapping) or not all(isinstance(share, Slice) for share in slices.values()):
        raise CheckpointError("slices", "it is not a dict of Slice values", "Map key patterns to ucx.Slice")
    if part.name != "optimizer":
        return _resolve(slices, part.tensors)
    # A parameter's slice applies to its moments, so that one table serves every part.
    parameter_of = {key: key.partition("/")[0] for key in part.tensors if not is_step_count(key)}
    of_states = {pattern: share for pattern, share in slices.items() if "/" in str(pattern)}
    of_parameters = {pattern: share for pattern, share in slices.items() if pattern not in of_states}
    resolved = _resolve(of_parameters, set(parameter_of.values()))
    inherited = {key: resolved[name] for key, name in parameter_of.items() if name in resolved}
    return inherited | _resolve(of_states, parameter_of)


def _resolve(slices: Mapping[str, Slice], names: Collection[str]) -> dict[str, Slice]:
    resolved: dict[str, Slice] = {}
    for pattern, share in slices.items():
        for name in _expand(pattern, names, "slices"):
            chosen = slices.get(name, share)
            if resolved.setdefault(name, chosen) != chosen:
                raise CheckpointError(
                    name, f"patterns give it both {resolved[name]} and {share}", "Make them match apart"
                )
    return resolved


def _expand(pattern: object, keys: Collection[str], argument: str) -> list[str]:
    if not isinstance(pattern, str):
        raise CheckpointError(argument, f"{pattern!r} is not a key", "Give names or patterns as strings")
    if pattern in keys:
        return [pattern]
    # Brackets occur in real keys, so only * and ? are wild.
    found = list(filter(re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match, keys))
    if not found:
        near = get_close_matches(pattern, list(islice(keys, 2000)), n=1)
        remedy = (
            f"The nearest key is {near[0]!r}" if near else "List the keys with `paddle-ucx inspect --tensors`"
        )
        raise CheckpointError(argument, f"{pattern!r} matches no key", remedy)
    return found
