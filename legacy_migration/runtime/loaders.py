"""2.6's two data loaders."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle.io import DataLoader, DistributedBatchSampler, IterableDataset
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.specs import divided

Feed = dict[str, Any]


class EndOfData(paddle.base.core.EOFException):  # type: ignore[misc]
    """Old loops catch the base class."""


class GeneratorLoader:
    """It yields None for each step, and the run takes the batch. Each rank cuts its part from the whole."""

    def __init__(
        self,
        dataset: Any,
        parts: Mapping[str, tuple[int, int]],
        *,
        batch_size: int | None,
        batches_a_run: int,
        steps: int | None,
        capacity: int,
        drop_last: bool,
        collate_fn: Callable[..., Any] | None,
    ) -> None:
        """`parts` gives, for each field of a batch, this rank's part and the number of parts."""
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.collate_fn = collate_fn or (default_convert_fn if batch_size is None else default_collate_fn)
        self._parts, self._batches_a_run = parts, batches_a_run
        self._is_stream = isinstance(dataset, IterableDataset)
        self._steps = steps if steps and steps > 0 else None
        if self._steps is None and not self._is_stream:
            self._steps = len(dataset) // (batch_size or 1) // batches_a_run
            if not self._steps:
                raise MigrationError(
                    "dataset", f"its {len(dataset)} samples fill no batch", "Lower batch_size"
                )
        self._batches: Iterator[Any] | None = None
        self._capacity, self._ahead = capacity, deque[Any]()
        self._cur_step = 0

    @property
    def _inner_dataloader(self) -> "GeneratorLoader":
        """Old jobs call its `reset` and `start`."""
        return self

    def start(self) -> None:
        """Reading begins with the first run."""

    def reset(self) -> None:
        """2.6 read `capacity` batches ahead. A stream began again if that reached its end."""
        if self._is_stream and self._batches is not None:
            self._ahead += islice(self._batches, self._capacity + 1 - len(self._ahead))
        if len(self._ahead) <= self._capacity:
            self._batches = None
            self._ahead.clear()

    _reset = reset

    def __iter__(self) -> "GeneratorLoader":
        self._cur_step = 0
        return self

    def __next__(self) -> None:
        if self._steps and self._cur_step >= self._steps:
            self.reset()
            raise StopIteration
        self._cur_step += 1

    def take(self) -> Feed:
        if self._batches is None:
            self._batches = self._read()
        batches = [self._ahead.popleft() for _ in range(min(len(self._ahead), self._batches_a_run))]
        batches += islice(self._batches, self._batches_a_run - len(batches))
        if len(batches) < self._batches_a_run:
            self._batches = None
            raise EndOfData("The dataset has no more batches.")
        feeds = [self._own_part(batch) for batch in batches]
        return (
            feeds[0]
            if len(feeds) == 1
            else {name: np.concatenate([one[name] for one in feeds]) for name in feeds[0]}
        )

    def _read(self) -> Iterator[Any]:
        samples = (
            iter(self.dataset) if self._is_stream else map(self.dataset.__getitem__, range(len(self.dataset)))
        )
        if self.batch_size is None:
            yield from map(self.collate_fn, samples)
            return
        while batch := list(islice(samples, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield self.collate_fn(batch)

    def _own_part(self, batch: Any) -> Feed:
        fields = zip(self._parts.items(), paddle.utils.flatten(batch), strict=False)
        return {name: _part(np.array(field), own, count) for (name, (own, count)), field in fields}


class BatchLoader:
    """It yields a list of one dict from each input's name to this rank's batch."""

    def __init__(
        self,
        dataset: Any,
        names: list[str],
        replica: int,
        replicas: int,
        batch_size: int | None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or batch_size is None:
            raise MigrationError(
                "dataloader",
                "it takes neither an IterableDataset nor batch_size=None, as on 2.6",
                "Use dataloader_from_generator, or Engine(new_executor=False) for fit",
            )
        sampling = options.pop("shuffle", False), options.pop("drop_last", True)
        self.dataset, self.batch_size, self._names = dataset, batch_size, names
        self.batch_sampler = DistributedBatchSampler(dataset, batch_size, replicas, replica, *sampling)
        self._dataloader = DataLoader(dataset, batch_sampler=self.batch_sampler, **options)

    def __len__(self) -> int:
        return len(self._dataloader)

    def __iter__(self) -> Iterator[list[Feed]]:
        for batch in self._dataloader:
            yield [dict(zip(self._names, paddle.utils.flatten(batch), strict=False))]

    __call__ = __iter__


def _part(array: Any, own: int, count: int) -> Any:
    return array if count == 1 else np.split(array, count)[own]


def split_feed(feed: Feed, parts: int) -> list[Feed]:
    if parts == 1:
        return [feed]
    arrays = {name: np.array(value) for name, value in feed.items()}
    sizes = {name: divided(len(array), parts) for name, array in arrays.items()}
    return [
        {name: arrays[name][number * size : (number + 1) * size] for name, size in sizes.items()}
        for number in range(parts)
    ]
