"""`DataLoader`."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from paddle_ucx import rng
from paddle_ucx._util.jsontext import checksum
from paddle_ucx.backend import loaders, ranks
from paddle_ucx.backend.loaders import Batch, Loader
from paddle_ucx.data import digests, replica_check, samplers
from paddle_ucx.data.fetcher import Source
from paddle_ucx.data.iterable import IterableLoader
from paddle_ucx.data.loader import ResumableLoader
from paddle_ucx.data.map_style import MapStyleLoader
from paddle_ucx.data.order import Batching
from paddle_ucx.data.position import DataPosition, LoaderState
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.errors import CheckpointError, DataChangedError, UnavailableError

_FORMAT, _VERSION = "paddle-ucx-loader", 1
_DISTINCT_INDICES = 4  # fewer may be equal on two replicas by chance
_counts: dict[str, Iterator[int]] = defaultdict(count)  # of the loaders so far, by their dataset's class
_log = logging.getLogger("paddle_ucx")


class DataLoader(Loader):  # type: ignore[misc]
    """`paddle.io.DataLoader` with a position that `save` and `resume` keep: pass it in `state`.

    Iterating gives the rest of the current epoch. `batch_size` is for each data-parallel replica.

    Args:
        seed: With the epoch, it decides the order and the data's random numbers. The same on all ranks.
        num_replicas: How many replicas the samples are dealt to, if not the job's data-parallel ones.
            Give 1 for a dataset that shards itself.
        rank: This replica's number among those.
        allow_changed_data: Whether a resume on a changed dataset starts the saved epoch anew. Else it raises.
    """

    def __init__(
        self,
        *arguments: Any,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        allow_changed_data: bool = False,
        **named: Any,
    ) -> None:
        super().__init__(*arguments, **named)
        if not isinstance(seed, int):
            raise ValueError(f"seed must be an integer, the same on every rank, and not {seed!r}")
        if num_replicas == 1 and rank is None:
            rank = 0
        if (num_replicas, rank) != (None, None) and not (num_replicas and rank in range(num_replicas)):
            raise ValueError(f"Give both num_replicas and a rank below it, not {num_replicas} and {rank}")
        if len(self.places) > 1:
            raise ValueError("A rank's loader takes one place. Start a rank for each device with launch")
        self.seed, self._allows_change = seed, allow_changed_data
        self._replicas = None if num_replicas is None or rank is None else (num_replicas, rank)
        self._resumable: ResumableLoader | None = None
        self._batches: Iterator[Batch] | None = None  # of the epoch that has begun
        # Where the next `_resumable` starts, and whether that state's epoch has ended.
        self._saved: LoaderState | None = None
        self._has_ended = False
        self._last_loop: object = None  # that has taken two batches in a row
        self.batches_given = 0  # to all loops
        self._epoch_end_notes: list[Callable[[], None]] = []
        self._index_sums: dict[str, int] = {}  # by replica, of a saved position that is still to be reached
        # The same on all ranks, unless they make loaders of this class of dataset in other orders.
        kind = type(self.dataset).__name__
        self._unchecked_name = None if self._replicas else f"{kind}/{next(_counts[kind])}"

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It advances when a loop over this loader runs out of batches."""
        position = self._position
        return (position.epoch if position else 0) + self._has_ended

    @property
    def batch_index(self) -> int:
        """Of the next batch in its epoch, for `enumerate(loader, loader.batch_index)`."""
        position = self._position
        if not position or self._has_ended:
            return 0
        loader = self._resumable or self.resumable()
        if isinstance(loader, MapStyleLoader):
            return max(len(self) - loader.batches_after(position), 0)
        return position.batches

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of that epoch. If it is the current one, the position stays."""
        if epoch == self.epoch + 1 and not self._has_ended and (self._resumable or self._saved):
            self._batches, self._has_ended = None, True
        elif epoch != self.epoch:
            self._start_at(LoaderState(DataPosition(epoch - 1)), has_ended=True)

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        if loaders.is_iterable(self):
            # Not Paddle's ValueError, at which `list` and tqdm fail.
            raise TypeError("A loader of an iterable dataset has no length")
        sampler = self.batch_sampler
        if sampler is not None and not samplers.order_of(sampler, len(self.dataset)):
            return int(super().__len__())
        return self._batching().count(len(self.dataset))

    def __iter__(self) -> Iterator[Batch]:
        self._end_if_exhausted(self._batches)
        if self._batches is None:
            self._batches = self._begin_epoch()
        batches = self._batches
        # Saved at its last batch, an epoch ends with one empty loop, also where `zip` never asks it.
        self._end_if_exhausted(batches)
        return iter(()) if self._batches is None else self._iterate(batches)

    def state_dict(self) -> dict[str, Any]:
        """The position, and the state of a dataset, sampler or collator that offers `state_dict`."""
        if self._resumable:
            self._resumable.warn_of_late_generators()
        state = self._state() or self.resumable().state()
        position, batching = state.position, self._batching()
        sums = {} if position.index_sum is None else {str(batching.replica): position.index_sum}
        # Only the sums differ by replica, and a checkpoint joins dicts by key.
        stored = replace(state, position=position.after(last_digest=None, index_sum=None)).to_json()
        return stored | {
            "format": _FORMAT,
            "version": _VERSION,
            "has_ended": self._has_ended or position.epoch < 0,
            "index_sums": self._index_sums or sums,
            "shards": self._own_shards(),
            "objects": dict(state.objects),
        }

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise if `set_state_dict` would."""
        self._parsed(state_dict)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._start_at(*self._parsed(state_dict))
        self._index_sums = dict(state_dict["index_sums"])

    load_state_dict = set_state_dict

    def close(self) -> None:
        """End the workers or the thread. Another loop starts new ones, at the same position."""
        if self.num_workers or not loaders.is_iterable(self):  # a stream would have to be read again
            self._start_at(self._state(), self._has_ended)

    @contextmanager
    def noting_epoch_end(self, note: Callable[[], None]) -> Iterator[None]:
        """Report each epoch's end, while the state is still one that resumes with an empty loop."""
        self._epoch_end_notes.append(note)
        try:
            yield
        finally:
            self._epoch_end_notes.remove(note)

    def resumable(self) -> ResumableLoader:
        """A new reader of this loader's data."""
        batching = self._batching()
        replica = ranks.data_replicas()[1] if batching.replicas == 1 else 0
        source = Source(self, self.dataset, self.seed, is_isolated=True, replica=replica)
        if loaders.is_iterable(self):
            return IterableLoader(source, batching, show_progress=ranks.rank() == 0)
        return MapStyleLoader(source, batching, cuts_batches=True)

    @property
    def _position(self) -> DataPosition | None:
        holder = self._resumable or self._saved
        return holder.position if holder else None

    def _batching(self) -> Batching:
        replicas = self._replicas or ranks.data_replicas()
        batching = Batching(self.batch_size or 1, *replicas, self.drop_last)
        if self.batch_size is not None or (sampler := self.batch_sampler) is None:
            return batching
        given = samplers.batching_of(sampler, batching)
        if hasattr(sampler, "nranks") or not samplers.order_of(sampler, len(self.dataset)):
            return given
        return given._replace(replicas=batching.replicas, replica=batching.replica)

    def _own_shards(self) -> int | None:
        """The job's replicas, if the dataset shards itself among them."""
        return ranks.data_replicas()[0] if self._replicas == (1, 0) else None

    def _iterate(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        # Without workers, a batch that fails halfway has moved the data's own state.
        stateful = self._resumable.source.stateful() if self._resumable and not self.num_workers else None
        before, loop = stateful.get() if stateful else {}, object()
        try:
            for batch in batches:
                if self._unchecked_name:
                    self._check_replicas()
                self.batches_given += 1
                taken, last_loop = self.batches_given, self._last_loop
                yield batch
                if taken == self.batches_given:
                    self._last_loop = loop
                elif self._last_loop not in (loop, last_loop):
                    raise RuntimeError(
                        "Another loop over this DataLoader has taken batches within this one, which would "
                        "never be trained on. Give that loop a loader of its own"
                    )
                before = stateful.get() if stateful else {}
        except GeneratorExit:
            self._end_if_exhausted(batches)
            raise
        except BaseException:
            if stateful:
                stateful.set(before)
            self._start_at(self._state(), has_ended=False)  # another loop gets the batch that failed
            raise
        self._end_if_exhausted(batches)

    def _end_if_exhausted(self, batches: Iterator[Batch] | None) -> None:
        if (
            batches is not None
            and batches is self._batches
            and self._resumable
            and self._resumable.is_exhausted
        ):
            for note in self._epoch_end_notes:
                note()
            self._resumable.finish_epoch()
            self._batches, self._has_ended = None, True

    def _check_index_sums(self, loader: ResumableLoader) -> None:
        """With several replicas, a collective call: whether they have skipped what was trained on."""
        saved, self._index_sums = self._index_sums, {}
        if not saved or self._has_ended or loader.position.index_sum is None:
            return
        is_shared = loader.batching.replicas > 1 and not self._replicas and ranks.have_group()
        coordinator = current_coordinator() if is_shared else Coordinator.local()
        own = {str(loader.batching.replica): loader.position.index_sum}

        def total(by_rank: Mapping[int, Mapping[str, int]]) -> int:
            by_replica = {
                key: value for sums in reversed(list(by_rank.values())) for key, value in sums.items()
            }
            return sum(by_replica.values())

        before, now = (
            coordinator.gather_unique("resuming the data", sums, total)[0] for sums in (saved, own)
        )
        if (before - now) % digests.MODULUS:
            loader.divergence = loader.divergence or "other batches lead to the saved position"

    def _check_replicas(self) -> None:
        loader, name, self._unchecked_name = self._resumable, self._unchecked_name, None
        if loader is None or loader.batching.replicas == 1:
            return
        position = loader.position
        name = f"{name}/{position.epoch}/{position.samples}"
        seen = {"sizes": [self.seed, position.length, position.streams], "samples": position.probes}
        if any(
            replica_check.differs_from_another_rank(f"{name}/{what}", checksum(value))
            for what, value in seen.items()
            if value
        ):
            raise ValueError(
                "The ranks have different data or seeds, so dealing the samples among them would leave some "
                "out. Give all ranks the whole dataset and one seed, or pass num_replicas=1 if the dataset "
                "shards itself. Passing num_replicas and rank turns this check off"
            )
        indices = loader.drawn_indices() if isinstance(loader, MapStyleLoader) else []
        if len(set(map(repr, indices))) >= _DISTINCT_INDICES and replica_check.differs_from_another_rank(
            f"{name}/{digests.of_indices(indices)}", str(loader.batching.replica)
        ):
            raise ValueError(
                "Two replicas get the same batches, since a sampler draws the same random numbers on every "
                "rank. Let it take its rank's share, or pass num_replicas=1 to seed each replica differently"
            )

    def _state(self) -> LoaderState | None:
        if self._resumable is None:
            # The script may have changed the dataset since it got its saved state.
            if (saved := self._saved) and "main" in saved.objects:
                live = Source(self, self.dataset, self.seed).stateful().get()
                live = {path: live[path] for path in live.keys() & saved.objects["main"].keys()}
                return replace(saved, objects={**saved.objects, "main": live})
            return saved
        self._resumable.settle()
        return self._resumable.state()

    def _start_at(self, state: LoaderState | None, has_ended: bool) -> None:
        if self._resumable:
            self._resumable.close()
        self._resumable = self._batches = None
        self._saved, self._has_ended = state, has_ended
        if state:
            self.resumable().continue_after(state)  # the dataset has its state from now on

    def _parsed(self, state_dict: Mapping[str, Any]) -> tuple[LoaderState, bool]:
        try:
            if state_dict["format"] != _FORMAT:
                raise KeyError("format")
            if state_dict["version"] > _VERSION:
                cause = f"its state has format version {state_dict['version']}"
                raise UnavailableError("DataLoader", cause, "Upgrade paddle-ucx")
            state = replace(LoaderState.from_json(state_dict), objects=state_dict["objects"])
            has_ended, _ = state_dict["has_ended"], state_dict["index_sums"]
        except (KeyError, TypeError):
            raise CheckpointError(
                "DataLoader", "this is not the state of one", "Pass it under the name that it was saved with"
            ) from None
        change = self.resumable().change_since(state.position)
        if (shards := state_dict.get("shards")) and shards != (now := self._own_shards() or shards):
            change = f"the dataset shards itself, and the replicas have changed from {shards} to {now}"
        if not change:
            return state, has_ended
        if has_ended or state.is_exhausted:  # between two epochs, no sample can be lost or repeated
            return replace(state, position=DataPosition(state.position.epoch)), True
        return self._after_change(change, state.position.epoch), True

    def _after_change(self, change: str, epoch: int) -> LoaderState:
        """The state after which that epoch starts anew."""
        if not self._allows_change:
            raise DataChangedError(
                "DataLoader",
                change,
                "Resume on the data as it was, or pass allow_changed_data=True to the loader to start "
                f"epoch {epoch} anew on this data",
            )
        _log.warning("Epoch %d starts anew, since %s.", epoch, change)
        return LoaderState(DataPosition(epoch - 1))

    def _begin_epoch(self) -> Iterator[Batch]:
        if self._resumable:
            self._resumable.batching = self._batching()  # the script may have changed it
            batches = self._resumable.read_epoch()
        else:
            loader = self.resumable()
            try:
                batches = _resumed(loader, self._state(), self._has_ended)
                self._check_index_sums(loader)
                if loader.divergence:
                    loader.close()
                    start = LoaderState(DataPosition(self.epoch - 1))
                    # After a whole epoch no sample can be lost, and the script may have set the next files.
                    if not (self._has_ended and self._saved and self._saved.is_exhausted):
                        start = self._after_change(loader.divergence, self.epoch)
                    self._start_at(start, has_ended=True)
                    return self._begin_epoch()
            except BaseException:
                loader.close()
                raise
            self._resumable = loader
        self._has_ended = False
        return batches


def _resumed(loader: ResumableLoader, state: LoaderState | None, has_ended: bool) -> Iterator[Batch]:
    if state is None:
        return loader.read_epoch()
    if (loader.needs_replay(state) and state.position.streams) or not has_ended:
        with rng.fork():  # a replay may draw from a registered generator, which has its saved state already
            batches = loader.read_epoch(state)
            while loader.is_before(state.position):
                batches = loader.read_epoch(state)
        if not has_ended:
            loader.restore_held(state)
            return batches
    else:
        loader.continue_after(state)
        loader.restore_held(state)
    return loader.read_epoch()
