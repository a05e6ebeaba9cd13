"""The reader of a dataset with indices. Skipping loads no batch."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.data import digests, samplers
from paddle_ucx.data.attribute_watch import AttributeWatch
from paddle_ucx.data.fetcher import Source
from paddle_ucx.data.loader import ResumableLoader
from paddle_ucx.data.order import Batching, Order, batches_of
from paddle_ucx.data.position import SEEDED, DataPosition, LoaderState
from paddle_ucx.data.sampler_run import Run, Sampled, SamplerRun
from paddle_ucx.data.unseeded import BatchSeededGenerators
from paddle_ucx.rng.private import DataGenerators, PrivateGenerators
from paddle_ucx.rng.streams import DataRng, RngStates

_PROBES = 16


class MapStyleLoader(ResumableLoader):
    """A reader whose batches are its sampler's, or are cut from an order that it computes itself.

    Attributes:
        cuts_batches: Whether it computes the order where it knows the sampler. Only then can an epoch
            continue with another `batching`.
    """

    def __init__(self, source: Source, batching: Batching, cuts_batches: bool = False) -> None:
        super().__init__(source, batching)
        self.cuts_batches = cuts_batches
        self._sampler = SamplerRun(source.loader)
        self._sampled: Iterator[Sampled] = iter(())
        self._upcoming: deque[Sampled] = deque()  # sampled, and not yet taken
        self._is_cutting = False
        self._sampler_generators: PrivateGenerators | None = None
        self._sampler_seeded: RngStates = {}
        self._watch = AttributeWatch([source.dataset])

    @property
    def length(self) -> int | None:
        return len(self.source.dataset) if hasattr(self.source.dataset, "__len__") else None

    def batches_after(self, position: DataPosition) -> int:
        """How many its epoch has left. For a sampler of the user's own, that rests on its length."""
        if position.samples is None:
            return max(len(self._loader) - position.batches, 0)
        if self._own_order() is None and len(self._loader) != self.batching.count(self.length or 0):
            return max(len(self._loader) - position.samples // self.batching.global_size, 0)
        length, samples = self.length or 0, position.samples
        if position.order and position.length in (None, length):
            _, samples = position.order.without_padding(length, samples)
        return self.batching.count(max(length - samples, 0))

    def batches_left(self, limit: int) -> int:
        """In this epoch, counted up to a limit."""
        self._top_up(limit)
        return min(len(self._upcoming), limit)

    def drawn_indices(self) -> list[object]:
        """The next ones, if a sampler of the user's own has drawn them from the generators that we seed."""
        generators = self._sampler_generators
        has_drawn = generators is not None and generators.get() != self._sampler_seeded
        return [index for sampled in self._upcoming for index in sampled.indices] if has_drawn else []

    def change_since(self, saved: DataPosition) -> str | None:
        change, now = super().change_since(saved), self._own_order()
        if change or not (now and saved.order and saved.samples):
            return change
        if (saved.order.kind == "sequential") != (now.kind == "sequential"):
            return "the data is shuffled in only one of the two jobs"
        if saved.order.kind == now.kind == "shuffled" and saved.order.seed != now.seed:
            return f"the seed of the data's order has changed from {saved.order.seed} to {now.seed}"
        return None

    def continue_after(self, state: LoaderState) -> None:
        super().continue_after(state)
        self._sampler.set_counters(state.counters)
        self._sampler.stateful.set(state.objects.get("sampler", {}).get("now", {}))
        self._sampler.shuffled.restore(state.objects.get("shuffled", {}), "now")

    def state(self) -> LoaderState:
        if self.position.probes and self._watch.has_changed():  # as by a curriculum
            self.position = self.position.after(probes=())
        state = super().state()
        if self._is_cutting and self.source.is_isolated:
            return replace(state, held_rng={})  # they are seeded for each batch, and may differ by rank
        objects = {**state.objects, **self._sampler.objects(self._upcoming, self.batching)}
        return replace(state, counters=self._sampler.counters(), objects=objects)

    def _start_epoch(self, skip_to: LoaderState | None) -> Iterator[Batch]:
        start = skip_to.position if skip_to else DataPosition(self.position.epoch + 1)
        objects = skip_to.objects if skip_to else {}
        sampler = self._loader.batch_sampler
        inner = None if hasattr(sampler, "set_epoch") else getattr(sampler, "sampler", None)
        self._sampler.shuffled.restore(objects.get("shuffled", {}), "origin")
        self._sampler.shuffled.begin_epoch()
        self.source.set_epoch(self.source.dataset, start.epoch, self._held_by_data)
        for member in sampler, inner:
            self.source.set_epoch(member, start.epoch, {})
        if skip_to:
            self._restore_objects(objects)
            self.divergence = self._length_change(start) or self.change_since(start)
        # Each worker's copy of the data has a state of its own.
        workers = self._workers if objects.get("snapshots") else self._loader.num_workers
        self._upcoming.clear()
        order = self._own_order()
        wants_cut = self.cuts_batches or (start.order is not None and start.order.kind == "shuffled")
        if order and wants_cut and start.samples is not None and (start.order or not start.samples):
            self._cut(start, order if self.divergence else start.order or order)
        else:
            self._sample(start, objects, is_new=not (skip_to and start.origin_rng), workers=workers)
        self._top_up(self._lookahead(workers))
        self._open_reader(
            start.epoch, workers, bool(workers) and loaders.has_persistent_workers(self._loader)
        )
        self._probe(start)
        self.is_exhausted = not self._upcoming
        return self._batches()

    def _cut(self, start: DataPosition, order: Order) -> None:
        length, self._is_cutting = self.length or 0, True
        order, samples = order.without_padding(length, min(start.samples or 0, length))
        lookup = order.lookup(length, start.epoch, start.origin_rng)
        origin_rng = start.origin_rng if order.kind == "numpy" else None
        self.position = DataPosition(
            start.epoch,
            samples,
            length,
            order,
            (),
            self.position.seeding,
            start.batches,
            origin_rng=origin_rng,
        )
        self._sampled = (Sampled(*batch) for batch in batches_of(lookup, length, samples, self.batching))

    def _sample(self, start: DataPosition, objects: Mapping[str, Any], is_new: bool, workers: int) -> None:
        sampler, seeding, self._is_cutting = self._sampler, self.position.seeding, False
        sampler.set_counters(start.origin_counters)
        if start.origin_rng:
            self.rng.set(start.origin_rng)
        elif start.samples or start.batches:
            self._repeat_shuffles(start.epoch, workers)
        if seeding != SEEDED and workers and is_new:
            self._draw_as_workers_do(start.epoch)
        self.position = DataPosition(
            start.epoch,
            0,
            self.length,
            self._sampler_order(),
            seeding=seeding,
            origin_rng=self.rng.get(),
            origin_counters=sampler.counters(),
        )
        if self.source.is_isolated:
            self._sampler_generators = generators = PrivateGenerators({})
            generators.seed(self.source.label(start.epoch, "sampler"))
            self._sampler_seeded = generators.get()
            run: Run = generators.run
        else:
            # Not those that the dataset holds, which the thread may have seeded for a batch.
            run = DataRng(self._held_by_sampler if seeding == SEEDED else self._held).branch().run
        self.position, self._sampled = sampler.start(run, self.position, start, objects, self.batching)
        if not sampler.is_at(self.position, start):
            self.divergence = self.divergence or "other batches, or too few, lead to the saved position"

    def _repeat_shuffles(self, epochs: int, workers: int) -> None:
        """With no saved state, the best estimate is that only the earlier epochs' shuffles have drawn."""
        if (order := self._sampler_order()) and order.kind == "numpy":
            for epoch in range(epochs):
                if workers:
                    self._draw_as_workers_do(epoch)
                next(iter(self._loader.batch_sampler), None)
            if workers and self.position.seeding == SEEDED:
                self._draw_as_workers_do(epochs)

    def _draw_as_workers_do(self, epoch: int) -> None:
        if not (epoch and loaders.has_persistent_workers(self._loader)):
            loaders.draw_worker_seed()

    def _probe(self, start: DataPosition) -> None:
        """Load a few samples, to notice at a resume if other ones have their indices."""
        if self.source.stateful() or not self.length or self.position.seeding != SEEDED:
            return
        if self.position.order is None and not all(type(i) is int for s in self._upcoming for i in s.indices):
            return
        saved = dict(start.probes) if start.length == self.length else {}
        # What stands at the indices that were trained on no longer matters, if the rest is the same.
        is_in_order = self.position.order is not None and self.position.order.kind == "sequential"
        first = (start.samples or 0) if is_in_order and saved else 0
        wanted = saved or dict.fromkeys(self._probed_indices())
        with self._watch.ignoring_changes():
            probes = dict(self._run(("probe", {index: wanted[index] for index in wanted if index >= first})))
        if start.samples and any(saved.get(index, digest) != digest for index, digest in probes.items()):
            self.divergence = self.divergence or "the dataset has other samples at the same indices"
        self.position = self.position.after(probes=tuple(probes.items()))

    def _probed_indices(self) -> list[int]:
        """The last of a shuffled epoch, or else some from all parts of the dataset."""
        length, order = self.length or 0, self.position.order
        if order and order.kind == "shuffled":
            lookup = order.lookup(length, self.position.epoch, None)
            return next(batches_of(lookup, length, max(length - _PROBES, 0), Batching(_PROBES)))[0]
        return sorted({max((number + 1) * length // _PROBES - 1, 0) for number in range(_PROBES)})

    def _batches(self) -> Iterator[Batch]:
        reader, lookahead = self._active, self._lookahead(self._workers)
        workers, submitted = max(self._workers, 1), 0  # of the upcoming batches
        while self._upcoming:
            self._top_up(lookahead + 1)
            for sampled in islice(self._upcoming, submitted, lookahead + 1):
                number = self.position.batches + submitted
                reader.submit(("load", self._label(sampled, number), sampled.indices), number % workers)
                submitted += 1
            batch, snapshot = reader.result()
            if snapshot:
                self._snapshots[str(self.position.batches % workers)] = snapshot
            _, samples, digest, index_sum = self._upcoming.popleft()
            submitted -= 1
            self.position = self.position.after(
                samples=samples, batches=self.position.batches + 1, last_digest=digest, index_sum=index_sum
            )
            self.is_exhausted = not self._upcoming  # not by the sampler's length, which may be an estimate
            yield batch
        self.finish_epoch()

    def _label(self, sampled: Sampled, number: int) -> str:
        """Not by rank: tensor-parallel ranks read the same samples, and must get the same batch."""
        if self.position.seeding == SEEDED:
            first = sampled.digest or sampled.indices[0]
            return self.source.label(self.position.epoch, sampled.samples, first)
        return f"{self.source.seed}/{self.position.epoch}/{number}/{digests.of_indices(sampled.indices)}"

    def _top_up(self, count: int) -> None:
        self._upcoming.extend(islice(self._sampled, max(count - len(self._upcoming), 0)))

    def _lookahead(self, workers: int) -> int:
        """At a resume the sampler starts as far ahead of the position as it was at the save."""
        if not workers and self.position.seeding != SEEDED:
            return 1
        return int(self._loader.prefetch_factor * max(workers, 1))

    def _shared_generators(self, workers: int) -> DataGenerators:
        return BatchSeededGenerators(self.rng) if workers else DataGenerators()

    def _sampler_order(self) -> Order | None:
        if self._loader.batch_sampler is None:
            return Order("sequential")
        return None if self.length is None else samplers.order_of(self._loader.batch_sampler, self.length)

    def _own_order(self) -> Order | None:
        if (order := self._sampler_order()) is None or self._sampler.stateful:
            return None
        return order if order.kind == "sequential" else Order("shuffled", self.source.seed)
