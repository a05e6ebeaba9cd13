"""The lists of indices that a sampler shuffles in place, so that each epoch's order rests on the last."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from paddle_ucx.backend.protocols import Array

Packed = tuple[Array, Array]  # the indices, and the lengths of their buckets

_COMPARED = 64  # of the first indices, to notice a shuffle


@dataclass
class _Watched:
    """One list, or a list or a dict of buckets."""

    held: Any
    length: int
    head: list[int]
    origin: Packed  # as the epoch began
    now: Packed
    is_shuffled: bool = False

    @classmethod
    def of(cls, held: Any) -> "_Watched":
        return cls(held, len(held), _head(held), packed := _packed(held), packed)

    def update(self) -> None:
        if len(self.held) == self.length and (head := _head(self.held)) != self.head:
            self.head, self.now, self.is_shuffled = head, _packed(self.held), True


class ShuffledLists:
    """Those of a batch sampler, and of the sampler inside it."""

    def __init__(self, batch_sampler: object) -> None:
        self._holders = {"": batch_sampler, "sampler.": getattr(batch_sampler, "sampler", None)}
        self._watched: dict[str, _Watched] = {}

    def begin_epoch(self) -> None:
        for watched in self._current().values():
            watched.origin = watched.now

    def state(self) -> dict[str, dict[str, Packed]]:
        return {
            path: {"origin": watched.origin, "now": watched.now}
            for path, watched in self._current().items()
            if watched.is_shuffled
        }

    def restore(self, state: Mapping[str, Mapping[str, Packed]], moment: str) -> None:
        """A list that has other indices by now, as on another rank, stays as it is."""
        for path, watched in self._current().items() if state else ():
            if path in state and np.array_equal(np.sort(state[path][moment][0]), np.sort(watched.now[0])):
                _fill(watched.held, *state[path][moment])
                watched.head, watched.now, watched.is_shuffled = (
                    _head(watched.held),
                    state[path][moment],
                    True,
                )

    def _current(self) -> dict[str, _Watched]:
        """A list that the sampler has built anew carries nothing over."""
        known, self._watched = self._watched, {}
        for path, held in self._lists():
            with suppress(TypeError, ValueError, OverflowError):  # it holds more than indices
                watched = known[path] if path in known and known[path].held is held else _Watched.of(held)
                watched.update()
                self._watched[path] = watched
        return self._watched

    def _lists(self) -> Iterator[tuple[str, Any]]:
        for prefix, holder in self._holders.items():
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, list | dict | np.ndarray):
                    with suppress(TypeError, IndexError):
                        if isinstance(_head(value)[0], int | np.integer):
                            yield prefix + name, value


def _buckets(held: Any) -> Any:
    if isinstance(held, dict):
        return held.values()
    return held if isinstance(held[0], list | np.ndarray) else [held]


def _head(held: Any) -> list[int]:
    return list(islice(chain.from_iterable(_buckets(held)), _COMPARED))


def _packed(held: Any) -> Packed:
    buckets = _buckets(held)
    return np.fromiter(chain.from_iterable(buckets), np.int64), np.fromiter(map(len, buckets), np.int64)


def _fill(held: Any, indices: Array, lengths: Array) -> None:
    buckets = np.split(indices, np.cumsum(lengths)[:-1])
    if isinstance(held, np.ndarray):
        held[...] = indices.reshape(held.shape)
    elif isinstance(held, list) and isinstance(held[0], list | np.ndarray):  # their own order changes too
        held[:] = [bucket.tolist() if isinstance(held[0], list) else bucket.copy() for bucket in buckets]
    else:
        for live, bucket in zip(_buckets(held), buckets, strict=False):
            live[:] = bucket.tolist()
