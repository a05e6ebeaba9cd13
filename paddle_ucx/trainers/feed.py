"""A trainer's batches, drawn so that a resumed job can draw them again.

Paddle's loader reads ahead on a thread that shares the global generators with the training step, and seeds
its workers once. Neither can be put back, so here each batch has a state that can.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from paddle_ucx.backend import loaders, tensors
from paddle_ucx.backend.loaders import Loader
from paddle_ucx.checkpoint import checksums
from paddle_ucx.checkpoint.transfer import stream_bytes
from paddle_ucx.errors import some_of
from paddle_ucx.rng import providers
from paddle_ucx.rng.streams import Branch, States, Streams
from paddle_ucx.trainers.search import generators_in
from paddle_ucx.trainers.seeding import seeded_loader

_SAMPLER_FIELDS = ("epoch", "consumed_samples")
_DIGESTED_BYTES = 64 << 10  # of each tensor in a batch
_SLOW_SECONDS, _SLOW_SHARE = 10.0, 0.1
_END = object()
_log = logging.getLogger("paddle_ucx")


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
    ends_epoch: bool = False


class Feed:
    def __init__(self, loader: Loader, accumulation: int) -> None:
        self._generators = generators_in(loader)
        self.streams = Streams(self._generators)
        self.epoch = -1
        self.in_epoch = 0
        self.place = Place()
        self.replay: Replay | None = None
        self.at_the_end = False  # of the epoch, as far as is known
        self._loader, self._accumulation = loader, accumulation
        self._last_step: tuple[Place, States] | None = None
        self._created, self._waited, self._has_hinted = time.monotonic(), 0.0, False

    def batches(self) -> Iterator[Any]:
        """One epoch."""
        self.at_the_end, self.in_epoch, self._last_step = False, 0, None
        asked = time.monotonic()
        for batch in self._read():
            self._note_wait(time.monotonic() - asked)
            self.in_epoch += 1
            if batch is not _END:
                yield batch
            self._note_step()
            asked = time.monotonic()
        self.at_the_end = True
        if self.replay and not self.in_epoch:  # the trainer gives up on an empty epoch
            self.replay.diverged()

    def before_leftovers(self) -> tuple[Place, States] | None:
        """The last step's end, if batches followed it: their gradients go on into the next epoch."""
        return self._last_step if self.in_epoch % self._accumulation else None

    def own_states(self) -> States:
        found = generators_in(self._loader)
        known = set(map(id, self._generators.values()))
        if late := [
            path for path, one in found.items() if path not in self._generators and id(one) not in known
        ]:
            _log.warning(
                "%s did not exist when training began, so a resume may not be exact. Create them earlier.",
                some_of(late),
            )
            self._generators |= found
        return self.streams.get_own()

    def sampler_fields(self) -> dict[str, int]:
        fields = getattr(self._loader.batch_sampler, "__dict__", {})
        return {name: fields[name] for name in _SAMPLER_FIELDS if type(fields.get(name)) is int}

    def set_sampler_fields(self, fields: dict[str, int]) -> None:
        for name in fields.keys() & self.sampler_fields().keys():
            setattr(self._loader.batch_sampler, name, fields[name])

    def _read(self) -> Iterator[Any]:
        raise NotImplementedError

    def _note_step(self) -> None:
        if self._accumulation > 1 and not self.replay and not self.in_epoch % self._accumulation:
            self._last_step = self.place, self.streams.get()

    def _note_wait(self, seconds: float) -> None:
        if self._loader.num_workers or self.replay or self._has_hinted:
            return
        self._waited += seconds
        if self._waited > max(_SLOW_SECONDS, _SLOW_SHARE * (time.monotonic() - self._created)):
            self._has_hinted = True
            _log.warning("Training waits for its data, which is not read ahead. Set dataloader_num_workers.")

    def _arrive(self, replay: Replay) -> None:
        self.replay = None
        if replay.place.last not in (None, self.place.last):
            replay.diverged()
        replay.arrive()
        self._note_step()


class StreamFeed(Feed):
    """Iterable data, which can only be read again from its start. The trainer passes over the batches."""

    _branch: Branch | None = None
    _hidden = 0

    def _read(self) -> Iterator[Any]:
        if self._branch is None:
            if self.replay and self.replay.place.start:
                self.streams.set(self.replay.place.start)
            self.place, self._branch = Place(start=self.streams.get()), self.streams.branch()
            if self.replay and not self.replay.place.taken:
                self._arrive(self.replay)
        loader, branch = self._loader, self._branch
        source = branch.run(
            lambda: (loaders.stock_iteration if loader.num_workers else loaders.on_this_thread)(loader)
        )
        while (batch := branch.run(lambda: next(source, _END))) is not _END:
            self.place = replace(self.place, taken=self.place.taken + 1, last=_batch_digest(batch))
            yield _END if self._is_hidden() else batch
            if (replay := self.replay) and replay.place.taken == self.place.taken:
                self._arrive(replay)
                if replay.ends_epoch:
                    return

    def _is_hidden(self) -> bool:
        """The trainer skips whole steps, so the odd batches go unseen. An epoch must show its first."""
        odd = self.replay.place.taken % self._accumulation if self.replay else 0
        hide = self.in_epoch > 0 and self._hidden < odd
        self._hidden += hide
        return hide


class SampledFeed(Feed):
    """Data with a length. A replay runs only the sampler, and loads nothing."""

    def __init__(self, loader: Loader, accumulation: int, seed: int) -> None:
        super().__init__(loader, accumulation)
        self._seed = seed
        self._digests: deque[str] = deque()  # of the batches that are sampled and not yet taken
        self._before_workers: States | None = None
        self._with_workers: Loader | None = None

    def _read(self) -> Iterator[Any]:
        self._digests.clear()
        source = self._from_workers() if self._loader.num_workers else self._from_this_thread()
        # Only now is the sampler as far ahead as it was at the save.
        if self.replay:
            self._arrive(self.replay)
        for batch in source:
            self.place = replace(self.place, taken=self.place.taken + 1, last=self._digests.popleft())
            # A sampler's length may be an estimate.
            self.at_the_end = not self._digests
            yield batch

    def _from_this_thread(self) -> Iterator[Any]:
        indices = self._indices()
        one_behind = pairwise(chain([next(indices, _END)], indices, [_END]))
        return loaders.on_this_thread(self._loader, (one for one, _ in one_behind if one is not _END))

    def _from_workers(self) -> Iterator[Any]:
        lasting = loaders.keeps_workers(self._loader)
        # Workers that last draw their seed in the first epoch only, and so must those of a resumed job.
        if lasting and self.epoch:
            self._before_workers = self.streams.get()
        if self._with_workers is None or not lasting:
            self._with_workers = seeded_loader(self._loader, self.streams, self._seeded_indices)
        return loaders.stock_iteration(self._with_workers)

    def _seeded_indices(self) -> Iterator[tuple[str, Any]]:
        number = None
        for indices in self._indices():
            number = self.place.taken if number is None else number + 1
            # Not by rank: tensor-parallel ranks read the same samples, and must get the same batch.
            yield f"{self._seed}/{self.epoch}/{number}/{self._digests[-1]}", indices

    def _indices(self) -> Iterator[Any]:
        if self._before_workers:
            self.streams.set(self._before_workers, same_process=True)
            self._before_workers = None
        taken = self.replay.place.taken if self.replay else 0
        if self.replay:
            self._rewind(self.replay.place)
        self.place = Place(start=self.streams.get(), sampler=self.sampler_fields())
        jumped, branch = self._jump(taken - 1), self.streams.branch()
        source = branch.run(lambda: iter(self._loader.batch_sampler))
        if taken:
            last = branch.run(lambda: next(islice(source, taken - 1 - jumped, None), None))
            self.place, self.in_epoch = replace(self.place, taken=taken, last=_index_digest(last)), taken
        if jumped:
            self.set_sampler_fields({"consumed_samples": self.place.sampler["consumed_samples"]})
        while (indices := branch.run(lambda: next(source, _END))) is not _END:
            self._digests.append(_index_digest(indices))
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
        name = f"{getattr(iterate, '__module__', '')}.{iterate.__qualname__}"
        if batches < 1 or not name.endswith(".utils.batch_sampler.DistributedBatchSampler.__iter__"):
            return 0
        sampler.consumed_samples += batches * sampler.batch_size * sampler.nranks
        return batches


def _index_digest(indices: Any) -> str:
    return checksums.digest([ascii(providers.plain(indices)).encode()])


def _batch_digest(batch: Any) -> str:
    """Of its tensors alone: other fields may hold a time or an id."""
    streams = (stream_bytes(tensors.memory_of(one), _DIGESTED_BYTES) for one in loaders.tensors_in(batch))
    return checksums.digest(next(stream, b"")[:_DIGESTED_BYTES] for stream in streams)
