"""The lists of indices that a sampler shuffles in place, so that each epoch's order rests on the last."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from itertools import chain, islice
from typing import Any

import numpy as np

from paddle_ucx.backend.loaders import Loader
from paddle_ucx.backend.protocols import Array
from paddle_ucx.data import samplers

Packed = tuple[Array, Array]  # the indices, and the lengths of their buckets

_COMPARED = 64  # of the first indices, to notice a shuffle
_MAX_REPEATS = 64  # an array with more elements than this for each sample holds data, and no indices


class _Watched:
    """One list, or a list or a dict of buckets."""

    def __init__(self, held: Any) -> None:
        self.held, self._head, self._size = held, _head(held), _size(held)
        self._first: list[Any] | None = list(map(copy, _buckets(held)))  # packing takes ten times as long
        self.moments: dict[str, Packed] = {}  # "origin" and "now", once it has been shuffled
        self._digest: int | None = None

    @property
    def digest(self) -> int:
        """Of its indices in any order, which may be other ones on each rank."""
        if self._digest is None:
            indices = _packed(self.held)[0]
            self._digest = int(((indices + 0x9E3779B9) ** 3).sum())
        return self._digest

    def update(self) -> None:
        if self._size and (head := _head(self.held)) != self._head:
            if _size(self.held) != self._size:  # a queue, which carries nothing over
                self._size, self._first, self.moments = 0, None, {}
                return
            origin = self.moments.get("origin") or _packed(self._first)
            self._head, self._first, self.moments = head, None, {"origin": origin, "now": _packed(self.held)}

    def set(self, indices: Packed) -> None:
        _fill(self.held, *indices)
        self._head, self._first, self.moments = _head(self.held), None, {"origin": indices, "now": indices}


class ShuffledLists:
    """Those of a batch sampler, and of the sampler inside it."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._watched: dict[str, _Watched] = {}

    def begin_epoch(self) -> None:
        for watched in self._current().values():
            if watched.moments:
                watched.moments = dict.fromkeys(watched.moments, watched.moments["now"])

    def state(self) -> dict[str, dict[str, Packed]]:
        return {
            f"{path}#{held.digest}": held.moments for path, held in self._current().items() if held.moments
        }

    def restore(self, state: Mapping[str, Mapping[str, Packed]], moment: str) -> None:
        """A list that has other indices by now stays as it is."""
        paths = {name.partition("#")[0] for name in state}
        for path, watched in self._current().items() if state else ():
            if path in paths and (saved := state.get(f"{path}#{watched.digest}")):
                watched.set(saved[moment])

    def _current(self) -> dict[str, _Watched]:
        """A list that the sampler has built anew carries nothing over."""
        known, self._watched = self._watched, {}
        for path, held in self._lists():
            with suppress(TypeError, ValueError, IndexError, OverflowError):  # it holds other things
                if isinstance(_head(held)[0], int | np.integer):
                    watched = known[path] if path in known and known[path].held is held else _Watched(held)
                    watched.update()
                    self._watched[path] = watched
        return self._watched

    def _lists(self) -> Iterator[tuple[str, Any]]:
        dataset = self._loader.dataset
        limit = _MAX_REPEATS * len(dataset) if hasattr(dataset, "__len__") else 0
        for prefix, holder in samplers.with_inner(self._loader.batch_sampler).items():
            for name, value in getattr(holder, "__dict__", {}).items():
                is_array = type(value) is np.ndarray and value.flags.writeable and value.size <= limit
                if value is not dataset and (is_array or isinstance(value, list | dict)):
                    yield prefix + name, value


def _buckets(held: Any) -> Any:
    if isinstance(held, dict):
        return held.values()
    if isinstance(held, np.ndarray):
        return [held.reshape(-1)]
    return held if isinstance(held[0], list | np.ndarray) else [held]


def _head(held: Any) -> list[int]:
    return list(islice(chain.from_iterable(_buckets(held)), _COMPARED))


def _size(held: Any) -> int:
    return sum(map(len, _buckets(held)))


def _packed(held: Any) -> Packed:
    buckets = [np.array(bucket, np.int64) for bucket in _buckets(held)]
    return np.concatenate(buckets), np.array(list(map(len, buckets)))


def _fill(held: Any, indices: Array, lengths: Array) -> None:
    buckets = np.split(indices, np.cumsum(lengths)[:-1])
    if isinstance(held, np.ndarray):
        held[...] = indices.reshape(held.shape)
    elif isinstance(held, list) and isinstance(held[0], list | np.ndarray):  # their own order changes too
        held[:] = [bucket.tolist() if isinstance(held[0], list) else bucket.copy() for bucket in buckets]
    else:
        for live, bucket in zip(_buckets(held), buckets, strict=False):
            live[:] = bucket.tolist()
