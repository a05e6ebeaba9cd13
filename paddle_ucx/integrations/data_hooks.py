"""A trainer's data position and RNG state: written at each save, and restored around its loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend import optimizers, ranks
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import TrainerError
from paddle_ucx.integrations import training_loop
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerAdapter, TrainerControl
from paddle_ucx.integrations.data_record import DataRecord, file_name
from paddle_ucx.integrations.fast_forward import FastForward
from paddle_ucx.integrations.pending_microbatches import PendingMicrobatches
from paddle_ucx.integrations.saved_run import SavedRun
from paddle_ucx.integrations.trainer_batches import TrainerBatches
from paddle_ucx.integrations.training_loop import LOOP, LoopArguments, LoopLoader, RunLoop
from paddle_ucx.rng import directory
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.randomness import Randomness

_OWN_READER = "%s reads the data by itself: its order and random numbers may not resume exactly."
_PATIENCE = "early_stopping_patience_counter"
_log = logging.getLogger("paddle_ucx")


class DataHooks:
    """The part of one call of `train` that concerns the data.

    Args:
        restore_state: Called once in a resume, when the loop is back at the moment of the save.
    """

    def __init__(
        self, trainer: Trainer, adapter: TrainerAdapter, restore_state: Callable[[], None] = lambda: None
    ) -> None:
        self._trainer, self._adapter, self._restore_state = trainer, adapter, restore_state
        self._source_state: dict[str, Any] = {}
        self._loop_owners = training_loop.loop_owners(trainer)
        self._pending = PendingMicrobatches(trainer)
        self._saved: SavedRun | None = None
        self.has_entered_loop = False
        self._batches: TrainerBatches | None = None

    def prepare_resume(self, checkpoint: CheckpointReader, randomness: Randomness) -> None:
        if self._loop_loads_unknown_state() and not randomness.has_seed:
            raise TrainerError(
                f"{self._loop_owners[-1].__name__}.{LOOP}",
                "it uses resume_from_checkpoint for more than the libraries do, and an exact resume runs it "
                "without one",
                "Move that code to a callback, or to an override that calls super(); or let the loop skip "
                "the data by itself, which may not be exact, with attach(trainer, reseed=SEED)",
            )
        name = file_name(ranks.rank())
        if name not in checkpoint.names and not randomness.state:
            name = file_name(0)  # a rank that the job has gained needs the others' scheduler and patience
        record = DataRecord.read(checkpoint.folder / name) if name in checkpoint.names else None
        self._saved = SavedRun(checkpoint.folder, record, randomness, self._restore_state)

    def state_dict(self) -> dict[str, Any]:
        """The state of the dataset, the sampler and the collator. Empty if they offer none."""
        return self._source_state

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before the loop begins."""
        self._source_state = state

    def run_loop(self, loop: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
        """Wraps `_inner_training_loop`. A collective call."""
        if len(self._loop_owners) == 1:
            return self._run(*training_loop.split_call(loop, arguments, named))

        def inner(loop: Any, /, *arguments: Any, **named: Any) -> object:
            if loop.__self__ is not self._trainer:
                return loop(*arguments, **named)
            return self._run(*training_loop.split_call(loop, arguments, named))

        def on_train_begin(event: Event, *arguments: Any) -> TrainerControl:
            if self._saved and not self.has_entered_loop:
                raise training_loop.not_resumable(
                    self._trainer, self._adapter, "it does not call super() here"
                )
            return event(*arguments)

        # An override that calls `super()` must still see the checkpoint and the trainer's loader.
        with (
            patching.wrapped(self._loop_owners[-1], _inner_training_loop=inner),
            patching.wrapped(self._trainer.callback_handler, on_train_begin=on_train_begin),
        ):
            return loop(*arguments, **named)

    def resume_other_loop(self, patches: ExitStack) -> None:
        """For a subclass whose `train` has a loop of its own. A collective call, as that loop begins."""
        if saved := self._saved:
            _log.warning(_OWN_READER, f"{type(self._trainer).__name__}.train")
            self._restore_record(saved)
            patches.enter_context(saved.restoring_rng(self._trainer, self._adapter, None))

    def write(self, folder: Path) -> None:
        progress = self._batches.progress(self._trainer.control) if self._batches else None
        if self._batches and self._saved and not progress:
            progress = self._saved.progress  # nothing has been read since the resume
        record = DataRecord(
            progress,
            self._pending.write(folder, as_at_step_end=bool(progress and progress.last_step_rng)),
            optimizers.undeclared_state(self._trainer.lr_scheduler),
            [getattr(callback, _PATIENCE) for callback in self._early_stoppers()],
        )
        record.write(folder / file_name(ranks.rank()))
        directory.add_to_checkpoint(folder)

    def _run(self, run_loop: RunLoop, call: LoopArguments) -> object:
        trainer, self.has_entered_loop = self._trainer, True
        self._saved = saved = self._saved if call.resume_from_checkpoint else None
        self._batches = batches = self._resumable_batches(call)
        if saved:
            self._restore_record(saved)
        # The loop calls `_load_rng_state` at each epoch of some samplers, which would rewind the generators.
        with (
            patching.replaced(trainer, _load_rng_state=lambda checkpoint: None),
            self._pending.tracking(),
            batches.tracking(trainer.callback_handler) if batches else nullcontext(),
        ):
            if saved:
                return self._resume(saved, run_loop, call)
            if batches:
                call = call._replace(train_dataloader=LoopLoader(call.train_dataloader, batches.read))
            return run_loop(call)

    def _resume(self, saved: SavedRun, run_loop: RunLoop, call: LoopArguments) -> object:
        trainer, adapter, coordinator = self._trainer, self._adapter, current_coordinator()
        state = coordinator.run("train", lambda: adapter.load_state(saved.folder))
        coordinator.require_same("train", "global_step", state.global_step)
        # Ranks that need no data, such as a pipeline's middle stages, may have another kind of loader.
        all_run_fresh = coordinator.all("train", self._batches is not None)
        if not self._batches:
            if state.global_step >= call.max_steps:
                call = call._replace(num_train_epochs=0)  # the loop checks for the end only after a step
                saved.restore_rng(trainer, adapter)
            with saved.restoring_rng(trainer, adapter, call.num_update_steps_per_epoch):
                return run_loop(call)
        if not all_run_fresh:
            adapter.join_state_load(saved.folder, state.global_step)
        return FastForward(trainer, adapter, saved, state, self._batches, call, all_run_fresh).run(run_loop)

    def _resumable_batches(self, call: LoopArguments) -> TrainerBatches | None:
        if not TrainerBatches.can_read(call):
            reader = type(call.train_dataloader).__name__
        elif self._saved and self._loop_loads_unknown_state():
            reader = f"{self._loop_owners[-1].__name__}.{LOOP}"
        else:
            return TrainerBatches(call)
        _log.warning(_OWN_READER, reader)
        return None

    def _loop_loads_unknown_state(self) -> bool:
        return training_loop.loads_unknown_state(self._loop_owners[-1])

    def _restore_record(self, saved: SavedRun) -> None:
        record = saved.record
        self._pending.restore(saved.folder, record.pending if record else None, bool(saved.randomness.state))
        if record:
            optimizers.set_undeclared_state(self._trainer.lr_scheduler, record.scheduler)
            for callback, count in zip(self._early_stoppers(), record.patience, strict=False):
                setattr(callback, _PATIENCE, count)

    def _early_stoppers(self) -> list[object]:
        return [
            callback for callback in self._trainer.callback_handler.callbacks if hasattr(callback, _PATIENCE)
        ]
