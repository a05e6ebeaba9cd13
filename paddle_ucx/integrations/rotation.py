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
from paddle_ucx.state import retention
from paddle_ucx.storage.names import STEP_FOLDER

_log = logging.getLogger("paddle_ucx")


class Rotation:
    """The calls of `_rotate_checkpoints` that one rank has made in a save."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter) -> None:
        self.has_rolled_back = False
        self._trainer = trainer
        self.is_overridden = adapter.overrides(trainer, "_rotate_checkpoints")
        self._calls: dict[Path, Callable[[], None]] = {}

    def defer(self, rotate: Callable[..., None], *arguments: Any, **named: Any) -> None:
        folder = named.get("output_dir") or next(iter(arguments[1:]), None) or self._trainer.args.output_dir
        self._calls[storage.real_path(folder)] = partial(rotate, *arguments, **named)

    def run(self, newest: Path | None) -> None:
        """`newest` is None if the trainer saves somewhere else, which leaves the rotation to it."""
        calls, self._calls = self._calls, {}
        for folder, rotate in calls.items():
            if newest is None:
                rotate()
            elif folder != storage.real_path(newest.parent):
                _remove_signals(folder, newest.parent)
            elif ranks.rank() == 0:
                try:
                    self._rotate(newest, rotate)
                except CheckpointError as error:
                    _log.warning("Nothing is rotated this time. %s", error)

    def _rotate(self, newest: Path, rotate: Callable[[], None]) -> None:
        limit, best = self._trainer.args.save_total_limit or 0, self._trainer.state.best_model_checkpoint
        if limit <= 0 and not self.is_overridden:
            return
        plan = retention.plan(newest, storage.as_path(best) if best else None, self.has_rolled_back)
        if not self.is_overridden:
            retention.rotate(plan, limit)
            return
        # A subclass's own policy deletes from the front of this list.
        offered = [*reversed(plan.deletable), *sorted(plan.kept, key=newest.__eq__)[-max(limit, 1) :]]
        with patching.replaced(self._trainer, _sorted_checkpoints=lambda *_, **__: list(map(str, offered))):
            rotate()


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
