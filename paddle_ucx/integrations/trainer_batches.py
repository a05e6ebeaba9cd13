"""The batches of a trainer's loop, and its progress through them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from paddle_ucx._util import patching
from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.data.loader import IterableLoader, MapStyleLoader
from paddle_ucx.data.position import DataPosition, LoaderConfig
from paddle_ucx.integrations.adapter import (
    CallbackHandler,
    Event,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from paddle_ucx.integrations.data_record import DataProgress
from paddle_ucx.integrations.training_loop import LoopArguments
from paddle_ucx.rng.streams import RngStates


class _StepEnd(NamedTuple):
    """The position and the RNG state between two steps."""

    position: DataPosition
    rng: RngStates


class TrainerBatches:
    """A loop's resumable loader, with the steps and the epochs that the loop makes of its batches."""

    def __init__(self, call: LoopArguments) -> None:
        args, loader, length = call.args, call.train_dataloader, call.len_dataloader
        accumulation = min(args.gradient_accumulation_steps, length or args.gradient_accumulation_steps)
        self.config = LoaderConfig(
            length, accumulation, args.per_device_train_batch_size, args.dataset_world_size
        )
        self.loader = (
            IterableLoader(loader, show_progress=args.local_process_index == 0 and not args.disable_tqdm)
            if length is None
            else MapStyleLoader(loader, args.seed)
        )
        self._paddle_loader = loader
        self._epoch_is_due = self._epoch_ended = False
        self._last_step: _StepEnd | None = None

    @staticmethod
    def can_read(call: LoopArguments) -> bool:
        loader = call.train_dataloader
        return loaders.is_plain(loader) and loaders.is_iterable(loader) == (call.len_dataloader is None)

    def read(self, start_epoch: Callable[[], Iterator[Batch]] | None = None) -> Iterator[Batch]:
        """The epoch that has just begun. A second reading, such as a peek at a batch, counts for nothing."""
        if not self._epoch_is_due:
            yield from loaders.paddle_iterator(self._paddle_loader)
            return
        batches = (start_epoch or self.start_epoch)()
        self._epoch_is_due = False
        for batch in batches:
            yield batch
            self.note_step_end()

    def start_epoch(self, skip_to: DataPosition | None = None) -> Iterator[Batch]:
        self._epoch_ended, self._last_step = False, None
        return self.loader.read_epoch(skip_to)

    def note_step_end(self) -> None:
        """Call it between two batches. It does nothing within a step."""
        if self.config.accumulation_steps > 1 and not self._has_leftovers():
            self._last_step = _StepEnd(self.loader.position, self.loader.rng.get())

    def progress(self, control: TrainerControl) -> DataProgress | None:
        """None before the first epoch."""
        state, last_step_rng = self.loader.state(), None
        if state.position.epoch < 0:
            return None
        if self._epoch_ended and self._has_leftovers() and self._last_step:
            state, last_step_rng = replace(state, position=self._last_step.position), self._last_step.rng
        return DataProgress(self.config, state, control.should_epoch_stop, self._epoch_ended, last_step_rng)

    @contextmanager
    def tracking(self, handler: CallbackHandler) -> Iterator[None]:
        """Follow the loop's epochs, and show callbacks the trainer's loader, which they may change."""

        def on_train_begin(event: Event, *arguments: Any) -> TrainerControl:
            handler.train_dataloader = self._paddle_loader
            return event(*arguments)

        def on_epoch_begin(event: Event, *arguments: Any) -> TrainerControl:
            self._epoch_is_due = True
            return event(*arguments)

        def on_epoch_end(
            event: Event, args: TrainingArguments, state: TrainerState, control: TrainerControl
        ) -> TrainerControl:
            # If training stops within an epoch, a longer run continues that epoch.
            self._epoch_ended = self.loader.is_exhausted or not control.should_training_stop
            return event(args, state, control)

        try:
            with patching.wrapped(
                handler,
                on_train_begin=on_train_begin,
                on_epoch_begin=on_epoch_begin,
                on_epoch_end=on_epoch_end,
            ):
                yield
        finally:
            if isinstance(self.loader, MapStyleLoader):
                self.loader.close()

    def _has_leftovers(self) -> bool:
        return bool(self.loader.batches_in_epoch % self.config.accumulation_steps)
