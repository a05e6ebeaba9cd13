"""A trainer's resume as a fresh loop, whose loader starts at the saved data position.

The loop gets no checkpoint, the restored `trainer.state` and the number of epochs that remain. So it counts
epochs and batches from 0, and those counts are corrected wherever they leave it.
"""

import logging
from collections.abc import Callable, Iterator
from copy import copy
from itertools import chain, islice
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.data import digests
from paddle_ucx.data.position import LoaderState
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import DataChangedError
from paddle_ucx.integrations import resume_point
from paddle_ucx.integrations.adapter import (
    Event,
    Trainer,
    TrainerAdapter,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from paddle_ucx.integrations.resume_point import ResumePoint
from paddle_ucx.integrations.saved_run import SavedRun
from paddle_ucx.integrations.trainer_batches import TrainerBatches
from paddle_ucx.integrations.training_loop import LoopArguments, LoopCheck, ResumedLoopLoader, RunLoop
from paddle_ucx.rng.streams import DataRng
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
        point: ResumePoint,
        on_all_ranks: bool,
    ) -> None:
        self._trainer, self._adapter, self._saved, self._point = trainer, adapter, saved, point
        self._batches, self._loader = batches, batches.loader
        self._state, self._on_all_ranks = state, on_all_ranks
        self._saved_state, self._saved_step, self._saved_epoch = copy(state), state.global_step, state.epoch
        self._saved_scheduler = lr_scheduler.state_of(trainer.lr_scheduler)
        self._progress = batches.resumed = progress = point.progress
        point.configure(self._loader, saved.progress)
        if length := resume_point.run_length(saved, point, state, self._loader, call.args):
            call = call._replace(max_steps=length.steps, num_train_epochs=length.epochs)
        self._call = call
        self._is_finished = state.global_step >= call.max_steps or saved.has_ended(trainer, state, False)
        if not self._is_finished and point.why_refused:
            self._on_divergence(point.why_refused)
        if not self._is_finished and point.why_estimated:
            _log.warning("%s. The data position is estimated, and may not be exact.", point.why_estimated)
        # The state to skip to, until it is reached. None from the start if the next epoch comes first.
        self._target: LoaderState | None = progress.loader
        self._replays = self._loader.needs_replay(progress.loader)
        if self._replays:
            self._first_epoch = 0
        elif progress.has_no_batch:
            self._first_epoch, self._target = progress.loader.position.epoch + 1, None
        else:
            self._first_epoch = progress.loader.position.epoch
        self._starts_with_skipping = self._target is not None
        self._check = LoopCheck(trainer, adapter, state.global_step)
        self._loop_loader = ResumedLoopLoader(
            call.train_dataloader, self._read, self._first_epoch, self._check.epoch
        )
        self._step_with_true_epoch = state.global_step
        self._has_begun = self._has_epochs = self._is_restored = False
        self._interruption = saved.record.interruption if saved.record and on_all_ranks else None
        self.evaluations_done = 0

    def run(self, run_loop: RunLoop) -> object:
        trainer, call = self._trainer, self._call
        epochs = 0 if self._is_finished else max(call.num_train_epochs - self._first_epoch, 0)
        fresh = call._replace(
            train_dataloader=self._loop_loader, num_train_epochs=epochs, resume_from_checkpoint=None
        )
        trainer.state = self._state
        self._adapter.info(f"  Continuing training from global step {self._saved_step}")
        self._has_epochs = epochs > 0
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
        if not self._has_epochs:
            self._restore()
        elif not self._starts_with_skipping:
            self._loader.continue_after(self._progress.loader)
        return control

    def _on_epoch_begin(self, event: Event, *arguments: Any) -> TrainerControl:
        if not (self._target or self._is_restored):
            self._restore()
            if not self._progress.epoch_ended:
                self._end_epoch()
        elif self._replays and self._loader.position.epoch < 0:
            self._state.epoch = 0
        elif self._target and not self._replays and (begin := self._progress.epoch_begin):
            self._state.epoch = begin.epoch
            DataRng({}).set_host(begin.rng)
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
        config, position = self._batches.config, self._loader.position
        if self._progress.has_changed and config.batches_per_epoch and position.length:
            done = 1.0 if self._loader.is_exhausted else (position.samples or 0) / position.length
            return position.epoch + min(done, 1.0)
        read = position.batches
        length = config.batches_per_epoch or self._call.args.max_steps * config.accumulation_steps
        return position.epoch + (read - read % config.accumulation_steps) / length

    def _read(self) -> Iterator[Batch]:
        return self._check.counting(self._batches.read(self._start_epoch))

    def _start_epoch(self) -> Iterator[Batch]:
        loader, progress, start_epoch = self._loader, self._progress, self._batches.start_epoch
        if not (target := self._target):
            return self._first_batches() if loader.position is progress.loader.position else start_epoch()
        batches = start_epoch(target)
        while loader.is_before(target.position):
            self._turn_epoch()
            batches = start_epoch(target)
        if self._point.index_sum_is_shared:
            self._check_index_sums()
        if loader.divergence:
            self._on_divergence(loader.divergence)
        self._target, self._state.epoch = None, self._saved_epoch
        if progress.last_step_rng:
            loader.rng.set(progress.last_step_rng)
        elif not progress.epoch_ended:
            self._restore()
        if (progress.last_step_rng or not progress.epoch_stopped) and (first := list(islice(batches, 1))):
            return chain(first, batches)
        self._turn_epoch()  # the loop takes an epoch with no batch for the end of the data
        return self._first_batches()

    def _first_batches(self) -> Iterator[Batch]:
        if not (first := list(islice(batches := self._batches.start_epoch(), 1))):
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
        """The checkpoint exists already, but an evaluation must run, since it may draw random numbers.

        One that SIGTERM has caused is saved again, since the evaluation may make it the best.
        """
        trainer, call = self._trainer, self._call
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        trainer.control.should_log = False
        trainer.control.should_save &= self._is_restored and self._interruption is not None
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
        if self._saved.has_same_ranks:
            self._loader.restore_held(self._progress.loader)
        if self._interruption and self._interruption.evaluations_done is not None:
            self._complete_evaluation(self._interruption.evaluations_done, self._interruption.should_save)
        if self._has_epochs and self._on_all_ranks:
            # Only now do the callbacks have their state. One may have stopped the run on a single rank.
            has_ended = self._saved.has_ended(self._trainer, self._saved_state, may_ask=True)
            if current_coordinator().any("train", has_ended):
                raise _TrainingStopped

    def _complete_evaluation(self, done: int, should_save: bool) -> None:
        trainer, call, control = self._trainer, self._call, self._trainer.control
        if trainer.eval_dataset is None:
            return
        control.should_log, control.should_evaluate, control.should_save = False, True, should_save
        self.evaluations_done = done
        trainer._maybe_log_save_evaluate(None, call.model, 0, call.ignore_keys_for_eval, inputs=None)
        self.evaluations_done = 0
        if trainer.control.should_training_stop and self._has_epochs:
            raise _TrainingStopped

    def _check_index_sums(self) -> None:
        """A collective call: whether the replicas together have skipped the samples that were trained on."""

        def compare(by_rank: list[tuple[int, int]]) -> bool:
            return (sum(dict(by_rank).values()) - self._saved.index_sum()) % digests.MODULUS == 0

        replica, index_sum = self._batches.config.replica or 0, self._loader.position.index_sum or 0
        if not current_coordinator().reduce("train", lambda: (replica, index_sum), compare):
            self._loader.divergence = (
                "with these sizes the sampler gives other samples up to the saved position"
            )

    def _on_divergence(self, cause: str) -> None:
        if not self._saved.randomness.has_seed:
            raise DataChangedError(
                self._saved.folder,
                f"the data does not repeat: {cause}",
                "Keep the data and its seeds as they were, and give its generators to ucx.rng.register. "
                "Or start the epoch anew with ignore_data_skip=True, or skip as many samples as were trained "
                "on with attach(trainer, reseed=SEED)",
            )
        _log.warning("Continuing, though the data does not repeat: %s.", cause)
