"""Loading samples and collating them: the part of a loader that runs in a worker or on a thread."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Batch, Indices, Loader, Outcome
from paddle_ucx.data import digests
from paddle_ucx.data.find_generators import without_collator
from paddle_ucx.data.order import Batching
from paddle_ucx.data.sample_copies import backed_up
from paddle_ucx.data.stateful import StatefulObjects, is_stateful
from paddle_ucx.data.stream import Stream
from paddle_ucx.rng import providers
from paddle_ucx.rng.private import DataGenerators, PrivateGenerators, WaitForTurn, WorkerGenerators
from paddle_ucx.rng.streams import DataRng

Snapshot = dict[str, Any]  # of a fetcher whose dataset or collator has state
Task = tuple[Any, ...]  # the name of a fetcher's method, and its arguments


@dataclass(frozen=True)
class Source:
    """Where a loader's samples come from."""

    loader: Loader
    dataset: Any  # the loader's, or the one inside a wrapper that only shards it
    seed: int
    # Without a trainer around it, a loader calls `set_epoch`, and its sampler has generators of its own.
    is_isolated: bool = False
    # For data that is not dealt to the replicas, and would else draw the same numbers on each.
    replica: int = 0

    def label(self, *parts: object) -> str:
        """The text that seeds a part of the data."""
        return "/".join(map(str, (f"{self.seed}.{self.replica}" if self.replica else self.seed, *parts)))

    def stateful(self) -> StatefulObjects:
        # The state of a stream inside another would move a stream that is also read again.
        is_replayed = loaders.is_iterable(self.loader) and not is_stateful(self.dataset)
        return StatefulObjects(
            {"dataset": None if is_replayed else self.dataset, "collator": self.loader.collate_fn}
        )

    def set_epoch(self, member: Any, epoch: int, held: Mapping[str, object]) -> None:
        """It may resample the data, and must do so alike at a resume and on every replica."""
        if self.is_isolated and hasattr(member, "set_epoch"):
            generators = PrivateGenerators(held, swap=True)
            generators.seed(self.label(epoch, "set_epoch"))
            generators.run(lambda: member.set_epoch(epoch))


class StreamReport(NamedTuple):
    """What one task has taken from an iterable dataset."""

    samples: int
    digest: str | None
    is_done: bool
    has_batch: bool
    snapshot: Snapshot | None


class Fetcher:
    """The runner of a loader's tasks. Each worker has a copy.

    Args:
        held: The generators that the dataset and the collator hold.
        generators: What all loading draws from, if not seeded generators of its own.
    """

    def __init__(
        self, source: Source, epoch: int, held: Mapping[str, object], generators: DataGenerators | None
    ) -> None:
        # Not the loader, which cannot be pickled for a worker that is spawned.
        self._dataset = source.dataset
        self._epoch, self._held, self._given = epoch, held, generators
        self._stateful, self._collate = source.stateful(), loaders.collator_of(source.loader)
        self._is_iterable = loaders.is_iterable(source.loader)
        # A stream's order must not depend on what a collator draws, which depends on the batch size.
        self._collates_apart = self._is_iterable and source.loader.collate_fn is not None and not generators
        self._stream: Stream | None = None
        self._first_samples: list[object] = []
        self._wait_for_turn: WaitForTurn | None = None
        self._has_batch = self._is_worker = False

    @property
    def may_use_thread(self) -> bool:
        """Data with state may not: a callback can change that state, and a save must have it as it is."""
        return not (self._stateful or self._given or providers.registered_host_generators())

    @property
    def may_run_ahead(self) -> bool:
        """Whether its first batch has shown that it leaves the global generators alone."""
        used = [self._generators, *([self._collator_generators] if self._collates_apart else [])]
        return self._has_batch and all(member.may_run_ahead for member in used)

    def run(self, task: Task, wait_for_turn: WaitForTurn | None = None) -> Outcome:
        self._wait_for_turn = wait_for_turn
        # Kept until the next one exists. Else malloc frees a large batch's pages, and faults them in anew.
        outcome: Outcome = getattr(self, task[0])(*task[1:])
        self._last_outcome = outcome
        return outcome

    def run_in_worker(self, task: Task) -> Outcome:
        self._is_worker = True
        return self.run(task)

    def enter_epoch(self, epoch: int, label: str) -> Outcome:
        """For a persistent worker, whose copy of the dataset is from an earlier epoch."""
        if epoch != self._epoch and hasattr(self._dataset, "set_epoch"):
            self._generators.seed(label)
            self._dataset.set_epoch(epoch)
        self._epoch = epoch
        return None, None

    def restore(self, snapshot: Snapshot) -> Outcome:
        self._epoch = snapshot["epoch"]
        self._stateful.set(snapshot["objects"])
        return None, None

    def snapshot(self) -> Snapshot:
        """Between two tasks."""
        snapshot = {"epoch": self._epoch, "objects": self._stateful.get() if self._is_worker else {}}
        if self._stream and is_stateful(self._dataset):
            snapshot |= self._stream.snapshot() | {"held": self._held_rng.get_held()}
        return snapshot

    def load(self, label: str, indices: Indices) -> Outcome:
        """A batch of a map-style dataset. The label seeds it."""
        dataset, generators = self._dataset, self._generators
        self._stateful.note_reading()

        def load() -> Batch:
            generators.seed(label)
            return generators.run(
                lambda: self._collate([dataset[index] for index in indices]), self._wait_for_turn
            )

        had_to_swap, batch = generators.must_swap, load()
        if generators.must_swap != had_to_swap:
            batch = load()  # some of its draws were routed and some were not, unlike in a worker
        self._has_batch = True
        return batch, self._worker_snapshot()

    def probe(self, expected: Mapping[int, str | None]) -> Outcome:
        """The digests of these samples. None at all if one comes out differently twice, since any may."""
        generators = (
            WorkerGenerators(self._held) if self._is_worker else PrivateGenerators(self._held, swap=True)
        )

        def digest(index: int) -> str:
            generators.seed("probe")
            return digests.of_sample(generators.run(lambda: self._dataset[index]))

        probes = []
        for index, saved in expected.items():
            with suppress(Exception), ExitStack() as undo:  # an error is raised when training gets there
                undo.callback(backed_up(self._dataset, index))
                if (first := digest(index)) != saved and first != digest(index):
                    return None, ()
                undo.pop_all()  # whatever loading does to it, doing that again changes nothing
                probes.append((index, first))
        return None, tuple(probes)

    def open_stream(self, label: str | None, snapshot: Snapshot | None) -> Outcome:
        """Without a label to seed it, it continues with the generators of the snapshot."""
        self._stream, self._first_samples = Stream(self._dataset, self._generators), []
        if label is not None:
            self._stream.begin(label, is_seeded=not self._given)
        elif snapshot:
            self._stream.continue_from(snapshot)
        if snapshot and "held" in snapshot:
            self._held_rng.set(snapshot["held"])
        return None, None

    def take(self, label: str, count: int, batching: Batching | None, fills: bool = False) -> Outcome:
        """This replica's batch of the stream's next `count` samples. Without `batching` they are skipped.

        With `fills`, a last batch that is short gets the epoch's first samples again.
        """
        samples = self._stream.read(count, self._wait_for_turn) if self._stream else []
        taken, digest = len(samples), digests.of_sample(samples[-1]) if samples else None
        if fills and samples:
            if not self._first_samples or self._stateful:  # a stream with state never reads its start again
                self._first_samples = samples
            samples = list(islice(chain(samples, cycle(self._first_samples)), count))
        has_batch = bool(batching and samples and (taken == count or not batching.drop_last))
        batch = None
        if batching and has_batch:
            share = batching.share(len(samples))
            batch = self._collate_samples(label, samples[share.start : share.stop])
            self._has_batch = True
        return batch, StreamReport(taken, digest, taken < count, has_batch, self._worker_snapshot())

    def _collate_samples(self, label: str, samples: list[object]) -> Batch:
        if self._given:
            return self._given.run(lambda: self._collate(samples))
        if not self._collates_apart:
            return self._collate(samples)
        self._collator_generators.seed(label)
        return self._collator_generators.run(lambda: self._collate(samples), self._wait_for_turn)

    def _worker_snapshot(self) -> Snapshot | None:
        return self.snapshot() if self._is_worker and self._stateful else None

    @cached_property
    def _generators(self) -> DataGenerators:
        # What a stream holds decides its order, and is not ours to seed.
        held = {} if self._is_iterable else self._held
        if self._given or not self._is_worker:
            return self._given or PrivateGenerators(held)
        return WorkerGenerators(held, seeds_registered=not self._is_iterable)

    @cached_property
    def _held_rng(self) -> DataRng:
        return DataRng(without_collator(self._held), only_held=True)

    @cached_property
    def _collator_generators(self) -> DataGenerators:
        return PrivateGenerators(
            {path: self._held[path] for path in self._held if path.startswith("collator")}
        )
