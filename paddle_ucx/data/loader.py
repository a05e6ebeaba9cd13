"""A Paddle DataLoader's batches, read so that a resumed job can read them again.

Paddle's loader reads ahead on a thread that shares the global generators with the training step, and seeds
its workers once. Neither can be restored, so here each batch has an RNG state that can.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, pairwise

from paddle_ucx._util.jsontext import to_json
from paddle_ucx.backend import loaders, tensors
from paddle_ucx.backend.loaders import Batch, Indices, Loader
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.staging import read_first
from paddle_ucx.data.find_generators import generators_in
from paddle_ucx.data.position import DataPosition, LoaderState, SamplerCounters
from paddle_ucx.data.worker_seeding import SeededIndices, seeded_loader
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.rng.streams import DataRng, RngBranch, RngStates

_COUNTERS = ("epoch", "consumed_samples")
_DIGESTED_BYTES = 64 << 10  # of each tensor in a batch
_SLOW_SECONDS, _SLOW_FRACTION = 10.0, 0.1
_log = logging.getLogger("paddle_ucx")


class ResumableLoader(ABC):
    """A reader of a loader's batches that knows its position, and can skip to a saved one."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._generators = loader, generators_in(loader)
        self.rng = DataRng(self._generators)
        self.position = DataPosition(epoch=-1)
        self.batches_in_epoch = 0
        self.is_exhausted = False
        self._created, self._waited, self._has_warned = time.monotonic(), 0.0, False

    def read_epoch(self, skip_to: DataPosition | None = None) -> Iterator[Batch]:
        """Start an epoch, and return its batches: with `skip_to`, those after that position.

        The skipping is over when this returns, and has drawn random numbers. So check `is_at` and restore the
        saved RNG state before the first batch.
        """
        self.batches_in_epoch, self.is_exhausted = 0, False
        batches = self._start_epoch(skip_to)
        return batches if self._loader.num_workers else self._warning_if_slow(batches)

    def is_at(self, position: DataPosition) -> bool:
        """Whether as many batches have been read, and the last one was the same."""
        digests = None, self.position.last_digest
        return position.batches == self.position.batches and position.last_digest in digests

    def state(self) -> LoaderState:
        self._warn_of_late_generators()
        return LoaderState(self.position, self.is_exhausted, self._counters(), self.rng.get_held())

    @abstractmethod
    def _start_epoch(self, skip_to: DataPosition | None) -> Iterator[Batch]: ...

    def _advance(self, digest: str) -> None:
        self.position = replace(self.position, batches=self.position.batches + 1, last_digest=digest)
        self.batches_in_epoch += 1

    def _counters(self) -> SamplerCounters:
        fields = getattr(self._loader.batch_sampler, "__dict__", {})
        return {name: fields[name] for name in _COUNTERS if type(fields.get(name)) is int}

    def _warn_of_late_generators(self) -> None:
        current, known = generators_in(self._loader), set(map(id, self._generators.values()))
        if late := [
            path for path in current if path not in self._generators and id(current[path]) not in known
        ]:
            _log.warning(
                "%s did not exist when training began, so a resume may not be exact. Create them earlier.",
                some_of(late),
            )
            self._generators |= current

    def _warning_if_slow(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.monotonic()
        for batch in batches:
            now = time.monotonic()
            self._waited += now - asked
            if not self._has_warned and self._waited > max(
                _SLOW_SECONDS, _SLOW_FRACTION * (now - self._created)
            ):
                self._has_warned = True
                _log.warning(
                    "Training waits for its data, which is not read ahead. Set dataloader_num_workers."
                )
            yield batch
            asked = time.monotonic()


class IterableLoader(ResumableLoader):
    """A reader of an iterable dataset, which can only be read again from its first epoch.

    Skipping stops at an epoch's end. Call `read_epoch` again while `is_before` the position.
    """

    def __init__(self, loader: Loader, show_progress: bool = False) -> None:
        super().__init__(loader)
        self._show_progress = show_progress
        self._branch: RngBranch | None = None

    def is_before(self, position: DataPosition) -> bool:
        """Whether skipping another epoch may reach it. After an empty epoch it will not."""
        return self.position.batches < position.batches and self.batches_in_epoch > 0

    def _start_epoch(self, skip_to: DataPosition | None) -> Iterator[Batch]:
        if self._branch is None:
            if skip_to and skip_to.origin_rng:
                self.rng.set(skip_to.origin_rng)
            self.position, self._branch = replace(self.position, origin_rng=self.rng.get()), self.rng.branch()
        self.position = replace(self.position, epoch=self.position.epoch + 1)
        batches = self._read(self._branch)
        if skip_to:
            self._skip(batches, skip_to.batches)
        return batches

    def _read(self, branch: RngBranch) -> Iterator[Batch]:
        read = loaders.paddle_iterator if self._loader.num_workers else loaders.on_this_thread
        for batch in branch.iterate(lambda: read(self._loader)):
            self._advance(_batch_digest(batch))
            yield batch
        self.is_exhausted = True

    def _skip(self, batches: Iterator[Batch], total: int) -> None:
        from tqdm import tqdm  # slow to import

        done = self.position.batches
        skipped = islice(batches, total - done)
        deque(
            tqdm(skipped, "Skipping batches", total, initial=done, delay=2, disable=not self._show_progress),
            0,
        )


class MapStyleLoader(ResumableLoader):
    """A reader of a dataset with a length. Skipping runs only the sampler, and loads nothing."""

    def __init__(self, loader: Loader, seed: int) -> None:
        super().__init__(loader)
        self._seed = seed
        self._digests: deque[str] = deque()  # of the batches that are sampled and not yet read
        self._for_workers: Iterator[SeededIndices] = iter(())
        self._with_workers: Loader | None = None
        self._worker_batches: Iterator[Batch] | None = None

    def continue_after(self, state: LoaderState) -> None:
        """Make the next epoch the one after that state's."""
        self.position, self.is_exhausted = state.position, state.is_exhausted
        self._set_counters(state.counters)

    def close(self) -> None:
        """End the workers. Another epoch starts new ones."""
        if self._worker_batches is not None:
            loaders.stop_workers(self._worker_batches)
        self._with_workers = self._worker_batches = None

    def _start_epoch(self, skip_to: DataPosition | None) -> Iterator[Batch]:
        # Paddle cannot take persistent workers from an unfinished epoch into the next.
        if self._digests or not loaders.has_persistent_workers(self._loader):
            self.close()
        self._digests.clear()
        start = skip_to or DataPosition(self.position.epoch + 1)
        # Both start the sampler at once, to be as far ahead of a saved position as it was at the save.
        return self._read(
            self._from_workers(start) if self._loader.num_workers else self._from_this_thread(start)
        )

    def _read(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._advance(self._digests.popleft())
            self.is_exhausted = not self._digests  # not by the sampler's length, which may be an estimate
            yield batch
        self.is_exhausted = True

    def _from_this_thread(self, start: DataPosition) -> Iterator[Batch]:
        """The sampler stays one batch ahead, to tell when the epoch has none left."""
        sampled = self._sample(start)
        pairs = pairwise(chain(list(islice(sampled, 1)), sampled, [()]))
        return loaders.on_this_thread(self._loader, (indices for indices, _ in pairs))

    def _from_workers(self, start: DataPosition) -> Iterator[Batch]:
        persistent = loaders.has_persistent_workers(self._loader)
        # Persistent workers draw their seed in the first epoch only. A resumed job must undo its later draw.
        self._for_workers = self._seeded(start, self.rng.get() if persistent and start.epoch else None)
        if self._with_workers is None:
            self._with_workers = seeded_loader(self._loader, self.rng, lambda: self._for_workers)
        self._worker_batches = loaders.paddle_iterator(self._with_workers)
        return self._worker_batches

    def _seeded(self, start: DataPosition, rng_before_workers: RngStates | None) -> Iterator[SeededIndices]:
        if rng_before_workers:
            self.rng.set(rng_before_workers, same_process=True)
        for number, indices in enumerate(self._sample(start), start.batches):
            # Not by rank: tensor-parallel ranks read the same samples, and must get the same batch.
            yield SeededIndices(f"{self._seed}/{start.epoch}/{number}/{self._digests[-1]}", indices)

    def _sample(self, start: DataPosition) -> Iterator[Indices]:
        self._rewind(start)
        counters = self._counters()
        self.position = DataPosition(start.epoch, origin_rng=self.rng.get(), origin_counters=counters)
        jumped = self._jump(start.batches - 1)
        sampled = self.rng.branch().iterate(
            lambda: iter(self._loader.batch_sampler), start.batches - 1 - jumped
        )
        if start.batches:
            digest = _index_digest(next(sampled, None))
            self.position = replace(self.position, batches=start.batches, last_digest=digest)
            self.batches_in_epoch = start.batches
        if jumped:
            self._set_counters({"consumed_samples": counters["consumed_samples"]})
        for indices in sampled:
            self._digests.append(_index_digest(indices))
            yield indices

    def _rewind(self, start: DataPosition) -> None:
        """Put the sampler and the generators back to that position's origin."""
        loader = self._loader
        self._set_counters(start.origin_counters)
        if start.origin_rng:
            self.rng.set(start.origin_rng)
        elif start.batches and loaders.shuffles_globally(loader.batch_sampler):
            # With no saved state, the best estimate is that only the earlier epochs' shuffles have drawn.
            for _ in range(start.epoch):
                next(iter(loader.batch_sampler), None)
                if loader.num_workers and not loaders.has_persistent_workers(loader):
                    loaders.draw_worker_seed()

    def _jump(self, batches: int) -> int:
        """Start the libraries' pretraining sampler late, since it counts through all ranks' samples.

        Returns the number of batches that it will leave out, which is 0 for other samplers.
        """
        sampler = self._loader.batch_sampler
        iterate = type(sampler).__iter__
        name = f"{getattr(iterate, '__module__', '')}.{iterate.__qualname__}"
        if batches < 1 or not name.endswith(".utils.batch_sampler.DistributedBatchSampler.__iter__"):
            return 0
        sampler.consumed_samples += batches * sampler.batch_size * sampler.nranks
        return batches

    def _set_counters(self, counters: SamplerCounters) -> None:
        for name in counters.keys() & self._counters().keys():
            setattr(self._loader.batch_sampler, name, counters[name])


def _index_digest(indices: Indices | None) -> str:
    with suppress(CheckpointError):  # an index of another type counts by its repr
        indices = to_json(indices, "indices")
    return checksums.digest([ascii(indices).encode()])


def _batch_digest(batch: Batch) -> str:
    """Of its tensors alone, since other fields may hold a time or an id."""
    memories = map(tensors.memory_of, loaders.tensors_in(batch))
    return checksums.digest(read_first(memory, _DIGESTED_BYTES) for memory in memories)
