"""A trainer's data position and RNG state: written at each save, and restored around its loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_ucx import rng
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks, schedulers
from paddle_ucx.backend.loaders import Loader, is_iterable
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import TrainerError
from paddle_ucx.integrations import resume_point, trainer_loader, training_loop
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerAdapter, TrainerControl, TrainerState
from paddle_ucx.integrations.data_record import NAME_PATTERN, DataRecord, Interruption, file_name
from paddle_ucx.integrations.early_stop import StopWatch
from paddle_ucx.integrations.fast_forward import FastForward
from paddle_ucx.integrations.pending_microbatches import PendingMicrobatches
from paddle_ucx.integrations.saved_run import SavedRun
from paddle_ucx.integrations.trainer_batches import SavePoint, TrainerBatches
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

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, restore_state: Callable[[], None]) -> None:
        self._trainer, self._adapter, self._restore_state = trainer, adapter, restore_state
        self._loop_owners = training_loop.loop_owners(trainer)
        self._pending = PendingMicrobatches(trainer)
        self._stops = StopWatch(trainer)
        self._saved: SavedRun | None = None
        self.has_entered_loop = False
        self._batches: TrainerBatches | None = None
        self.interruption: Interruption | None = None  # for the next save
        self._before_evaluation = SavePoint(None)
        self._forward: FastForward | None = None

    @property
    def can_repeat_step(self) -> bool:
        """Whether a save between two micro-batches resumes at their step's start."""
        return self._batches is not None

    @property
    def evaluations_done(self) -> int:
        """Of the datasets whose evaluation a resume is completing, those that the saved job got through."""
        return self._forward.evaluations_done if self._forward else 0

    def note_evaluation(self) -> None:
        """One that is interrupted runs again, so the save goes back to this moment."""
        point = self._save_point()
        self._before_evaluation = point._replace(rng=point.rng or rng.capture())

    def prepare_resume(
        self, checkpoint: CheckpointReader, library_folder: Path, randomness: Randomness
    ) -> None:
        if self._loop_loads_unknown_state() and not randomness.has_seed:
            raise TrainerError(
                f"{self._loop_owners[-1].__name__}.{LOOP}",
                "it uses resume_from_checkpoint for more than the libraries do, and an exact resume runs it "
                "without one",
                "Move that code to a callback, or to an override that calls super(); or let the loop skip "
                "the data by itself, which may not be exact, with attach(trainer, reseed=SEED)",
            )
        files = [
            checkpoint.folder / name for name in sorted(checkpoint.names) if NAME_PATTERN.fullmatch(name)
        ]
        record = self._read_record(checkpoint, has_same_ranks=randomness.state is not None)
        self._saved = SavedRun(
            checkpoint.folder, library_folder, record, randomness, self._restore_state, files
        )

    def state_dict(self) -> dict[str, Any]:
        """The state of the dataset, the sampler and the collator. Empty if they offer none."""
        progress = self._save_point().progress
        return progress.objects() if progress else {}

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before the loop begins."""
        if (saved := self._saved) and saved.record and saved.progress:
            record = replace(saved.record, progress=saved.progress.with_objects(state))
            self._saved = replace(saved, record=record)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A run that is counted in epochs builds its LR schedule for the steps that it will really take."""
        trainer, loaders = self._trainer, []

        def get_train_dataloader(method: Callable[..., object], *arguments: Any, **named: Any) -> object:
            loaders.append(method(*arguments, **named))
            return loaders[-1]

        def create(method: Callable[..., object], num_training_steps: int) -> object:
            if self._saved and loaders and trainer.args.max_steps <= 0 and not self.has_entered_loop:
                num_training_steps = self._steps_of_run(self._saved, loaders[-1]) or num_training_steps
            return method(num_training_steps=num_training_steps)

        with patching.wrapped(
            trainer, get_train_dataloader=get_train_dataloader, create_optimizer_and_scheduler=create
        ):
            yield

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
        args, point = self._trainer.args, self._save_point()
        if self._batches:
            self._batches.loader.warn_of_late_generators()
        pending = self._pending.write(folder, as_at_step_end=point.is_earlier)
        epochs = None if args.max_steps > 0 else args.num_train_epochs
        record = DataRecord(point.progress, pending, epochs, self._stops.stop, interruption=self.interruption)
        record.write(folder / file_name(ranks.rank()))
        directory.add_to_checkpoint(folder, point.rng)

    def _save_point(self) -> SavePoint:
        if self.interruption and self.interruption.evaluations_done is not None:
            return self._before_evaluation
        return self._batches.save_point() if self._batches else SavePoint(None)

    def _read_record(self, checkpoint: CheckpointReader, has_same_ranks: bool) -> DataRecord | None:
        """This rank's, if it still is the same replica. Otherwise rank 0's stands for all."""
        args = self._trainer.args
        for rank in ranks.rank(), 0:
            if file_name(rank) not in checkpoint.names:
                continue
            record = DataRecord.read(checkpoint.folder / file_name(rank))
            if (progress := record.progress) is None:
                return record
            config = progress.config
            if config.replica is None and (has_same_ranks or not rank):
                config = config._replace(replica=args.dataset_rank if has_same_ranks else 0)
            if not rank or (config.replicas, config.replica) == (args.dataset_world_size, args.dataset_rank):
                return replace(record, progress=replace(progress, config=config))
        return None

    def _steps_of_run(self, saved: SavedRun, paddle_loader: Loader) -> int | None:
        """A collective call. None if the library's number holds."""
        args = self._trainer.args
        can_read = trainer_loader.can_read(paddle_loader) and not self._loop_loads_unknown_state()
        if not current_coordinator().all("train", can_read):
            return None
        state, loader = (
            self._adapter.load_state(saved.library_folder),
            trainer_loader.resumable(paddle_loader, args),
        )
        length = resume_point.run_length(
            saved, resume_point.find(saved, state, loader, args), state, loader, args
        )
        return length and length.steps

    def _run(self, run_loop: RunLoop, call: LoopArguments) -> object:
        trainer, self.has_entered_loop = self._trainer, True
        self._saved = saved = self._saved if call.resume_from_checkpoint else None
        self._batches = batches = self._resumable_batches(call)
        # The loop calls `_load_rng_state` at each epoch of some samplers, which would rewind the generators.
        with (
            patching.replaced(trainer, _load_rng_state=lambda checkpoint: None),
            self._stops.installed(),
            batches.tracking() if batches else nullcontext(),
        ):
            if saved:
                return self._resume(saved, run_loop, call)
            if batches:
                call = call._replace(train_dataloader=LoopLoader(call.train_dataloader, batches.read))
            with self._pending.tracking():
                return run_loop(call)

    def _resume(self, saved: SavedRun, run_loop: RunLoop, call: LoopArguments) -> object:
        trainer, adapter, coordinator = self._trainer, self._adapter, current_coordinator()
        state = coordinator.run("train", lambda: adapter.load_state(saved.library_folder))
        coordinator.require_same("train", "global_step", state.global_step)
        # Ranks that need no data, such as a pipeline's middle stages, may have another kind of loader.
        all_run_fresh = coordinator.all("train", self._batches is not None)
        if any(parameter.grad is not None for parameter in trainer.model.parameters()):
            trainer.optimizer.clear_grad()  # of a step that this trainer has left unfinished
        if not self._batches:
            self._restore_record(saved)
            with self._pending.tracking():
                return self._resume_in_library(saved, state, run_loop, call)
        point = resume_point.find(saved, state, self._batches.loader, trainer.args, all_run_fresh)
        self._restore_record(saved, reads_pending_again=point.is_rewound)
        if not all_run_fresh:
            adapter.join_state_load(saved.library_folder, state.global_step)
        with self._pending.tracking():
            self._forward = FastForward(
                trainer, adapter, saved, state, self._batches, call, point, all_run_fresh
            )
            return self._forward.run(run_loop)

    def _resume_in_library(
        self, saved: SavedRun, state: TrainerState, run_loop: RunLoop, call: LoopArguments
    ) -> object:
        trainer, adapter = self._trainer, self._adapter
        if state.global_step >= call.max_steps or saved.has_ended(trainer, state, may_ask=False):
            # The loop checks for the end only after a step.
            def on_train_begin(event: Event, *arguments: Any) -> TrainerControl:
                control = event(*arguments)
                saved.restore_rng(trainer, adapter)
                return control

            with patching.wrapped(trainer.callback_handler, on_train_begin=on_train_begin):
                return run_loop(call._replace(num_train_epochs=0))
        with saved.restoring_rng(trainer, adapter, call.num_update_steps_per_epoch):
            return run_loop(call)

    def _resumable_batches(self, call: LoopArguments) -> TrainerBatches | None:
        loader = call.train_dataloader
        if not trainer_loader.can_read(loader) or is_iterable(loader) != (call.len_dataloader is None):
            reader = type(loader).__name__
        elif self._saved and self._loop_loads_unknown_state():
            reader = f"{self._loop_owners[-1].__name__}.{LOOP}"
        else:
            return TrainerBatches(self._trainer, loader, self._pending)
        _log.warning(_OWN_READER, reader)
        return None

    def _loop_loads_unknown_state(self) -> bool:
        return training_loop.loads_unknown_state(self._loop_owners[-1])

    def _restore_record(self, saved: SavedRun, reads_pending_again: bool = False) -> None:
        record = saved.record
        pending = record.pending if record and not reads_pending_again else None
        self._pending.restore(saved.folder, pending, saved.has_same_ranks)
        if record:
            schedulers.set_undeclared_state(self._trainer.lr_scheduler, record.scheduler)
            for callback, count in zip(self._early_stoppers(), record.patience, strict=False):
                setattr(callback, _PATIENCE, count)

    def _early_stoppers(self) -> list[object]:
        return [
            callback for callback in self._trainer.callback_handler.callbacks if hasattr(callback, _PATIENCE)
        ]
