"""Running a batch sampler for one epoch, from its start or from a saved position."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import getattr_static
from itertools import chain, islice
from typing import Any, NamedTuple

from paddle_ucx.backend.loaders import Indices, Loader
from paddle_ucx.data import digests, samplers
from paddle_ucx.data.order import Batching
from paddle_ucx.data.position import DataPosition, SamplerCounters
from paddle_ucx.data.shuffled_lists import ShuffledLists
from paddle_ucx.data.stateful import StatefulObjects, comparable

Run = Callable[[Callable[[], Any]], Any]  # calls a function under the generators that the sampler draws from

_COUNTERS = ("epoch", "consumed_samples")


class Sampled(NamedTuple):
    """A batch's indices, and the fields of the position after it."""

    indices: Indices
    samples: int
    digest: str | None = None
    index_sum: int | None = None


class SamplerRun:
    """A loader's batch sampler. It gets back to a position by starting that epoch as it did, and skipping."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.shuffled = ShuffledLists(loader)
        self._origin: dict[str, Any] = {}  # its state dict as the epoch began

    @property
    def stateful(self) -> StatefulObjects:
        return StatefulObjects({"sampler": self._loader.batch_sampler})

    def counters(self) -> SamplerCounters:
        return {path: getattr(holder, name) for path, (holder, name) in self._counter_fields().items()}

    def set_counters(self, counters: SamplerCounters) -> None:
        for path, (holder, name) in self._counter_fields().items():
            if path in counters:
                setattr(holder, name, counters[path])

    def _counter_fields(self) -> dict[str, tuple[object, str]]:
        return {
            prefix + name: (holder, name)
            for prefix, holder in samplers.with_inner(self._loader.batch_sampler).items()
            for name in _COUNTERS
            if type(getattr_static(holder, name, None)) is int
        }

    def objects(self, upcoming: Iterable[Sampled], batching: Batching) -> dict[str, Any]:
        """Its state is from after the `upcoming` batches, and may have changed since it gave them."""
        if not (stateful := self.stateful):
            return {"shuffled": shuffled} if (shuffled := self.shuffled.state()) else {}
        batches, sizes = [list(sampled.indices) for sampled in upcoming], list(batching[:2])
        return {
            "sampler": {"origin": self._origin, "now": stateful.get(), "upcoming": batches, "sizes": sizes}
        }

    def start(
        self,
        run: Run,
        origin: DataPosition,
        target: DataPosition,
        objects: Mapping[str, Any],
        batching: Batching,
    ) -> tuple[DataPosition, Iterator[Sampled]]:
        """The position that it has reached on the way to `target`, and the batches from there."""
        stateful, saved = self.stateful, objects.get("sampler")
        if saved:
            stateful.set(saved["origin"])
        self._origin = stateful.get()
        position, batches = run(lambda: self._skip(origin, target, batching))
        upcoming: list[Indices] = []
        if saved:
            if has_same_sizes := saved["sizes"] == list(batching[:2]):
                upcoming = saved["upcoming"]
                run(lambda: list(islice(batches, len(upcoming))))
            # A state that the skipping has moved is a position, and the saved one is in other batches.
            if has_same_sizes or comparable(stateful.get()) == comparable(self._origin):
                stateful.set(saved["now"])
            position = position.after(last_digest=target.last_digest, index_sum=target.index_sum)
        return position, _numbered(chain(upcoming, _drawn(run, batches)), position, batching)

    @staticmethod
    def is_at(reached: DataPosition, target: DataPosition) -> bool:
        if target.samples is None:
            return reached.batches == target.batches and target.last_digest in (None, reached.last_digest)
        if target.order is None:
            return reached.samples == target.samples and target.index_sum in (None, reached.index_sum or 0)
        return reached.samples == target.samples and target.last_digest in (None, reached.last_digest)

    def _skip(
        self, origin: DataPosition, target: DataPosition, batching: Batching
    ) -> tuple[DataPosition, Iterator[Indices]]:
        sampler, count, total, last = self._loader.batch_sampler, 0, 0, None
        wanted = None if target.samples is None else target.samples // batching.replicas
        if samplers.can_jump(sampler):
            # It counts through all ranks' samples, which takes minutes in a large job.
            count = max((target.batches if wanted is None else wanted // batching.batch_size) - 1, 0)
        taken = count * batching.batch_size
        if count:
            sampler.consumed_samples += count * batching.global_size
        batches: Iterator[Indices] = iter(sampler)
        is_summed = origin.order is None and not samplers.can_jump(sampler)
        while count < target.batches if wanted is None else taken < wanted:
            if (batch := next(batches, None)) is None:
                break
            last = batch if wanted is None else batch[: wanted - taken]
            count, taken = count + 1, taken + len(last)
            total += digests.sum_of_indices(last) if is_summed else 0
            if len(last) < len(batch):
                batches = _recut(chain([batch[len(last) :]], batches), len(batch))
        if samplers.can_jump(sampler):
            self.set_counters({"consumed_samples": origin.origin_counters["consumed_samples"]})
        reached = origin.after(
            samples=taken * batching.replicas,
            batches=count,
            last_digest=digests.of_indices(last) if count else None,
            index_sum=total % digests.MODULUS if is_summed else None,
        )
        return reached, batches


def _drawn(run: Run, batches: Iterator[Indices]) -> Iterator[Indices]:
    while (batch := run(lambda: next(batches, None))) is not None:
        yield batch


def _numbered(batches: Iterator[Indices], position: DataPosition, batching: Batching) -> Iterator[Sampled]:
    samples, total = position.samples or 0, position.index_sum
    for indices in batches:
        samples += len(indices) * batching.replicas
        if total is not None:
            total = (total + digests.sum_of_indices(indices)) % digests.MODULUS
        yield Sampled(indices, samples, digests.of_indices(indices), total)


def _recut(batches: Iterator[Indices], size: int) -> Iterator[Indices]:
    indices = chain.from_iterable(batches)
    while batch := list(islice(indices, size)):
        yield batch
