"""The way from the start of a trainer's loop back to the moment at which a checkpoint was saved."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paddle_ucx.errors import RngError
from paddle_ucx.trainers.feed import Feed, Place, Replay, SampledFeed, StreamFeed
from paddle_ucx.training import schedule
from paddle_ucx.training.randomness import Randomness

PATIENCE = "early_stopping_patience_counter"

_log = logging.getLogger("paddle_ucx")


def patient_callbacks(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if hasattr(callback, PATIENCE)]


class _StepsPerEpoch(int):
    """The loop divides the saved step by this number, to learn its first epoch and the steps to skip there.

    That division is the only place where it can be told otherwise.
    """

    plan: Callable[[int], tuple[int, int]]
    _skipped = 0

    def __rfloordiv__(self, step: int) -> int:
        epoch, self._skipped = self.plan(step)
        return epoch

    def __rmod__(self, step: int) -> int:
        return self._skipped


class ReturnTrip:
    """If it is not `planned`, the loop or the loader is a subclass's own, and the trainer skips by itself."""

    def __init__(
        self,
        trainer: Any,
        folder: Path,
        saved: dict[str, Any] | None,
        randomness: Randomness,
        load_own_rng: Callable[[str], None] | None,
        reseeds: bool,
    ) -> None:
        self.planned = False
        self._trainer, self._folder, self._saved = trainer, folder, saved
        self._randomness, self._load_own_rng, self._reseeds = randomness, load_own_rng, reseeds
        self._loop: dict[str, Any] = {}
        self._feed: Feed | None = None
        self._record: dict[str, Any] = {}
        self._undo_callbacks: Callable[[], None] = lambda: None
        self._restored = self._restores_at_epoch = self._skips_saved_epoch = False

    @property
    def under_way(self) -> bool:
        return self.planned and not self._restored

    def set_out(self, loop: dict[str, Any], feed: Feed | None, geometry: list[Any]) -> int:
        """Returns the number that the loop is to take for its steps in an epoch."""
        self._loop, self._feed = loop, feed
        if self._saved:
            schedule.set_undeclared_state(self._trainer.lr_scheduler, self._saved["schedule"])
            for callback, count in zip(
                patient_callbacks(self._trainer), self._saved["patience"], strict=False
            ):
                setattr(callback, PATIENCE, count)
        if feed is None:
            return int(loop["num_update_steps_per_epoch"])
        # Read now, before the trainer sets them for a skipping of its own.
        counters = {name: count for name, count in feed.sampler_fields().items() if name != "epoch"}
        steps_per_epoch = _StepsPerEpoch(loop["num_update_steps_per_epoch"])
        steps_per_epoch.plan = lambda step: self._plan(feed, step, geometry, counters)
        return steps_per_epoch

    def before_epoch(self) -> None:
        state, feed = self._trainer.state, self._feed
        if not self.planned:
            # At an epoch's start, the state must precede the shuffle.
            at_a_start = self._loop and not state.global_step % self._loop["num_update_steps_per_epoch"]
            if at_a_start or self._trainer.args.ignore_data_skip:
                self.restore()
        elif self._restores_at_epoch:
            self._restores_at_epoch = False
            self.restore()
            if feed and self._skips_saved_epoch:
                self._leave_saved_epoch(feed)
        elif isinstance(feed, StreamFeed) and self.under_way and feed.epoch < 0:
            state.epoch = 0

    def before_replayed_epoch_end(self) -> None:
        """Callbacks may prepare the next epoch's data from `state.epoch`, so it is what it was then."""
        if isinstance(feed := self._feed, StreamFeed):
            args = self._trainer.args
            self._trainer.state.epoch = (
                feed.epoch + feed.in_epoch // args.gradient_accumulation_steps / args.max_steps
            )

    def restore(self) -> None:
        if self._restored:
            return
        self._restored = True
        self._undo_callbacks()
        if self._load_own_rng and self._randomness.state:
            self._load_own_rng(str(self._folder))
        self._randomness.apply()
        if self._feed and self._saved and self._saved["data"] and self._randomness.state:
            self._feed.streams.set(self._saved["data"]["own"])

    def _plan(self, feed: Feed, step: int, geometry: list[Any], counters: dict[str, int]) -> tuple[int, int]:
        """The loop's first epoch, and the steps that it is to skip itself."""
        self.planned = True
        if step >= self._loop["max_steps"]:
            self.restore()
            return self._loop["num_train_epochs"], 0
        record = self._record = self._usable_record(geometry) or self._guessed_record(
            step, geometry, counters
        )
        place, last_step = Place(**record["place"]), record["last_step"]
        has_ended = record["at_the_end"] or record["epoch_stopped"] or record["epoch_over"]
        if isinstance(feed, SampledFeed) and has_ended and not last_step:
            self._restores_at_epoch = self._skips_saved_epoch = True
            feed.epoch = record["epoch"]
            return feed.epoch + 1, 0
        if self._trainer.args.ignore_data_skip:
            feed.replay = Replay(Place(), self.restore, self._on_divergence)
        else:
            arrive = self._finish_saved_epoch if record["epoch_over"] else self.restore
            feed.replay = Replay(
                place, arrive, self._on_divergence, record["epoch_stopped"] and not last_step
            )
        self._note_what_callbacks_may_change()
        if isinstance(feed, SampledFeed):
            feed.epoch = record["epoch"] - 1
            return record["epoch"], 0
        return 0, place.taken // geometry[1]

    def _usable_record(self, geometry: list[Any]) -> dict[str, Any] | None:
        record = self._saved and self._saved["data"]
        if record and record["geometry"] != geometry:
            cause = "The data's length, the batch size, the accumulation or the replicas have changed"
        elif record and self._randomness.state:
            return dict(record)
        else:
            cause = "The checkpoint has no usable record of the data pipeline"
        if not self._trainer.args.ignore_data_skip:
            _log.warning(
                "%s. The place in the data is worked out from the step, and may not be exact.", cause
            )
        return None

    def _guessed_record(self, step: int, geometry: list[Any], counters: dict[str, int]) -> dict[str, Any]:
        length, accumulation = geometry[:2]
        epoch, steps = divmod(step, self._loop["num_update_steps_per_epoch"]) if length else (0, step)
        over = bool(length) and not steps
        return {
            "epoch": epoch - over,
            "at_the_end": over,
            "epoch_stopped": False,
            "epoch_over": over,
            "place": asdict(Place(steps * accumulation, sampler=counters)),
            "last_step": None,
            "sampler": counters,
        }

    def _note_what_callbacks_may_change(self) -> None:
        """Epochs that are replayed call them again, and some step the schedule."""
        state, scheduler = self._trainer.state, self._trainer.lr_scheduler
        epoch, saved = state.epoch, schedule.state_of(scheduler)

        def undo() -> None:
            state.epoch = epoch
            schedule.set_state(scheduler, saved)

        self._undo_callbacks = undo

    def _finish_saved_epoch(self) -> None:
        """Batches after its last step made gradients that no checkpoint holds, so they run again."""
        if self._feed and self._record["last_step"]:
            self._feed.streams.set(self._record["last_step"])
        self._restores_at_epoch = True

    def _leave_saved_epoch(self, feed: Feed) -> None:
        counters = dict(self._record["sampler"])
        if counters.get("epoch", 0) <= feed.sampler_fields().get("epoch", 0):
            counters.pop("epoch", None)  # the trainer has set it
        feed.set_sampler_fields(counters)
        if not self._record["epoch_over"]:
            # The loop cannot enter an epoch with no batch left, and evaluating may draw random numbers.
            trainer, loop = self._trainer, self._loop
            trainer.control = trainer.callback_handler.on_epoch_end(
                trainer.args, trainer.state, trainer.control
            )
            trainer.control.should_log = trainer.control.should_save = False
            trainer._maybe_log_save_evaluate(
                None, loop["model"], feed.epoch, loop["ignore_keys_for_eval"], inputs=None
            )

    def _on_divergence(self) -> None:
        cause = "the data does not repeat: other batches, or too few, lead to the saved step"
        if not self._reseeds:
            raise RngError(
                self._folder,
                cause,
                "Keep the data and its seeds as they were, and give its generators to ucx.rng.register; "
                "or go on regardless with attach(trainer, reseed=SEED) or ignore_data_skip",
            )
        _log.warning("Going on, though %s.", cause)
