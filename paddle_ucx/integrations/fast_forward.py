"""A trainer's resume as a fresh loop, whose loader starts at the saved data position.

The loop gets no checkpoint, the restored `trainer.state` and the number of epochs that remain. So it counts
epochs and batches from 0, and those counts are corrected wherever they leave it.
"""

import logging
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.data.loader import IterableLoader, MapStyleLoader
from paddle_ucx.data.position import DataPosition, LoaderState
from paddle_ucx.errors import RngError
from paddle_ucx.integrations.adapter import (
    Event,
    Trainer,
    TrainerAdapter,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from paddle_ucx.integrations.data_record import DataProgress
from paddle_ucx.integrations.saved_run import SavedRun
from paddle_ucx.integrations.trainer_batches import TrainerBatches
from paddle_ucx.integrations.training_loop import LoopArguments, LoopCheck, ResumedLoopLoader, RunLoop
from paddle_ucx.state import lr_scheduler

_log = logging.getLogger("paddle_ucx")


class _TrainingStopped(BaseException):
    """A callback's request to stop before the loop's first batch, which the loop would not notice."""


class FastForward:
    """The hooks that bring a fresh loop to the moment of the save.

    Until the RNG state is restored, all that runs is a replay, and is neither logged nor evaluated nor saved.

    Args:
        on_all_ranks: False if some ranks' loops skip the data by themselves.
    """

    def __init__(
        self,
        trainer: Trainer,
        adapter: TrainerAdapter,
        saved: SavedRun,
        state: TrainerState,
        batches: TrainerBatches,
        call: LoopArguments,
        on_all_ranks: bool,
    ) -> None:
        self._trainer, self._adapter, self._saved, self._call = trainer, adapter, saved, call
        self._batches, self._loader = batches, batches.loader
        self._state, self._on_all_ranks = state, on_all_ranks
        self._saved_step, self._saved_epoch = state.global_step, state.epoch
        self._saved_scheduler = lr_scheduler.state_of(trainer.lr_scheduler)
        self._is_finished = state.global_step >= call.max_steps
        self._progress = progress = self._saved_or_estimated_progress()
        has_no_batch = progress.loader.is_exhausted or progress.epoch_stopped or progress.epoch_ended
        # The position to skip to, until it is reached. None from the start if the next epoch comes first.
        self._target: DataPosition | None = progress.loader.position
        if isinstance(self._loader, IterableLoader):
            self._first_epoch = 0
        elif has_no_batch and not progress.last_step_rng:
            self._first_epoch, self._target = progress.loader.position.epoch + 1, None
        else:
            self._first_epoch = progress.loader.position.epoch
        if self._target and call.args.ignore_data_skip:
            self._target = DataPosition(self._first_epoch)
            self._progress = DataProgress(batches.config, LoaderState(self._target))
        self._starts_with_skipping = self._target is not None
        self._check = LoopCheck(trainer, adapter, state.global_step)
        self._loop_loader = ResumedLoopLoader(
            call.train_dataloader, self._read, self._first_epoch, self._check.epoch
        )
        self._step_with_true_epoch = state.global_step
        self._has_begun = self._is_restored = False

    def run(self, run_loop: RunLoop) -> object:
        trainer, call = self._trainer, self._call
        epochs = 0 if self._is_finished else max(call.num_train_epochs - self._first_epoch, 0)
        fresh = call._replace(
            train_dataloader=self._loop_loader, num_train_epochs=epochs, resume_from_checkpoint=None
        )
        trainer.state = self._state
        self._adapter.info(f"  Continuing training from global step {self._saved_step}")
        if not epochs:
            self._restore()
        with (
            patching.wrapped(trainer, _maybe_log_save_evaluate=self._maybe_log_save_evaluate),
            patching.wrapped(
                trainer.callback_handler,
                on_train_begin=self._on_train_begin,
                on_epoch_begin=self._on_epoch_begin,
                on_epoch_end=self._on_epoch_end,
                on_step_begin=self._check.on_step_begin,
                on_step_end=self._on_step_end,
            ),
        ):
            try:
                output = run_loop(fresh)
            except _TrainingStopped:
                if call.args.ignore_data_skip and trainer.timers:
                    trainer.timers("read-data").stop()  # the loop starts it again
                self._saved_epoch = self._state.epoch
                return run_loop(fresh._replace(num_train_epochs=0))  # only what follows the last epoch
        if epochs:
            self._check.at_end()
        return output

    def _saved_or_estimated_progress(self) -> DataProgress:
        saved, config, step = self._saved.progress, self._batches.config, self._saved_step
        if saved and saved.config != config:
            cause = "The data's length, the batch size, the accumulation or the replicas have changed"
        elif saved and self._saved.randomness.state:
            return saved
        else:
            cause = "The checkpoint has no usable record of the data pipeline"
        if not (self._call.args.ignore_data_skip or self._is_finished):
            _log.warning("%s. The data position is estimated from global_step, and may not be exact.", cause)
        if config.batches_per_epoch is None:
            return DataProgress(config, LoaderState(DataPosition(batches=step * config.accumulation_steps)))
        epoch, steps = divmod(step, self._call.num_update_steps_per_epoch)
        if not steps:
            return DataProgress(config, LoaderState(DataPosition(epoch - 1)), epoch_ended=True)
        return DataProgress(config, LoaderState(DataPosition(epoch, steps * config.accumulation_steps)))

    def _on_train_begin(
        self, event: Event, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> TrainerControl:
        self._check.at_start()
        self._state = state  # a loop may have copied it
        state.epoch, state.num_train_epochs = self._saved_epoch, self._call.num_train_epochs
        if self._has_begun:
            return control
        self._has_begun = True
        control = event(args, state, control)
        if isinstance(self._loader, MapStyleLoader) and not (self._starts_with_skipping or self._is_finished):
            self._loader.continue_after(self._progress.loader)
        return control

    def _on_epoch_begin(self, event: Event, *arguments: Any) -> TrainerControl:
        if not (self._target or self._is_restored):
            self._restore()
            if not self._progress.epoch_ended:
                self._end_epoch()
        elif isinstance(self._loader, IterableLoader) and self._loader.position.epoch < 0:
            self._state.epoch = 0
        return event(*arguments)

    def _on_epoch_end(self, event: Event, *arguments: Any) -> TrainerControl:
        if self._is_restored:
            return event(*arguments)
        self._state.epoch = self._epoch_at_last_step()  # callbacks may prepare the next epoch's data by it
        control = event(*arguments)
        control.should_log = control.should_evaluate = control.should_save = False
        return control

    def _on_step_end(self, event: Event, *arguments: Any) -> TrainerControl:
        self._correct_epoch()
        return event(*arguments)

    def _maybe_log_save_evaluate(
        self,
        method: Callable[..., object],
        tr_loss: object,
        model: Layer,
        epoch: int,
        *rest: Any,
        **named: Any,
    ) -> object:
        if tr_loss is not None:  # the call is the loop's
            self._check.epoch(epoch)
            self._correct_epoch()  # a step that `skip_data_intervals` drops has no `on_step_end`
        return method(tr_loss, model, self._loader.position.epoch, *rest, **named)

    def _correct_epoch(self) -> None:
        if self._state.global_step != self._step_with_true_epoch:
            self._step_with_true_epoch = self._state.global_step
            self._state.epoch = self._epoch_at_last_step()

    def _epoch_at_last_step(self) -> float:
        """`state.epoch` as an uninterrupted loop has it."""
        config, read = self._batches.config, self._loader.batches_in_epoch
        length = config.batches_per_epoch or self._call.args.max_steps * config.accumulation_steps
        return self._loader.position.epoch + (read - read % config.accumulation_steps) / length

    def _read(self) -> Iterator[Batch]:
        return self._check.counting(self._batches.read(self._start_epoch))

    def _start_epoch(self) -> Iterator[Batch]:
        loader, progress, start_epoch = self._loader, self._progress, self._batches.start_epoch
        if not (target := self._target):
            return start_epoch()
        batches = start_epoch(target)
        while isinstance(loader, IterableLoader) and loader.is_before(target):
            self._turn_epoch()
            batches = start_epoch(target)
        if not loader.is_at(target):
            self._on_divergence()
        self._target, self._state.epoch = None, self._saved_epoch
        if progress.last_step_rng:
            loader.rng.set(progress.last_step_rng)
        elif not progress.epoch_ended:
            self._restore()
        self._batches.note_step_end()
        if (progress.last_step_rng or not progress.epoch_stopped) and (first := list(islice(batches, 1))):
            return chain(first, batches)
        self._turn_epoch()  # the loop takes an epoch with no batch for the end of the data
        if not (first := list(islice(batches := start_epoch(), 1))):
            # The data has run out. Stop here: the loop fails if its first epoch has no batch.
            self._trainer.control.should_training_stop = True
            self._end_epoch()
        return chain(first, batches)

    def _turn_epoch(self) -> None:
        """Do what the loop does between two epochs."""
        trainer = self._trainer
        self._end_epoch()
        self._loop_loader.skip_epoch()
        trainer.control = trainer.callback_handler.on_epoch_begin(
            trainer.args, trainer.state, trainer.control
        )

    def _end_epoch(self) -> None:
        """The checkpoint exists already, but an evaluation must run, since it may draw random numbers."""
        trainer, call = self._trainer, self._call
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        trainer.control.should_log = trainer.control.should_save = False
        if self._target:
            trainer.control.should_training_stop = False  # the saved run got past this epoch
            return
        if not self._on_all_ranks:
            trainer.control.should_evaluate = False  # the other ranks skip it, and it is collective
        trainer._maybe_log_save_evaluate(None, call.model, 0, call.ignore_keys_for_eval, inputs=None)
        if trainer.control.should_training_stop:
            self._restore()
            raise _TrainingStopped

    def _restore(self) -> None:
        if self._is_restored:
            return
        self._is_restored = True
        if self._starts_with_skipping:
            # Epoch callbacks have run a second time, and some step the scheduler.
            self._state.epoch = self._saved_epoch
            lr_scheduler.set_state(self._trainer.lr_scheduler, self._saved_scheduler)
        self._saved.restore_rng(self._trainer, self._adapter)
        if self._saved.progress and self._saved.randomness.state:
            self._loader.rng.set(self._saved.progress.loader.held_rng)

    def _on_divergence(self) -> None:
        cause = "the data does not repeat: other batches, or too few, lead to the saved step"
        if not self._saved.randomness.has_seed:
            raise RngError(
                self._saved.folder,
                cause,
                "Keep the data and its seeds as they were, and give its generators to ucx.rng.register; "
                "or continue regardless with attach(trainer, reseed=SEED) or ignore_data_skip",
            )
        _log.warning("Continuing, though %s.", cause)
