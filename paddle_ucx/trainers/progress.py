"""A trainer's place in its data and random streams: noted at each save, and returned to at a resume."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import patching
from paddle_ucx.backend import loaders, ranks
from paddle_ucx.checkpoint.files import COPY_AGAIN
from paddle_ucx.errors import CheckpointError
from paddle_ucx.records import RecordFormat
from paddle_ucx.rng import storage
from paddle_ucx.trainers.feed import Feed, SampledFeed, StreamFeed
from paddle_ucx.trainers.return_trip import PATIENCE, ReturnTrip, patient_callbacks
from paddle_ucx.trainers.waiting import WaitingBatches
from paddle_ucx.training import schedule
from paddle_ucx.training.randomness import Randomness
from paddle_ucx.training.source import Source

FORMAT = RecordFormat("paddle-ucx-data", 1, 200_000_000, CheckpointError, COPY_AGAIN)

_log = logging.getLogger("paddle_ucx")


def file_name(rank: int) -> str:
    return f"ucx_data_{rank}.json"


class Progress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._load_rng_state = trainer._load_rng_state
        self._trip: ReturnTrip | None = None
        self._feed: Feed | None = None
        self._waiting = WaitingBatches(trainer)
        self._restore_waiting: Callable[[], None] = self._waiting.note_step_end
        self._geometry: list[Any] = []
        self._epoch_over = self._armed = False

    def resume_from(self, source: Source, randomness: Randomness, overridden: bool, reseeds: bool) -> None:
        """`overridden` says that a subclass has a `_load_rng_state` of its own, which must still run."""
        name = file_name(ranks.rank())
        if name not in source.names and not randomness.state:
            name = file_name(0)  # a rank that the job has gained needs the others' schedule and patience
        saved = FORMAT.read(source.folder / name) if name in source.names else None
        load_own = self._load_rng_state if overridden else None
        self._trip = ReturnTrip(self._trainer, source.folder, saved, randomness, load_own, reseeds)
        self._restore_waiting = partial(
            self._waiting.restore, source.folder, saved and saved.get("waiting"), bool(randomness.state)
        )

    def write(self, folder: Path) -> None:
        data = self._data_record()
        record = {
            "data": data,
            "waiting": self._waiting.write(folder, as_at_step_end=bool(data and data["last_step"])),
            "schedule": schedule.undeclared_state(self._trainer.lr_scheduler),
            "patience": [getattr(callback, PATIENCE) for callback in patient_callbacks(self._trainer)],
        }
        FORMAT.write(folder / file_name(ranks.rank()), record)
        storage.add_to_checkpoint(folder)

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            patching.replaced(self._trainer, _load_rng_state=self._after_stock_skipping),
            patching.wrapped(
                self._trainer.callback_handler,
                on_epoch_begin=self._on_epoch_begin,
                on_epoch_end=self._on_epoch_end,
                on_step_begin=self._on_step_begin,
                on_step_end=self._on_step_end,
            ),
        ):
            yield

    @contextmanager
    def in_loop(self, loop: dict[str, Any]) -> Iterator[int]:
        """Given the training loop's arguments, yields its `num_update_steps_per_epoch`."""
        loader, feed = loop["train_dataloader"], self._make_feed(loop)
        steps_per_epoch = loop["num_update_steps_per_epoch"]
        self._restore_waiting()
        if self._trip:
            steps_per_epoch = self._trip.set_out(loop, feed, self._geometry)
        if feed is None:
            yield steps_per_epoch
            return

        def iterate() -> Iterator[Any]:
            # A callback may read from the loader too.
            armed, self._armed = self._armed, False
            return feed.batches() if armed else loaders.stock_iteration(loader)

        with loaders.iterating(loader, iterate):
            yield steps_per_epoch

    def _make_feed(self, loop: dict[str, Any]) -> Feed | None:
        args, loader, length = self._trainer.args, loop["train_dataloader"], loop["len_dataloader"]
        if not loaders.is_plain(loader) or loaders.is_stream(loader) != (length is None):
            name = type(loader).__name__
            _log.warning(
                "%s keeps the stock path: its order and random numbers may not resume exactly.", name
            )
            return None
        accumulation = min(args.gradient_accumulation_steps, length or args.gradient_accumulation_steps)
        self._geometry = [length, accumulation, args.per_device_train_batch_size, args.dataset_world_size]
        self._feed = (
            StreamFeed(loader, accumulation)
            if length is None
            else SampledFeed(loader, accumulation, args.seed)
        )
        return self._feed

    def _data_record(self) -> dict[str, Any] | None:
        if (feed := self._feed) is None:
            return None
        place, last_step = feed.place, None
        if self._epoch_over and (before := feed.before_leftovers()):
            place, last_step = before
        return {
            "geometry": self._geometry,
            "epoch": feed.epoch,
            "at_the_end": feed.at_the_end,
            "epoch_stopped": self._trainer.control.should_epoch_stop,
            "epoch_over": self._epoch_over,
            "place": vars(place),
            "last_step": last_step,
            "sampler": feed.sampler_fields(),
            "own": feed.own_states(),
        }

    def _after_stock_skipping(self, checkpoint: object = None) -> None:
        if self._trip and not self._trip.planned:
            self._trip.restore()

    def _on_epoch_begin(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._trip:
            self._trip.before_epoch()
        self._epoch_over = False
        if self._feed:
            self._feed.epoch += 1
        control = stock(args, state, control)
        self._armed = True
        return control

    def _on_epoch_end(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        # If training stops in the middle of an epoch, a longer run goes on from there.
        self._epoch_over = bool(self._feed and self._feed.at_the_end) or not control.should_training_stop
        if not (self._trip and self._trip.under_way):
            return stock(args, state, control)
        self._trip.before_replayed_epoch_end()
        control = stock(args, state, control)
        control.should_log = control.should_evaluate = control.should_save = False
        return control

    def _on_step_begin(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._after_stock_skipping()
        return stock(args, state, control)

    def _on_step_end(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._waiting.note_step_end()
        if self._trip and self._trip.planned and isinstance(feed := self._feed, SampledFeed):
            # The loop counts only the batches that it has seen.
            state.epoch = feed.epoch + feed.place.taken / self._geometry[0]
        return stock(args, state, control)
