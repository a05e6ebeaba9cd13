"""Cuts of a V that spread some load evenly over the ranks.

A rank holds two stages, so the ranks after it are left with an inner range of the layers. A cut is a chain of
such ranges, each inside the last, and is built from the outside in.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

Boundaries = tuple[int, ...]
# Of a rank and its stages' layers: from the second argument to the third, and from the fourth to the fifth.
Load = Callable[[int, int, int, int, int], float]

_BEAM = 16  # the partial cuts that are kept after each rank
_PRECISION = 0.002


class Nesting:
    """Which inner ranges can be left to further ranks without parting layers that share a weight."""

    def __init__(self, layers: int, together: Sequence[Sequence[int]]) -> None:
        self.layers = layers
        groups = [group for group in map(set, together) if len(group) > 1 and group != {0, layers - 1}]
        self._most_ranks = _most_ranks(layers, groups) if groups else None

    def most_ranks(self, start: int, end: int) -> int:
        """How many ranks can share that range. None can if it parts a group."""
        return self._most_ranks[start][end] if self._most_ranks else (end - start) // 2

    def allows(self, boundaries: Boundaries) -> bool:
        return all(
            self.most_ranks(boundaries[rank], boundaries[~rank]) for rank in range(len(boundaries) // 2)
        )


def _most_ranks(layers: int, groups: list[set[int]]) -> list[list[int]]:
    groups_of_layer: list[list[int]] = [[] for _ in range(layers)]
    for index, group in enumerate(groups):
        for layer in group:
            groups_of_layer[layer].append(index)
    most = [[0] * (layers + 1) for _ in range(layers + 1)]
    inner = [0] * (layers + 1)  # by end: the most in any range that starts later and ends no later
    for start in reversed(range(layers)):
        seen, parted, row, best = [0] * len(groups), 0, most[start], inner.copy()
        for end in range(start + 1, layers + 1):
            for index in groups_of_layer[end - 1]:
                seen[index] += 1
                parted += (seen[index] == 1) - (seen[index] == len(groups[index]))
            if not parted and end - start >= 2:
                row[end] = 1 + inner[end - 1]
            best[end] = max(best[end], best[end - 1], row[end])
        inner = best
    return most


class _Partial(NamedTuple):
    """The boundaries of the outer ranks, from each end of the model."""

    skew: float  # how much each rank's two stages differ
    starts: Boundaries
    ends: Boundaries


def balanced_cut(
    nesting: Nesting, ranks: int, load: Load, is_allowed: Load | None = None
) -> Boundaries | None:
    """A cut whose greatest load is least, or near it. No load may fall when a stage gets more layers."""

    def within(most: float) -> Boundaries | None:
        def fits(*stages: int) -> bool:
            return load(*stages) <= most and (not is_allowed or bool(is_allowed(*stages)))

        return _cut_that_fits(nesting, ranks, load, fits)

    best, too_little, most = None, 0.0, load(0, 0, 0, 0, nesting.layers) / ranks or inf
    while best is None or most - too_little > _PRECISION * most:
        if cut := within(most):
            best = cut
        elif most == inf:
            return None
        else:
            too_little = most
        if best:
            most = (too_little + max(load(rank, *stages_of(best, rank)) for rank in range(ranks))) / 2
        else:
            most = inf if most > load(0, 0, 0, 0, nesting.layers) else 1.5 * most
    return best


def stages_of(boundaries: Boundaries, rank: int) -> tuple[int, int, int, int]:
    """Where the rank's first stage starts and ends, and its second."""
    return boundaries[rank], boundaries[rank + 1], boundaries[~rank - 1], boundaries[~rank]


def _cut_that_fits(nesting: Nesting, ranks: int, load: Load, fits: Load) -> Boundaries | None:
    def extended(partial: _Partial, rank: int, start: int, end: int) -> _Partial:
        first, last = partial.starts[-1], partial.ends[0]
        skew = (load(rank, first, start, end, end) - load(rank, start, start, end, last)) ** 2
        return _Partial(partial.skew + skew, (*partial.starts, start), (end, *partial.ends))

    partials = [_Partial(0, (0,), (nesting.layers,))]
    for rank in range(ranks - 1):
        remaining = ranks - 1 - rank
        by_start: dict[int, _Partial] = {}  # the one that leaves the fewest layers
        for partial in partials:
            first, last = partial.starts[-1], partial.ends[0]
            end = last
            # From the longest first stage to the shortest, the second stage can only grow.
            for start in range(_farthest_start(fits, rank, first, last, 2 * remaining), first, -1):
                while end - 1 - start >= 2 * remaining and fits(rank, first, start, end - 1, last):
                    end -= 1
                usable = next(
                    (at for at in range(end, last) if nesting.most_ranks(start, at) >= remaining), 0
                )
                known = by_start.get(start)
                if usable and (not known or usable <= known.ends[0]):
                    new = extended(partial, rank, start, usable)
                    by_start[start] = new if not known or usable < known.ends[0] else min(known, new)
        partials = sorted(by_start.values())[:_BEAM]
    complete = [
        extended(partial, ranks - 1, middle, middle)
        for partial in partials
        for middle in range(partial.starts[-1] + 1, partial.ends[0])
        if fits(ranks - 1, partial.starts[-1], middle, middle, partial.ends[0])
    ]
    best = min(complete, default=None)
    return best and best.starts + best.ends[1:]


def _farthest_start(fits: Load, rank: int, first: int, last: int, reserved: int) -> int:
    """Of the inner range, if the rank's second stage has one layer."""
    start = first
    while start + 1 + reserved < last and fits(rank, first, start + 1, last - 1, last):
        start += 1
    return start
