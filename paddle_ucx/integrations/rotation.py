"""A trainer's `save_total_limit`, deferred until after the commit and limited by `retention`."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.output import Output
from paddle_ucx.state import retention
from paddle_ucx.storage.names import STEP_FOLDER

_log = logging.getLogger("paddle_ucx")


class Rotation:
    """The calls of `_rotate_checkpoints` that one rank has made in a save."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, output: Output) -> None:
        self.has_rolled_back = self._is_uploaded = False
        self._trainer, self._output = trainer, output
        self.is_overridden = adapter.overrides(trainer, "_rotate_checkpoints")
        self._calls: dict[Path, Callable[[], None]] = {}

    def defer(self, rotate: Callable[..., None], *arguments: Any, **named: Any) -> None:
        folder = named.get("output_dir") or next(iter(arguments[1:]), None) or self._trainer.args.output_dir
        self._calls[storage.real_path(folder)] = partial(rotate, *arguments, **named)

    def note_upload(self) -> None:
        """The remote has the newest checkpoint, so the next `run` applies there too."""
        self._is_uploaded = True

    def run(self, newest: Path | None) -> None:
        """`newest` is None if the trainer saves somewhere else, which leaves the rotation to it."""
        calls, self._calls = self._calls, {}
        remote, self._is_uploaded = self._output.remote_folder if self._is_uploaded else None, False
        try:
            for folder, rotate in calls.items():
                if newest is None:
                    rotate()
                elif folder != storage.real_path(newest.parent):
                    _remove_signals(folder, newest.parent)
                elif self._output.is_leader and (remote or not self._output.remote):
                    self._rotate(newest, rotate, remote)
            if newest and remote and not self.is_overridden:
                self._output.clear_working_folder(but=newest)
                if ranks.rank() == 0 and self._limit > 0:
                    retention.rotate(self._plan(remote / newest.name), self._limit)
        except CheckpointError as error:
            _log.warning("Nothing is rotated this time. %s", error)

    @property
    def _limit(self) -> int:
        return self._trainer.args.save_total_limit or 0

    def _plan(self, newest: Path) -> retention.RetentionPlan:
        recorded = self._trainer.state.best_model_checkpoint
        best = storage.as_path(recorded) if recorded else None
        if best and self._output.holds(best):
            best = newest.with_name(best.name)
        return retention.plan(newest, best, self.has_rolled_back)

    def _rotate(self, newest: Path, rotate: Callable[[], None], remote: Path | None) -> None:
        if (limit := self._limit) <= 0 and not self.is_overridden:
            return
        plan = self._plan(newest)
        if not self.is_overridden:
            retention.rotate(plan, limit)
            return
        # A subclass's own policy deletes from the front of this list.
        offered = [*reversed(plan.deletable), *sorted(plan.kept, key=newest.__eq__)[-max(limit, 1) :]]
        with patching.replaced(self._trainer, _sorted_checkpoints=lambda *_, **__: list(map(str, offered))):
            rotate()
        for folder in offered if remote and ranks.rank() == 0 else ():  # it cannot run at a URL
            if remote and folder.name != newest.name and not storage.exists(folder):
                storage.discard(remote / folder.name)


def without_copies(sorted_checkpoints: Callable[..., list[str]], *arguments: Any, **named: Any) -> list[str]:
    """The libraries' patterns also match a user's copy, such as `checkpoint-best`."""
    return [
        path
        for path in sorted_checkpoints(*arguments, **named)
        if re.fullmatch(r"\w+-[0-9]+", Path(path).name)
    ]


def _remove_signals(signal_dir: Path, output_dir: Path) -> None:
    """`output_signal_dir` has a folder of empty files for each checkpoint."""
    with suppress(CheckpointError):
        for name in filter(STEP_FOLDER.fullmatch, storage.names_in(signal_dir)):
            is_signals = all(inner.startswith(".") for inner in storage.names_in(signal_dir / name))
            if is_signals and not storage.exists(output_dir / name):
                storage.discard(signal_dir / name)
