"""The batches of a trainer's loop, and its progress through them as of its last whole step."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from paddle_ucx import rng
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks, running_statistics
from paddle_ucx.backend.loaders import Batch, Loader
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.data.map_style import MapStyleLoader
from paddle_ucx.data.position import LoaderState
from paddle_ucx.integrations import trainer_loader
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerControl, TrainerState, TrainingArguments
from paddle_ucx.integrations.callback_states import MICRO_BATCH_EVENTS, EarlierStates
from paddle_ucx.integrations.data_record import DataProgress, EpochBegin
from paddle_ucx.integrations.pending_microbatches import PendingMicrobatches
from paddle_ucx.rng import RngState
from paddle_ucx.rng.streams import DataRng


class SavePoint(NamedTuple):
    """The moment that a checkpoint records. It holds no gradients, so within a step it is the start."""

    progress: DataProgress | None  # None before the first epoch
    rng: RngState | None = None  # None for the present one
    is_earlier: bool = False


class _StepStart(NamedTuple):
    """The job before a step's first micro-batch."""

    step: int
    progress: DataProgress
    rng: RngState | None  # None without accumulation, where nothing draws before the step is over
    statistics: list[Tensor]  # copies


class TrainerBatches:
    """A loop's resumable loader, with the steps and the epochs that the loop makes of its batches.

    Attributes:
        resumed: The progress from which the run continues.
    """

    def __init__(self, trainer: Trainer, loader: Loader, pending: PendingMicrobatches) -> None:
        self.loader = trainer_loader.resumable(loader, trainer.args)
        self.config = trainer_loader.config_of(self.loader, trainer.args)
        self.resumed: DataProgress | None = None
        self._trainer, self._paddle_loader, self._pending = trainer, loader, pending
        self._epoch_is_due = self._epoch_ended = False
        self._start: _StepStart | None = None
        self._taken = 0  # batches since then
        # The end of the last epoch, while the gradients of its leftover batches wait for a step.
        self._carried: tuple[SavePoint, _StepStart] | None = None
        self._before_batches: deque[LoaderState] = deque(maxlen=2 * self.config.accumulation_steps)
        self._earlier_states, self._is_pipeline = EarlierStates(trainer), ranks.is_pipeline()
        self._epoch_begin: EpochBegin | None = None
        accumulates = self.config.accumulation_steps > 1
        self._statistics = running_statistics.of(trainer.model) if accumulates else []

    @property
    def has_changed(self) -> bool:
        return self.resumed is not None and self.resumed.has_changed

    def read(self, start_epoch: Callable[[], Iterator[Batch]] | None = None) -> Iterator[Batch]:
        """The epoch that has just begun. A second reading, such as a peek at a batch, counts for nothing."""
        if not self._epoch_is_due:
            peeked = trainer_loader.resumable(self._paddle_loader, self._trainer.args)
            try:
                yield from peeked.read_epoch()
            finally:
                peeked.close()
            return
        batches = (start_epoch or self.start_epoch)()
        self._epoch_is_due = False
        yield from batches

    def start_epoch(self, skip_to: LoaderState | None = None) -> Iterator[Batch]:
        self._epoch_ended, self._start, self._taken = False, None, 0
        return self._noting(self.loader.read_epoch(skip_to))

    def save_point(self) -> SavePoint:
        self.loader.settle()
        if self.loader.position.epoch < 0 or (self.resumed and not (self._start or self._carried)):
            return SavePoint(self.resumed)
        carried = self._carrying()
        if not (start := self._unfinished_step()):
            return carried[0] if carried else SavePoint(self._progress())
        if not self._epoch_ended:
            return carried[0] if carried else SavePoint(start.progress, start.rng, is_earlier=True)
        then = start.progress.loader
        state = replace(self.loader.state(), position=then.position, objects=then.objects)
        progress = replace(
            self._progress(),
            loader=state,
            last_step_rng={**(start.rng.streams if start.rng else {}), **then.held_rng} or None,
            trained=start.progress.trained,
        )
        return SavePoint(progress, is_earlier=True)

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Follow the loop's epochs, and show callbacks the trainer's loader, which they may change."""
        trainer, handler = self._trainer, self._trainer.callback_handler

        def on_train_begin(event: Event, *arguments: Any) -> TrainerControl:
            handler.train_dataloader = self._paddle_loader
            return event(*arguments)

        def on_epoch_begin(event: Event, *arguments: Any) -> TrainerControl:
            self._epoch_is_due = True
            if (start := self._unfinished_step()) and not self._carrying():
                self._carried = self.save_point()._replace(rng=rng.capture()), start
            generators = DataRng({})
            epoch, before = trainer.state.epoch, generators.get_host()
            control = event(*arguments)
            drawn = {
                name: before[name] for name, state in generators.get_host().items() if state != before[name]
            }
            self._epoch_begin = EpochBegin(epoch, drawn)
            return control

        def on_step_end(event: Event, *arguments: Any) -> TrainerControl:
            self._reset_accumulation()
            self._earlier_states.clear()
            return event(*arguments)

        def on_epoch_end(
            event: Event, args: TrainingArguments, state: TrainerState, control: TrainerControl
        ) -> TrainerControl:
            self._reset_accumulation()
            # If training stops within an epoch, a longer run continues that epoch.
            is_at_end = self.loader.is_exhausted and not self._unfinished_step()
            self._epoch_ended = is_at_end or not control.should_training_stop
            if not self._epoch_ended:
                self._earlier_states.note(["on_epoch_end"])
            self.loader.settle()
            return event(args, state, control)

        def evaluate(method: Callable[..., object], *arguments: Any, **named: Any) -> object:
            self.loader.settle()  # its collator may hold the generators that the thread has borrowed
            return method(*arguments, **named)

        try:
            with (
                patching.wrapped(trainer, _save_checkpoint=self._save_checkpoint, evaluate=evaluate),
                patching.wrapped(
                    handler,
                    on_train_begin=on_train_begin,
                    on_epoch_begin=on_epoch_begin,
                    on_step_end=on_step_end,
                    on_epoch_end=on_epoch_end,
                ),
            ):
                yield
        finally:
            self.loader.close()
            self._reset_accumulation()

    def _noting(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            if self._start is None or self._start.step != self._trainer.state.global_step:
                self._note_step_start()
            if self._is_pipeline:
                before = self.loader.state()
            if (batch := next(batches, self)) is self:
                return
            if self._is_pipeline:
                self._before_batches.append(before)
            self._taken += 1
            yield batch

    def _note_step_start(self) -> None:
        accumulation, loader = self.config.accumulation_steps, self.loader
        self._start = _StepStart(
            self._trainer.state.global_step,
            replace(self._progress(), epoch_stopped=False),
            rng.capture() if accumulation > 1 else None,
            [tensor.clone() for tensor in self._statistics],
        )
        self._taken = 0
        self._earlier_states.clear()
        if accumulation > 1:
            self._earlier_states.note(MICRO_BATCH_EVENTS, is_frequent=True)
        if self.has_changed and isinstance(loader, MapStyleLoader) and not self._is_pipeline:
            # The loop would leave the epoch's last micro-batches without a step.
            self._trainer.args.gradient_accumulation_steps = loader.batches_left(accumulation) or accumulation

    def _progress(self) -> DataProgress:
        trained = None
        if pending := self._pending.count:
            restored = self.resumed.trained if self.resumed else None
            trained = self._before_batches[-pending] if pending <= len(self._before_batches) else restored
        stopped = self._trainer.control.should_epoch_stop
        return DataProgress(
            self.config,
            self.loader.state(),
            stopped,
            self._epoch_ended,
            None,
            trained,
            self.has_changed,
            self._epoch_begin,
        )

    def _unfinished_step(self) -> _StepStart | None:
        """The step for which batches have been read, if it has not been taken."""
        start = self._start
        return start if start and self._taken and start.step == self._trainer.state.global_step else None

    def _carrying(self) -> tuple[SavePoint, _StepStart] | None:
        is_waiting = self._carried and self._carried[1].step == self._trainer.state.global_step
        return self._carried if is_waiting else None

    def _reset_accumulation(self) -> None:
        if self.has_changed:
            self._trainer.args.gradient_accumulation_steps = self.config.accumulation_steps

    def _save_checkpoint(self, save: Callable[..., object], *arguments: Any, **named: Any) -> object:
        """What will run again must not count twice, in a layer's running statistics or in a callback."""
        start = carried[1] if (carried := self._carrying()) else self._unfinished_step()
        with (
            running_statistics.holding_values(
                self._statistics if start else [], start.statistics if start else []
            ),
            nullcontext() if carried or self._epoch_ended else self._earlier_states.shown(),
        ):
            return save(*arguments, **named)
