"""The arguments by which a caller picks tensors: patterns of keys, and this rank's slice of each."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from numbers import Integral

from paddle_ucx.checkpoint.metadata import Shape
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.errors import CheckpointError, some_of

KeyFilter = str | Iterable[str] | Callable[[str], bool]

MASTER_SUFFIX = ".w_0"  # of a master weight's key in a flex_checkpoint
# After a parameter's name, a flex_checkpoint has a dot and a .pdopt file an underscore.
_STATE_SUFFIX = re.compile(
    r"(?:_fp32_master_\d+)?[._](moment[12]?|moment2_max|beta[12]_pow_acc|velocity)_\d+$"
)


@dataclass(frozen=True)
class Slice:
    """The shard of a tensor that rank `rank` of `ranks` holds, along `axis` of the loaded tensor.

    `fused` describes tensors that lie end to end on that axis and are each sharded on their own:
    their number if they are equally wide, else their widths or the ratio of their widths.
    `sizes` has each rank's size along the axis, if they differ.
    """

    axis: int
    rank: int
    ranks: int
    fused: int | Sequence[int] = 1
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        widths = tuple(self.fused) if isinstance(self.fused, Iterable) else (self.fused,)
        are_integers = all(
            isinstance(number, Integral) for number in (self.axis, self.rank, self.ranks, *widths)
        )
        if not (are_integers and 0 <= self.rank < self.ranks and widths and min(widths) > 0):
            raise CheckpointError(
                self, "this is no slice", "Give integers, with 0 <= rank < ranks and fused above zero"
            )
        if self.sizes is not None:
            sizes = tuple(self.sizes) if isinstance(self.sizes, Iterable) else ()
            are_sizes = all(isinstance(size, Integral) and int(size) >= 0 for size in sizes)
            if not (are_sizes and len(sizes) == self.ranks and any(sizes)):
                raise CheckpointError(self, "this is no slice", "Give sizes= one integer for each rank")
            object.__setattr__(self, "sizes", tuple(map(int, sizes)))
        # NumPy's integers would reach the manifest, which is JSON.
        for name in "axis", "rank", "ranks":
            object.__setattr__(self, name, int(getattr(self, name)))
        plain = tuple(map(int, widths))
        object.__setattr__(self, "fused", plain if isinstance(self.fused, Iterable) else plain[0])

    @classmethod
    def row(cls, rank: int, ranks: int, fused: int | Sequence[int] = 1) -> Slice:
        """Along the first axis: row-parallel weights and vocabulary-parallel embeddings."""
        return cls(0, rank, ranks, fused)

    @classmethod
    def column(cls, rank: int, ranks: int, fused: int | Sequence[int] = 1) -> Slice:
        """Along the last axis: column-parallel weights and their biases."""
        return cls(-1, rank, ranks, fused)

    def geometry(self, key: str, shape: Shape) -> Geometry:
        """Of this rank's shard of a global tensor. It has one box for each of the fused tensors."""
        if not -len(shape) <= self.axis < len(shape):
            raise CheckpointError(
                key, f"its shape {list(shape)} has no axis {self.axis}", "Leave it out of slices="
            )
        axis, sizes = self.axis % len(shape), self.sizes or (1,) * self.ranks
        before, total = sum(sizes[: self.rank]), sum(sizes)
        ranges, start = [], 0
        for weight in self.ratio:
            unit, remainder = divmod(shape[axis] * weight, sum(self.ratio) * total)
            if remainder:
                raise CheckpointError(
                    key,
                    f"its shape {list(shape)} does not divide evenly for {self}",
                    "Correct the slice, give it sizes=, or leave the key out of slices= if every rank holds "
                    "all of it",
                )
            ranges.append((start + unit * before, unit * sizes[self.rank]))
            start += unit * total
        return Geometry.of_ranges(
            shape, [ranges if index == axis else [(0, size)] for index, size in enumerate(shape)]
        )

    @property
    def ratio(self) -> tuple[int, ...]:
        """Of the fused tensors' widths."""
        return tuple(self.fused) if isinstance(self.fused, Sequence) else (1,) * self.fused

    def global_shape(self, local: Shape) -> Shape:
        if not -len(local) <= self.axis < len(local):
            return local  # which `geometry` refuses
        sizes = self.sizes or (1,) * self.ranks
        size = local[self.axis] * sum(sizes) // sizes[self.rank] if sizes[self.rank] else sum(sizes)
        return _with_value(local, self.axis % len(local), size)


def _with_value(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def parameter_of(key: str) -> str:
    """The parameter's name in the key of an optimizer's tensor, as any format spells that."""
    if "/" in key:
        return key.partition("/")[0]
    return key[: match.start()] if (match := _STATE_SUFFIX.search(key)) else key


def is_step_count(key: str) -> bool:
    """Adam's powers of beta: one number for each parameter, which is never quantized, sliced or cast."""
    return "_pow_acc" in key and "_pow_acc" in key[len(parameter_of(key)) :]


def is_second_moment(key: str) -> bool:
    return "moment2" in key and "moment2" in key[len(parameter_of(key)) :]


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


def slices_by_key(slices: Mapping[str, Slice] | None, part: str, keys: Collection[str]) -> dict[str, Slice]:
    """Resolve patterns to keys. An exact name outranks a pattern."""
    if slices is None:
        return {}
    if not isinstance(slices, Mapping) or not all(isinstance(shard, Slice) for shard in slices.values()):
        raise CheckpointError("slices", "it is not a dict of Slice values", "Map key patterns to ucx.Slice")
    if part == "optimizer":
        parameters = {key: parameter_of(key) for key in keys if not is_step_count(key)}
    elif part == "master_weights" and all(key.endswith(MASTER_SUFFIX) for key in keys):
        parameters = {key: key.removesuffix(MASTER_SUFFIX) for key in keys}
    else:
        return _resolve(slices, keys)
    # A parameter's slice applies to its moments, so that one table serves every part.
    names = set(parameters.values())
    of_states = {
        pattern: shard
        for pattern, shard in slices.items()
        if isinstance(pattern, str)
        if "/" in pattern or (not _matches(pattern, names) and _matches(pattern, parameters))
    }
    resolved = _resolve({pattern: slices[pattern] for pattern in slices if pattern not in of_states}, names)
    inherited = {key: resolved[name] for key, name in parameters.items() if name in resolved}
    return inherited | _resolve(of_states, parameters)


def matching_any(slices: Mapping[str, Slice], keys: Collection[str]) -> dict[str, Slice]:
    """Without the patterns that match none of the keys, as those for other pipeline stages do."""
    return {
        pattern: shard
        for pattern, shard in slices.items()
        if not isinstance(pattern, str) or _matches(pattern, keys)
    }


def _resolve(slices: Mapping[str, Slice], names: Collection[str]) -> dict[str, Slice]:
    resolved: dict[str, Slice] = {}
    for pattern, shard in slices.items():
        for name in _expand(pattern, names, "slices"):
            chosen = slices.get(name, shard)
            if resolved.setdefault(name, chosen) != chosen:
                raise CheckpointError(
                    name, f"patterns give it both {resolved[name]} and {shard}", "Make them match apart"
                )
    return resolved


def _expand(pattern: object, keys: Collection[str], argument: str) -> list[str]:
    if not isinstance(pattern, str):
        raise CheckpointError(argument, f"{pattern!r} is not a key", "Give names or patterns as strings")
    if not (matches := _matches(pattern, keys)):
        near = get_close_matches(pattern, list(islice(keys, 2000)), n=1)
        remedy = (
            f"The nearest key is {near[0]!r}" if near else "List the keys with `paddle-ucx inspect --tensors`"
        )
        raise CheckpointError(argument, f"{pattern!r} matches no key", remedy)
    return matches


def _matches(pattern: str, keys: Collection[str]) -> list[str]:
    if pattern in keys:
        return [pattern]
    # Brackets occur in real keys, so only * and ? are wild.
    return list(filter(re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match, keys))
