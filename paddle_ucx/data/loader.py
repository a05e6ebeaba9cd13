"""A reader of a Paddle DataLoader's data that knows its position, and can start at a saved one.

Paddle's loader reads ahead on a thread that shares the global generators with the training step, and seeds
its workers once. Neither can be restored, so here the data has generators of its own, seeded by its position.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.data.fetcher import Fetcher, Snapshot, Source, Task
from paddle_ucx.data.find_generators import generators_in, without_collator
from paddle_ucx.data.order import Batching
from paddle_ucx.data.position import SEEDED, DataPosition, LoaderState
from paddle_ucx.data.readers import Reader, ThreadReader, WorkerReader
from paddle_ucx.data.stateful import is_stateful
from paddle_ucx.errors import some_of
from paddle_ucx.rng.private import DataGenerators, numpy_seed_of
from paddle_ucx.rng.streams import DataRng, RngStates

_log = logging.getLogger("paddle_ucx")


class ResumableLoader(ABC):
    """What readers of both kinds of dataset share: their workers or thread, generators and stateful objects.

    Attributes:
        divergence: Why the data does not lead to the position that `read_epoch` was to skip to, or None.
    """

    def __init__(self, source: Source, batching: Batching) -> None:
        self.source, self.batching, self._loader = source, batching, source.loader
        self.position = DataPosition(epoch=-1)
        self.is_exhausted = False
        self.divergence: str | None = None
        self._roots = {
            "dataset": self._loader.dataset,
            "sampler": self._loader.batch_sampler,
            "collator": self._loader.collate_fn,
        }
        self._held = generators_in(self._roots)
        self._late: set[str] = set()
        self._held_by_data = self._held_under("dataset", "collator")
        self._held_by_sampler = self._held_under("sampler", avoid=source.dataset)
        saved = without_collator(self._held) if source.is_isolated else self._held
        self.rng = DataRng(saved, only_held=source.is_isolated)
        self._data_rng = DataRng(self._held_by_data, only_held=True)
        self._reader: Reader | None = None
        self._fetcher: Fetcher | None = None
        self._workers, self._is_persistent = 0, False  # of the reader
        self._snapshots: dict[str, Snapshot] = {}  # by worker, as of its last batch that was taken
        self._held_after_load: RngStates | None = None

    def read_epoch(self, skip_to: LoaderState | None = None) -> Iterator[Batch]:
        """Start the next epoch and return its batches, or with `skip_to` the batches after that state.

        The skipping is over when this returns, and a sampler may have drawn random numbers. So look at
        `divergence`, and restore the saved RNG state, before the first batch.
        """
        self._leave_epoch()
        self.is_exhausted = False
        if skip_to:
            self.position = self.position.after(seeding=skip_to.position.seeding)
        return self._start_epoch(skip_to)

    def continue_after(self, state: LoaderState) -> None:
        """Make the next epoch the one after that state's. Not if it `needs_replay`."""
        self.position, self.is_exhausted = state.position, True
        self._restore_objects(state.objects)
        self._is_persistent = bool(self._workers) and loaders.has_persistent_workers(self._loader)

    def restore_held(self, state: LoaderState) -> None:
        """Put back the generators that the data holds, once the position is reached."""
        self.rng.set(state.held_rng)

    def needs_replay(self, state: LoaderState) -> bool:
        """Whether that state is reached only by reading all epochs before it."""
        return False

    def is_before(self, position: DataPosition) -> bool:
        """Whether `read_epoch` has to be called again to reach it."""
        return False

    def state(self) -> LoaderState:
        """Call `settle` first, if it is to be saved as it is."""
        return LoaderState(self.position, self.is_exhausted, {}, self.rng.get_held(), self._objects())

    def settle(self) -> None:
        """Wait for the thread, which borrows the generators that the data holds."""
        if self._reader:
            self._reader.wait()

    def warn_of_late_generators(self) -> None:
        known = set(map(id, self._held.values()))
        current = generators_in(self._roots)
        late = [path for path in current if path not in self._held and id(current[path]) not in known]
        if late := [path for path in late if path not in self._late]:
            _log.warning(
                "%s did not exist when training began, so a resume may not be exact. Create them earlier.",
                some_of(late),
            )
            self._late.update(late)

    def change_since(self, saved: DataPosition) -> str | None:
        """How the data differs from that of a saved position, as far as it shows without loading any."""
        # These may get their length only with their epoch or their state, and are checked when they have it.
        is_early = hasattr(self.source.dataset, "set_epoch") or is_stateful(self.source.dataset)
        return None if is_early else self._length_change(saved)

    def _length_change(self, saved: DataPosition) -> str | None:
        if saved.length is None or saved.length == (length := self.length):
            return None
        return f"the dataset's length has changed from {saved.length:,} to {length or 0:,}"

    def close(self) -> None:
        """End the workers or the thread. Another epoch starts new ones."""
        if self._reader:
            self._reader.close()
        self._reader = None

    @property
    @abstractmethod
    def length(self) -> int | None:
        """Of the dataset."""

    @abstractmethod
    def _start_epoch(self, skip_to: LoaderState | None) -> Iterator[Batch]: ...

    @abstractmethod
    def _shared_generators(self, workers: int) -> DataGenerators:
        """For a run whose data is not seeded."""

    def _leave_epoch(self) -> None:
        if not (self._is_persistent and self.is_exhausted):
            self.close()
        if not self._is_persistent:
            self._snapshots = {}

    def finish_epoch(self) -> None:
        """Its last batch has been taken."""
        self.is_exhausted = True
        if not self._is_persistent:
            self.close()

    def _open_reader(self, epoch: int, workers: int, is_persistent: bool) -> None:
        """The workers get the state that they had, and then the epoch."""
        if (workers, is_persistent) != (self._workers, self._is_persistent):
            self.close()
        if self._reader is None:
            is_seeded = self.position.seeding == SEEDED
            generators = None if is_seeded else self._shared_generators(workers)
            self._fetcher = fetcher = Fetcher(self.source, epoch, self._held_by_data, generators)
            self._workers, self._is_persistent, self._held_after_load = workers, is_persistent, None
            if workers:
                self._reader = self._start_workers(fetcher, epoch)
                self._restore_workers()
            else:
                self._reader = ThreadReader(fetcher, self._loader, self._may_run_ahead)
        if self.source.is_isolated and is_persistent:
            self._run_on_workers(lambda _: ("enter_epoch", epoch, self.source.label(epoch, "set_epoch")))

    def _start_workers(self, fetcher: Fetcher, epoch: int) -> Reader:
        before = np.random.get_state(legacy=False)
        np.random.seed(numpy_seed_of(self.source.label(epoch, "workers")))
        try:
            return WorkerReader(fetcher, self._loader, self._workers)
        finally:
            np.random.set_state(before)

    def _may_run_ahead(self) -> bool:
        """Not if the step may draw from a generator that the data uses. The first step shows it."""
        if not self._held_by_data:
            return True
        before, self._held_after_load = self._held_after_load, self._data_rng.get_held()
        is_shared = self._held_by_data.keys() & self._held_by_sampler.keys()
        # A stream moves its generators itself.
        return not is_shared and (loaders.is_iterable(self._loader) or before == self._held_after_load)

    @property
    def _active(self) -> Reader:
        assert self._reader
        return self._reader

    def _run(self, task: Task, worker: int = 0) -> Any:
        self._active.submit(task, worker)
        return self._active.result()[1]

    def _run_on_workers(self, task_of: Any) -> None:
        for number in range(max(self._workers, 1)):
            self._active.submit(task_of(number), number)
        for _ in range(max(self._workers, 1)):
            self._active.result()

    def _objects(self) -> dict[str, Any]:
        if not (stateful := self.source.stateful()):
            return {}
        is_here = self._fetcher and self._reader and not self._workers
        snapshots = {"0": self._fetcher.snapshot()} if self._fetcher and is_here else dict(self._snapshots)
        return {"main": stateful.get(), "workers": self._workers, "snapshots": snapshots}

    def _restore_objects(self, objects: Mapping[str, Any]) -> None:
        self.source.stateful().set(objects.get("main", {}))
        if objects.get("snapshots"):
            self._snapshots = dict(objects["snapshots"])
            self._workers = self._workers if self._reader else objects["workers"]
            if self._reader and self._workers:  # they have persisted through a replay
                self._restore_workers()

    def _restore_workers(self) -> None:
        for number, snapshot in self._snapshots.items():
            if int(number) < self._workers:
                self._run(("restore", snapshot), int(number))

    def _held_under(self, *roles: str, avoid: object = None) -> dict[str, object]:
        reached = set(map(id, generators_in({role: self._roots[role] for role in roles}, avoid).values()))
        return {path: generator for path, generator in self._held.items() if id(generator) in reached}
