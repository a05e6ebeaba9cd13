"""The inside of Paddle's DataLoader."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import paddle
from paddle.io import DataLoader
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn
from paddle.io.dataloader.flat import _flatten_batch, _restore_batch
from paddle.io.dataloader.worker import _DatasetKind

Loader = Any


def is_plain(loader: object) -> bool:
    """Whether it iterates as Paddle's own does, in batches."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return bool(loader.auto_collate_batch or is_stream(loader))


def is_stream(loader: Loader) -> bool:
    return bool(loader.dataset_kind == _DatasetKind.ITER)


def keeps_workers(loader: Loader) -> bool:
    return bool(loader.num_workers and loader._persistent_workers)


def shuffles_globally(sampler: object) -> bool:
    """Whether each epoch's order is one draw from NumPy's global generator."""
    return (
        type(sampler) is paddle.io.BatchSampler and type(vars(sampler)["sampler"]) is paddle.io.RandomSampler
    )


def draw_worker_seed() -> None:
    """As a loader does when it starts its workers."""
    np.random.randint(0, sys.maxsize)


@contextmanager
def iterating(loader: Loader, iterate: Callable[[], Iterator[Any]]) -> Iterator[None]:
    """The loader stays the object that the trainer and its callbacks look at, and may change."""
    kind = type(loader)
    loader.__class__ = type(kind.__name__, (kind,), {"__iter__": lambda _: iterate()})
    try:
        yield
    finally:
        loader.__class__ = kind


class _SoftLimit(int):
    """How many batches a loader asks for ahead, as a number that its assertion never finds exceeded.

    For each lasting worker that runs dry, Paddle asks for one batch more. The second time, that assertion
    ends its reading thread, and the job waits for ever.
    """

    def __ge__(self, outstanding: int) -> bool:
        return True


def stock_iteration(loader: Loader) -> Iterator[Any]:
    batches: Iterator[Any] = DataLoader.__iter__(loader)
    if not (is_stream(loader) and keeps_workers(loader)):
        return batches
    vars(batches)["_outstanding_capacity"] = _SoftLimit(vars(batches)["_outstanding_capacity"])
    return _without_overrun(batches)


def _without_overrun(batches: Any) -> Iterator[Any]:
    """With lasting workers, Paddle waits for ever if it is asked for a batch just before the data ends."""
    while True:
        while batches._batches_outstanding > 0 and not (
            batches._structure_infos or batches._thread_done_event.is_set()
        ):
            time.sleep(0.0005)
        try:
            yield next(batches)
        except StopIteration:
            return


def with_source(loader: Loader, dataset: Any, sampler: Iterable[Any]) -> Loader:
    changed = copy(loader)
    changed.dataset, changed.batch_sampler, changed._iterator = dataset, sampler, None
    return changed


def on_this_thread(loader: Loader, index_batches: Iterable[Any] | None = None) -> Iterator[Any]:
    """What the loader gives without workers, but with no thread that reads ahead."""
    batched = loader.auto_collate_batch
    collate = loader.collate_fn or (default_collate_fn if batched else default_convert_fn)
    fetcher = _DatasetKind.create_fetcher(
        loader.dataset_kind, loader.dataset, batched, collate, loader.drop_last
    )
    if index_batches is None:
        index_batches = loader.batch_sampler if batched else iter(list, None)
    for indices in index_batches:
        try:
            fields, structure = _flatten_batch(fetcher.fetch(indices))
        except StopIteration:
            return
        yield _restore_batch([paddle.to_tensor(field, place=loader.places[0]) for field in fields], structure)


def tensors_in(batch: Any) -> list[Any]:
    return list(_flatten_batch(batch)[0])
