"""The inside of Paddle's DataLoader."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.io import DataLoader
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn
from paddle.io.dataloader.flat import _flatten_batch, _restore_batch
from paddle.io.dataloader.worker import _DatasetKind

from paddle_ucx.backend.protocols import Tensor

Loader: TypeAlias = DataLoader
Batch = object  # whatever the collator returns, with its arrays as tensors
Indices = Sequence[object]  # a batch of whatever the dataset is indexed by


def is_plain(loader: object) -> bool:
    """Whether it is a DataLoader that gives batches and keeps Paddle's `__iter__`."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return bool(loader.auto_collate_batch or is_iterable(loader))


def is_iterable(loader: Loader) -> bool:
    return bool(loader.dataset_kind == _DatasetKind.ITER)


def has_persistent_workers(loader: Loader) -> bool:
    return bool(loader.num_workers and loader._persistent_workers)


def shuffles_globally(sampler: object) -> bool:
    """Whether each epoch's order is one draw from NumPy's global generator."""
    return (
        type(sampler) is paddle.io.BatchSampler and type(vars(sampler)["sampler"]) is paddle.io.RandomSampler
    )


def draw_worker_seed() -> None:
    """Draw what a loader draws when it starts its workers."""
    np.random.randint(0, sys.maxsize)


class LoaderView(DataLoader):  # type: ignore[misc]
    """A DataLoader, for code that checks the type, with the length and the attributes of another one."""

    def __init__(self, loader: Loader) -> None:
        self.__dict__["_viewed"] = loader

    def __len__(self) -> int:
        return len(self._viewed)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_viewed"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._viewed, name, value)


class _SoftLimit(int):
    """A number of batches to prefetch that Paddle's assertion never finds exceeded.

    Paddle asks for one batch more for each persistent worker that runs out of data. The second time, its
    assertion ends the reading thread, and the job hangs.
    """

    def __ge__(self, outstanding: int) -> bool:
        return True


def paddle_iterator(loader: Loader) -> Iterator[Batch]:
    """`iter(loader)`, without the hangs of persistent workers on iterable data."""
    batches: Iterator[Batch] = iter(loader)
    if not (is_iterable(loader) and has_persistent_workers(loader)):
        return batches
    vars(batches)["_outstanding_capacity"] = _SoftLimit(vars(batches)["_outstanding_capacity"])
    return _without_overrun(batches)


def stop_workers(batches: Any) -> None:
    """End the workers of `iter(loader)`, which Paddle leaves running unless it is read past its end.

    If Python's exit has to do it, and a worker never got a batch, the process can hang.
    """
    batches._try_shutdown_all(timeout=1)


def _without_overrun(batches: Any) -> Iterator[Batch]:
    """Paddle hangs if it is asked for a batch just before the data ends."""
    while True:
        while batches._batches_outstanding > 0 and not (
            batches._structure_infos or batches._thread_done_event.is_set()
        ):
            time.sleep(0.0005)
        try:
            yield next(batches)
        except StopIteration:
            return


def with_source(loader: Loader, dataset: object, sampler: Iterable[Indices]) -> Loader:
    changed = copy(loader)
    changed.dataset, changed.batch_sampler, changed._iterator = dataset, sampler, None
    return changed


def on_this_thread(loader: Loader, index_batches: Iterable[Indices] | None = None) -> Iterator[Batch]:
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


def tensors_in(batch: Batch) -> list[Tensor]:
    return list(_flatten_batch(batch)[0])
