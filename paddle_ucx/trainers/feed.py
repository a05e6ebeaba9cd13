"""A trainer's batches, drawn so that a resumed job can draw them again.

Paddle's loader reads ahead on a thread that shares the global generators with the training step, and seeds
its workers once. Neither can be put back, so here each batch has a state that can.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from paddle_ucx.backend import layers, loaders
from paddle_ucx.backend.loaders import Loader
from paddle_ucx.checkpoint import checksums
from paddle_ucx.rng import providers
from paddle_ucx.rng.streams import Branch, States, Streams

_SAMPLER_FIELDS = ("epoch", "consumed_samples")
_SEARCH_DEPTH = 4
_END = object()


@dataclass(frozen=True)
class Place:
    """How far the data has been read: within the epoch if it has a length, else since training began."""

    taken: int = 0
    last: str | None = None  # a digest of the last batch
    start: States | None = None  # the generators when that reading began
    sampler: dict[str, int] = field(default_factory=dict)  # and the sampler's counters


class Replay(NamedTuple):
    place: Place
    arrive: Callable[[], None]  # called when the place is reached
    diverged: Callable[[], None]  # called before that, if other batches lead there


class Feed:
    def __init__(self, loader: Loader, accumulation: int) -> None:
        self.streams = Streams(_generators_in(loader))
        self.epoch = 0
        self.place = Place()
        self.replay: Replay | None = None
        self.exhausted = False
        self._loader, self._accumulation = loader, accumulation
        self._in_epoch = 0
        self._last_step: tuple[Place, States] | None = None

    def batches(self) -> Iterator[Any]:
        """One epoch."""
        self.exhausted, self._in_epoch, self._last_step = False, 0, None
        for batch in self._read():
            self._in_epoch += 1
            if batch is not _END:
                yield batch
            if not self._in_epoch % self._accumulation and self._may_end_within_a_step():
                self._last_step = self.place, self.streams.get()
        self.exhausted = True

    def before_leftovers(self) -> tuple[Place, States] | None:
        """The last step's end, if batches followed it: their gradients go on into the next epoch."""
        return self._last_step if self._in_epoch % self._accumulation else None

    def sampler_fields(self) -> dict[str, int]:
        fields = getattr(self._loader.batch_sampler, "__dict__", {})
        return {name: fields[name] for name in _SAMPLER_FIELDS if type(fields.get(name)) is int}

    def set_sampler_fields(self, fields: dict[str, int]) -> None:
        for name in fields.keys() & self.sampler_fields().keys():
            setattr(self._loader.batch_sampler, name, fields[name])

    def _read(self) -> Iterator[Any]:
        raise NotImplementedError

    def _may_end_within_a_step(self) -> bool:
        raise NotImplementedError

    def _arrive(self, replay: Replay) -> None:
        self.replay = None
        if replay.place.last not in (None, self.place.last):
            replay.diverged()
        replay.arrive()


class StreamFeed(Feed):
    """Iterable data, which can only be read again from its start. The trainer passes over the batches."""

    _branch: Branch | None = None
    _hidden = 0

    def _read(self) -> Iterator[Any]:
        if self._branch is None:
            if self.replay and self.replay.place.start:
                self.streams.set(self.replay.place.start)
            self.place, self._branch = Place(start=self.streams.get()), self.streams.branch()
            self._arrive_if_there()
        loader, branch = self._loader, self._branch
        source = branch.run(lambda: iter(loader) if loader.num_workers else loaders.on_this_thread(loader))
        while (batch := branch.run(lambda: next(source, _END))) is not _END:
            self.place = replace(
                self.place, taken=self.place.taken + 1, last=checksums.digest(loaders.contents(batch))
            )
            yield _END if self._is_hidden() else batch
            self._arrive_if_there()

    def _is_hidden(self) -> bool:
        """The trainer skips whole steps, so the odd batches go unseen. An epoch must show its first."""
        hide = bool(
            self.replay and self._in_epoch and self._hidden < self.replay.place.taken % self._accumulation
        )
        self._hidden += hide
        return hide

    def _arrive_if_there(self) -> None:
        if self.replay and self.replay.place.taken == self.place.taken:
            self._arrive(self.replay)

    def _may_end_within_a_step(self) -> bool:
        return self._accumulation > 1 and not self.replay


class SampledFeed(Feed):
    """Data with a length. A replay runs only the sampler, and loads nothing."""

    def __init__(self, loader: Loader, accumulation: int, seed: int) -> None:
        super().__init__(loader, accumulation)
        self.length, self._seed = len(loader), seed
        self._digests: deque[str] = deque()
        self._before_workers: States | None = None
        self._with_workers = loaders.with_source(
            loader, _SeededDataset(loader.dataset, self.streams), _Sampler(self._seeded_indices, self.length)
        )

    def _read(self) -> Iterator[Any]:
        self._digests.clear()
        if not self._loader.num_workers:
            source = loaders.on_this_thread(self._loader, self._indices())
        else:
            # Workers that last draw their seed in the first epoch only, and so must those of a resumed job.
            if self.epoch and loaders.keeps_workers(self._loader):
                self._before_workers = self.streams.get()
            source = iter(self._with_workers)
        for batch in source:
            self.place = replace(self.place, taken=self.place.taken + 1, last=self._digests.popleft())
            yield batch

    def _may_end_within_a_step(self) -> bool:
        return 0 < self.length - self.place.taken < self._accumulation

    def _indices(self) -> Iterator[Any]:
        replay, sampler = self.replay, self._loader.batch_sampler
        if self._before_workers:
            self.streams.set(self._before_workers, same_process=True)
            self._before_workers = None
        if replay:
            self._rewind(replay.place)
        self.place = Place(start=self.streams.get(), sampler=self.sampler_fields())
        skipped = self._jump(replay.place.taken - 1) if replay else 0
        branch = self.streams.branch()
        source = branch.run(lambda: iter(sampler))
        if replay and replay.place.taken:
            last = branch.run(lambda: next(islice(source, replay.place.taken - 1 - skipped, None), None))
            self.set_sampler_fields(
                {"consumed_samples": self.place.sampler["consumed_samples"]} if skipped else {}
            )
            self.place = replace(self.place, taken=replay.place.taken, last=_digest(last))
            self._in_epoch = self.place.taken
            self._arrive(replay)
            if self._may_end_within_a_step():
                self._last_step = self.place, self.streams.get()
        while (indices := branch.run(lambda: next(source, _END))) is not _END:
            if self.replay:  # the epoch starts anew, and its shuffle must not move the restored state
                self._arrive(self.replay)
            self._digests.append(_digest(indices))
            yield indices

    def _rewind(self, place: Place) -> None:
        sampler = self._loader.batch_sampler
        self.set_sampler_fields(place.sampler)
        if place.start:
            self.streams.set(place.start)
        elif place.taken and loaders.shuffles_globally(sampler):
            # With no record, the best guess is that only the earlier epochs' shuffles have drawn.
            for _ in range(self.epoch):
                next(iter(sampler), None)
                if self._loader.num_workers and not loaders.keeps_workers(self._loader):
                    loaders.draw_worker_seed()

    def _jump(self, batches: int) -> int:
        """The libraries' sampler for pretraining counts through every rank's samples, but can start late."""
        sampler = self._loader.batch_sampler
        iterate = type(sampler).__iter__
        if batches < 1 or not f"{iterate.__module__}.{iterate.__qualname__}".endswith(
            ".utils.batch_sampler.DistributedBatchSampler.__iter__"
        ):
            return 0
        sampler.consumed_samples += batches * sampler.batch_size * sampler.nranks
        return batches

    def _seeded_indices(self) -> Iterator[list[Any]]:
        number = None
        for first, *rest in self._indices():
            number = self.place.taken if number is None else number + 1
            # Not by rank: tensor-parallel ranks read the same samples, and must get the same batch.
            yield [_FirstOfBatch(first, f"{self._seed}/{self.epoch}/{number}/{self._digests[-1]}"), *rest]


class _FirstOfBatch(NamedTuple):
    sample: Any
    seed: str


class _SeededDataset:
    def __init__(self, dataset: Any, streams: Streams) -> None:
        self._dataset, self._streams = dataset, streams

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, _FirstOfBatch):
            self._streams.seed_host(index.seed)
            index = index.sample
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        """For a worker_init_fn, which reaches the dataset through get_worker_info."""
        if name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_dataset", "_streams") and name not in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._dataset, name, value)


class _Sampler:
    def __init__(self, iterate: Callable[[], Iterator[Any]], length: int) -> None:
        self._iterate, self._length = iterate, length

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def __len__(self) -> int:
        return self._length


def _digest(indices: Any) -> str:
    return checksums.digest([ascii(providers.plain(indices)).encode()])


def _generators_in(loader: Loader) -> dict[str, object]:
    """Those that the dataset, the sampler and the collator hold as attributes, or their attributes do."""
    level = {"dataset": loader.dataset, "sampler": loader.batch_sampler, "collator": loader.collate_fn}
    found, seen = {}, set()
    for _ in range(_SEARCH_DEPTH):
        members: dict[str, Any] = {}
        for path, owner in level.items():
            if id(owner) in seen or isinstance(owner, type | ModuleType) or layers.is_layer(owner):
                continue
            seen.add(id(owner))
            if providers.is_host_generator(owner):
                found[path] = owner
            else:
                members |= {f"{path}.{name}": one for name, one in getattr(owner, "__dict__", {}).items()}
        level = members
    return found
