"""The checkpoint that a trainer resumes from, and the resume of a loop that skips batches by itself."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerAdapter, TrainerControl, TrainerState
from paddle_ucx.integrations.data_record import DataProgress, DataRecord
from paddle_ucx.state.randomness import Randomness

_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class SavedRun:
    """What a rank has read of a checkpoint for its loop."""

    folder: Path
    library_folder: Path  # with the files that the library's own code opens
    record: DataRecord | None  # None if the library saved without us
    randomness: Randomness
    restore_state: Callable[[], None]
    record_files: list[Path]  # of all ranks

    @property
    def has_same_ranks(self) -> bool:
        return self.randomness.state is not None

    def index_sum(self) -> int:
        """Of all replicas. It reads every rank's record."""
        sums = {}
        for progress in (DataRecord.read(path).progress for path in self.record_files):
            if progress:
                sums[progress.config.replica] = (progress.trained or progress.loader).position.index_sum or 0
        return sum(sums.values())

    def has_ended(self, trainer: Trainer, state: TrainerState, may_ask: bool) -> bool:
        """Whether the saved run was over, and has not been made longer.

        With `may_ask`, the callbacks have their saved state, and the one that stopped the run may be called.
        """
        args, record = trainer.args, self.record
        if not record or (args.max_steps > state.max_steps if args.max_steps > 0 else not record.epochs):
            return False
        if args.max_steps <= 0 and args.num_train_epochs > record.epochs:
            return False
        if state.global_step >= state.max_steps:
            return True
        if not (record.stop and record.stop.stands(trainer, may_ask, record.interruption is not None)):
            return False
        _log.warning(
            "%s has ended this run at step %d. To continue, remove it, or raise max_steps or the epochs.",
            record.stop.callback,
            state.global_step,
        )
        return True

    @property
    def progress(self) -> DataProgress | None:
        return self.record.progress if self.record else None

    def restore_rng(self, trainer: Trainer, adapter: TrainerAdapter) -> None:
        self.restore_state()
        if self.randomness.state and adapter.overrides(trainer, "_load_rng_state"):
            type(trainer)._load_rng_state(trainer, str(self.library_folder))  # it may restore more than ours
        self.randomness.apply()

    @contextmanager
    def restoring_rng(
        self, trainer: Trainer, adapter: TrainerAdapter, steps_per_epoch: int | None
    ) -> Iterator[None]:
        """Let a loop load its state and skip its batches, and restore the RNG state once it has."""
        restore_once = cache(lambda: self.restore_rng(trainer, adapter))

        def on_epoch_begin(event: Event, *arguments: Any) -> TrainerControl:
            # If no batch is to be skipped, the state must precede the shuffle.
            is_at_boundary = steps_per_epoch and not trainer.state.global_step % steps_per_epoch
            if trainer.args.ignore_data_skip or is_at_boundary:
                restore_once()
            return event(*arguments)

        def on_step_begin(event: Event, *arguments: Any) -> TrainerControl:
            restore_once()
            return event(*arguments)

        with (
            patching.replaced(trainer, _load_rng_state=lambda checkpoint: restore_once()),
            patching.wrapped(
                trainer.callback_handler, on_epoch_begin=on_epoch_begin, on_step_begin=on_step_begin
            ),
        ):
            yield
