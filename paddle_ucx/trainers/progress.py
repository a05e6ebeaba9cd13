"""A trainer's place in its data and random streams: noted at each save, and returned to at a resume."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paddle_ucx import patching, rng
from paddle_ucx.backend import loaders, ranks
from paddle_ucx.checkpoint.files import COPY_AGAIN
from paddle_ucx.errors import CheckpointError, RngError
from paddle_ucx.records import RecordFormat
from paddle_ucx.trainers.feed import Feed, Place, Replay, SampledFeed, StreamFeed
from paddle_ucx.training import schedule
from paddle_ucx.training.randomness import Randomness
from paddle_ucx.training.source import Source

FORMAT = RecordFormat("paddle-ucx-data", 1, 200_000_000, CheckpointError, COPY_AGAIN)

_log = logging.getLogger("paddle_ucx")


def file_name(rank: int) -> str:
    return f"ucx_data_{rank}.json"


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


class Progress:
    def __init__(self, trainer: Any, overrides_rng_loading: bool, reseed: int | None) -> None:
        self._trainer, self._overrides_rng_loading, self._reseed = trainer, overrides_rng_loading, reseed
        self._load_own_rng = trainer._load_rng_state
        self._feed: Feed | None = None
        self._loop: dict[str, Any] = {}
        self._geometry: list[Any] = []
        self._epoch_over = self._armed = False
        # What a resume has yet to do.
        self._source: Source | None = None
        self._randomness: Randomness | None = None
        self._saved: dict[str, Any] | None = None
        self._planned = self._restores_at_epoch = self._owes_epoch_end = False

    @property
    def replaying(self) -> bool:
        """Whether the loop is still on its way back to the checkpoint."""
        return self._randomness is not None and self._planned

    def resume_from(self, source: Source, randomness: Randomness) -> None:
        self._source, self._randomness, name = source, randomness, file_name(ranks.rank())
        if name in source.names:
            self._saved = FORMAT.read(source.folder / name)

    def write(self, folder: Path) -> None:
        record = {
            "data": self._data_record(),
            "schedule": schedule.undeclared_state(self._trainer.lr_scheduler),
        }
        FORMAT.write(folder / file_name(ranks.rank()), record)
        rng.save(folder)

    @contextmanager
    def following(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        with (
            patching.replaced(self._trainer, _load_rng_state=self._on_stock_rng_loading),
            patching.wrapped(
                handler,
                on_epoch_begin=self._on_epoch_begin,
                on_epoch_end=self._on_epoch_end,
                on_step_begin=self._on_step_begin,
                on_step_end=self._on_step_end,
            ),
        ):
            yield

    def enter_loop(self, loop: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the training loop that are to be replaced."""
        self._loop, args, loader = loop, self._trainer.args, loop["train_dataloader"]
        if self._saved:
            schedule.set_undeclared_state(self._trainer.lr_scheduler, self._saved["schedule"])
        steps_per_epoch = _StepsPerEpoch(loop["num_update_steps_per_epoch"])
        steps_per_epoch.plan = self._plan
        if not loaders.is_plain(loader) or loaders.is_stream(loader) != (loop["len_dataloader"] is None):
            _log.warning(
                "%s keeps the stock path: its order and random numbers may not resume exactly.",
                type(loader).__name__,
            )
            return {}
        length, accumulation = loop["len_dataloader"], args.gradient_accumulation_steps
        self._geometry = [length, accumulation, args.per_device_train_batch_size, args.dataset_world_size]
        if length is None:
            feed: Feed = StreamFeed(loader, accumulation)
        else:
            feed = SampledFeed(loader, max(1, min(accumulation, length)), args.seed)
        self._feed, self._sampler_fields = feed, feed.sampler_fields()
        feed.epoch = -1

        def iterate() -> Iterator[Any]:
            # A callback may read from the loader too.
            armed, self._armed = self._armed, False
            return feed.batches() if armed else iter(loader)

        return {
            "train_dataloader": loaders.with_iteration(loader, iterate),
            "num_update_steps_per_epoch": steps_per_epoch,
        }

    def _data_record(self) -> dict[str, Any] | None:
        if (feed := self._feed) is None:
            return None
        place, last_step = feed.place, None
        if self._epoch_over and (before := feed.before_leftovers()):
            place, last_step = before
        return {
            "geometry": self._geometry,
            "epoch": feed.epoch,
            "epoch_over": self._epoch_over,
            "place": asdict(place),
            "last_step": last_step,
            "sampler": feed.sampler_fields(),
            "own": feed.streams.get_own(),
        }

    def _plan(self, step: int) -> tuple[int, int]:
        """The loop's first epoch, and the steps that it is to skip itself."""
        feed, args, steps_per_epoch = self._feed, self._trainer.args, self._loop["num_update_steps_per_epoch"]
        if feed is None or self._randomness is None:
            return divmod(step, int(steps_per_epoch))
        self._planned = True
        if step >= self._loop["max_steps"]:
            self._restore()
            return self._loop["num_train_epochs"], 0
        record = self._usable_record() or self._guessed_record(step)
        place, last_step = Place(**record["place"]), record["last_step"]
        at_the_end = isinstance(feed, SampledFeed) and place.taken >= feed.length
        if isinstance(feed, SampledFeed) and (at_the_end or record["epoch_over"]) and not last_step:
            self._restores_at_epoch, self._owes_epoch_end = True, not record["epoch_over"]
            self._sampler_fields, feed.epoch = record["sampler"], record["epoch"]
            return feed.epoch + 1, 0
        if args.ignore_data_skip:
            feed.replay = Replay(Place(), self._restore, self._on_divergence)
        elif record["epoch_over"]:
            feed.replay = Replay(place, lambda: self._run_leftovers(last_step), self._on_divergence)
        else:
            feed.replay = Replay(place, self._restore, self._on_divergence)
        if isinstance(feed, SampledFeed):
            feed.epoch = record["epoch"] - 1
            return record["epoch"], 0
        return 0, place.taken // args.gradient_accumulation_steps

    def _usable_record(self) -> dict[str, Any] | None:
        record = self._saved and self._saved["data"]
        exact = self._randomness is not None and self._randomness.state is not None
        if record and exact and record["geometry"] == self._geometry:
            return dict(record)
        if record and record["geometry"] != self._geometry:
            cause = "The data's length, the batch size, the accumulation or the replicas have changed"
        else:
            cause = "The checkpoint has no usable record of the data pipeline"
        if not self._trainer.args.ignore_data_skip:
            _log.warning(
                "%s. The place in the data is worked out from the step, and may not be exact.", cause
            )
        return None

    def _guessed_record(self, step: int) -> dict[str, Any]:
        length, accumulation = self._geometry[:2]
        epoch, steps = divmod(step, self._loop["num_update_steps_per_epoch"]) if length else (0, step)
        over = bool(length) and not steps
        counters = {name: count for name, count in self._sampler_fields.items() if name != "epoch"}
        place = asdict(Place(steps * accumulation, sampler=counters))
        return {
            "epoch": epoch - over,
            "epoch_over": over,
            "place": place,
            "last_step": None,
            "sampler": counters,
        }

    def _run_leftovers(self, last_step: dict[str, Any] | None) -> None:
        """The epoch's last batches made gradients that no checkpoint holds, so they run again."""
        if self._feed and last_step:
            self._feed.streams.set(last_step)
        self._restores_at_epoch = True

    def _restore(self) -> None:
        randomness, self._randomness = self._randomness, None
        if randomness is None or self._source is None:
            return
        if self._overrides_rng_loading and randomness.state:
            self._load_own_rng(str(self._source.folder))
        randomness.apply()
        if self._feed and self._saved and self._saved["data"] and randomness.state:
            self._feed.streams.set(self._saved["data"]["own"])

    def _on_divergence(self) -> None:
        cause = "the data does not repeat: other batches lead to the saved step"
        if self._reseed is None:
            raise RngError(
                self._source and self._source.folder,
                cause,
                "Keep the data and its seeds as they were, and give its generators to ucx.rng.register; "
                "or go on regardless with attach(trainer, reseed=SEED) or ignore_data_skip",
            )
        _log.warning("Going on, though %s.", cause)

    def _on_stock_rng_loading(self, checkpoint: object) -> None:
        if not self._planned:
            self._restore()

    def _on_epoch_begin(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._randomness and not self._planned:
            # The trainer skips by itself. At an epoch's start, the state must precede the shuffle.
            if args.ignore_data_skip or not state.global_step % self._loop.get(
                "num_update_steps_per_epoch", 1
            ):
                self._restore()
        elif self._restores_at_epoch:
            self._restores_at_epoch = False
            self._restore()
            if isinstance(self._feed, SampledFeed) and not self._feed.exhausted:
                self._leave_saved_epoch(self._feed, args, state, control)
        self._epoch_over = False
        if self._feed:
            self._feed.epoch += 1
        control = stock(args, state, control)
        self._armed = True
        return control

    def _leave_saved_epoch(self, feed: Feed, args: Any, state: Any, control: Any) -> None:
        counters = dict(self._sampler_fields)
        if counters.get("epoch", 0) <= feed.sampler_fields().get("epoch", 0):
            counters.pop("epoch", None)  # the trainer has set it
        feed.set_sampler_fields(counters)
        if self._owes_epoch_end:
            # The loop cannot enter an epoch with no batch left, and evaluating may draw random numbers.
            trainer, self._owes_epoch_end = self._trainer, False
            trainer.control = trainer.callback_handler.on_epoch_end(args, state, control)
            trainer.control.should_log = trainer.control.should_save = False
            loop = self._loop
            trainer._maybe_log_save_evaluate(
                None, loop["model"], feed.epoch, loop["ignore_keys_for_eval"], inputs=None
            )

    def _on_epoch_end(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if feed := self._feed:
            at_the_end = feed.exhausted or (isinstance(feed, SampledFeed) and feed.place.taken >= feed.length)
            self._epoch_over = at_the_end or not control.should_training_stop
        control = stock(args, state, control)
        if self.replaying:
            control.should_log = control.should_evaluate = control.should_save = False
        return control

    def _on_step_begin(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._on_stock_rng_loading(None)
        return stock(args, state, control)

    def _on_step_end(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._planned and isinstance(feed := self._feed, SampledFeed):
            # The loop counts only the batches that it has seen.
            state.epoch = feed.epoch + feed.place.taken / feed.length
        return stock(args, state, control)
