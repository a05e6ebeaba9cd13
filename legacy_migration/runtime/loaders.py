"""Paddle 2.6's two data loaders."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle.io import DataLoader, Dataset, DistributedBatchSampler, IterableDataset
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.specs import divide_batch_size
from paddle_ucx.backend.protocols import Array, Tensor

Feed: TypeAlias = dict[str, Array | Tensor]
CollateFunction: TypeAlias = Callable[[Any], Any]


class DataShard(NamedTuple):
    """The part of each batch that a rank gets. By default, all of it."""

    replica: int = 0
    replicas: int = 1

    def of(self, array: Array) -> Array:
        return array if self.replicas == 1 else np.split(array, self.replicas)[self.replica]


class EndOfData(paddle.base.core.EOFException):  # type: ignore[misc]
    """The end of a generator loader's data. Old loops catch the base class."""


class GeneratorLoader:
    """The loader of `dataloader_from_generator`. It yields None for each step, and the run takes the batch.

    Old jobs read `_steps` and `_cur_step`, and call `reset` and `start` on `_inner_dataloader`.
    """

    def __init__(
        self,
        dataset: Dataset,
        shards: Mapping[str, DataShard],
        *,
        batch_size: int | None,
        batches_per_run: int,
        steps: int | None,
        capacity: int,
        drop_last: bool,
        collate_fn: CollateFunction | None,
    ) -> None:
        """Each rank reads global batches, and keeps of each field the part that `shards` names."""
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.collate_fn = collate_fn or (default_convert_fn if batch_size is None else default_collate_fn)
        self._shards, self._batches_per_run = shards, batches_per_run
        self._is_stream = isinstance(dataset, IterableDataset)
        self._steps = steps if steps and steps > 0 else None
        if self._steps is None and not self._is_stream:
            self._steps = len(dataset) // (batch_size or 1) // batches_per_run
            if not self._steps:
                raise MigrationError(
                    "dataset", f"its {len(dataset)} samples fill no batch", "Lower batch_size"
                )
        self._batches: Iterator[object] | None = None
        self._capacity, self._prefetched = capacity, deque[object]()
        self._cur_step = 0

    @property
    def _inner_dataloader(self) -> "GeneratorLoader":
        return self

    def start(self) -> None:
        """Nothing to do: reading begins with the first run."""

    def reset(self) -> None:
        """2.6 prefetched `capacity` batches, and a stream started again only if that reached its end."""
        if self._is_stream and self._batches is not None:
            self._prefetched += islice(self._batches, self._capacity + 1 - len(self._prefetched))
        if len(self._prefetched) <= self._capacity:
            self._batches = None
            self._prefetched.clear()

    _reset = reset

    def __iter__(self) -> "GeneratorLoader":
        self._cur_step = 0
        return self

    def __next__(self) -> None:
        if self._steps and self._cur_step >= self._steps:
            self.reset()
            raise StopIteration
        self._cur_step += 1

    def next_feed(self) -> Feed:
        if self._batches is None:
            self._batches = self._read_batches()
        count = self._batches_per_run
        batches = [self._prefetched.popleft() for _ in range(min(len(self._prefetched), count))]
        batches += islice(self._batches, count - len(batches))
        if len(batches) < count:
            self._batches = None
            raise EndOfData("The dataset has no more batches.")
        first, *rest = map(self._local_fields, batches)
        return {
            name: np.concatenate([array, *(fields[name] for fields in rest)]) if rest else array
            for name, array in first.items()
        }

    def _read_batches(self) -> Iterator[object]:
        samples = (
            iter(self.dataset) if self._is_stream else map(self.dataset.__getitem__, range(len(self.dataset)))
        )
        if self.batch_size is None:
            yield from map(self.collate_fn, samples)
            return
        while batch := list(islice(samples, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield self.collate_fn(batch)

    def _local_fields(self, batch: object) -> dict[str, Array]:
        fields = zip(self._shards.items(), _fields(batch), strict=False)
        return {name: shard.of(np.array(field)) for (name, shard), field in fields}


class BatchLoader:
    """The loader of `dataloader`. It yields a list of one feed, which holds this rank's batch."""

    def __init__(
        self,
        dataset: Dataset,
        names: list[str],
        shard: DataShard,
        batch_size: int | None,
        *,
        shuffle: bool,
        drop_last: bool,
        **loader_options: object,
    ) -> None:
        if isinstance(dataset, IterableDataset) or batch_size is None:
            raise MigrationError(
                "dataloader",
                "it takes neither an IterableDataset nor batch_size=None, as on 2.6",
                "Use dataloader_from_generator, or Engine(new_executor=False) for fit",
            )
        self.dataset, self.batch_size, self._names = dataset, batch_size, names
        self.batch_sampler = DistributedBatchSampler(
            dataset, batch_size, shard.replicas, shard.replica, shuffle, drop_last
        )
        self._dataloader = DataLoader(dataset, batch_sampler=self.batch_sampler, **loader_options)

    def __len__(self) -> int:
        return len(self._dataloader)

    def __iter__(self) -> Iterator[list[Feed]]:
        for batch in self._dataloader:
            yield [dict(zip(self._names, _fields(batch), strict=False))]

    __call__ = __iter__


Loader: TypeAlias = GeneratorLoader | BatchLoader


def _fields(batch: Any) -> Iterator[Any]:
    """As on 2.6, a dict's come in the order in which it was filled. Paddle's `flatten` would sort them."""
    if isinstance(batch, Mapping | list | tuple):
        for member in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _fields(member)
    elif isinstance(batch, np.ndarray | paddle.Tensor | paddle.base.core.DenseTensor):
        yield batch


def split_feed(feed: Feed, parts: int) -> list[Feed]:
    if parts == 1:
        return [feed]
    arrays = {name: np.array(value) for name, value in feed.items()}
    sizes = {name: divide_batch_size(len(array), parts) for name, array in arrays.items()}
    return [
        {name: arrays[name][index * size : (index + 1) * size] for name, size in sizes.items()}
        for index in range(parts)
    ]
