"""Undoing what a transform that works in place does to a stored sample that is loaded out of turn."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

_DEPTH = 3  # of datasets within datasets


def backed_up(dataset: object, index: int) -> Callable[[], None]:
    """Returns what puts that sample back, in the dataset's lists that have one for each index."""
    backups = [(sample, deepcopy(sample)) for sample in _stored(dataset, index, _DEPTH)]

    def put_back() -> None:
        for sample, backup in backups:
            sample.clear()
            sample.update(backup) if isinstance(sample, dict) else sample.extend(backup)

    return put_back


def _stored(dataset: Any, index: int, depth: int) -> Iterator[Any]:
    fields = getattr(dataset, "__dict__", {})
    if depth and fields.keys() >= {"dataset", "indices"}:  # a Subset
        yield from _stored(dataset.dataset, dataset.indices[index], depth - 1)
    elif depth and fields.keys() >= {"datasets", "cumulative_sizes"}:
        part = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        yield from _stored(dataset.datasets[part], index - start, depth - 1)
    else:
        for name, value in fields.items():
            if type(value) is list and len(value) == len(dataset) and isinstance(value[index], dict | list):
                yield value[index]
            elif depth and name == "dataset" and hasattr(value, "__len__") and len(value) == len(dataset):
                yield from _stored(value, index, depth - 1)
