"""The inside of Paddle's DataLoader."""

import sys
from collections.abc import Callable, Iterable, Iterator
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


def with_iteration(loader: Loader, iterate: Callable[[], Iterator[Any]]) -> Loader:
    """A copy that is still a DataLoader, with the same sampler, which is what the trainers look at."""
    changed = copy(loader)
    changed.__class__ = type(type(loader).__name__, (type(loader),), {"__iter__": lambda _: iterate()})
    return changed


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


def contents(batch: Any) -> Iterator[bytes]:
    """The values in a batch. Fields that are neither tensors nor plain values are left out."""
    if isinstance(batch, paddle.Tensor):
        yield batch.numpy().tobytes()
    elif isinstance(batch, dict | list | tuple):
        for member in batch.values() if isinstance(batch, dict) else batch:
            yield from contents(member)
    elif isinstance(batch, str | bytes | int | float):
        yield ascii(batch).encode()
