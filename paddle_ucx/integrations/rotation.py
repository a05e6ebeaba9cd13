"""A trainer's `save_total_limit`, deferred until after the commit and limited by `retention`."""

import logging
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations import library_files
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.output import Output
from paddle_ucx.state import retention
from paddle_ucx.storage import scratch
from paddle_ucx.storage.names import STEP_FOLDER

_log = logging.getLogger("paddle_ucx")


class Rotation:
    """The calls of `_rotate_checkpoints` that one rank has made in a save."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, output: Output) -> None:
        self.has_rolled_back = self._is_uploaded = False
        self._trainer, self._output, self._state_file = trainer, output, adapter.state_file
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
        remotes, self._is_uploaded = self._output.remote_folders if self._is_uploaded else [], False
        try:
            for folder, rotate in calls.items():
                if newest is None:
                    rotate()
                elif folder != storage.real_path(newest.parent):
                    _remove_signals(folder, newest.parent)
                elif self._output.is_leader and (remotes or not self._output.remote):
                    self._rotate(newest, rotate, remotes)
            if newest and remotes and not self.is_overridden:
                self._output.clear_working_folder(but=newest)
                for remote in remotes if ranks.rank() == 0 and self._limit > 0 else ():
                    retention.rotate(self._plan(remote / newest.name), self._limit)
        except CheckpointError as error:
            _log.warning("Nothing is rotated this time. %s", error)

    @property
    def _limit(self) -> int:
        return self._trainer.args.save_total_limit or 0

    def _plan(self, newest: Path) -> retention.RetentionPlan:
        recorded = self._trainer.state.best_model_checkpoint
        best = storage.as_path(recorded) if recorded else None
        if best and (self._output.holds(best) or newest.parent in self._output.remote_folders):
            best = newest.with_name(best.name)
        return retention.plan(newest, best, self.has_rolled_back)

    def _rotate(self, newest: Path, rotate: Callable[[], None], remotes: list[Path]) -> None:
        if (limit := self._limit) <= 0 and not self.is_overridden:
            return
        plan = self._plan(newest)
        if not self.is_overridden:
            retention.rotate(plan, limit)
            return
        offered = self._offered(plan, newest)
        self._offer(offered, rotate)
        for remote in remotes if ranks.rank() == 0 else ():
            self._follow_at_remote(remote / newest.name, offered, rotate)

    def _offered(self, plan: retention.RetentionPlan, newest: Path) -> list[Path]:
        """A subclass's own policy deletes from the front of this list."""
        return [*reversed(plan.deletable), *sorted(plan.kept, key=newest.__eq__)[-max(self._limit, 1) :]]

    def _offer(self, folders: list[Path], rotate: Callable[[], None]) -> None:
        with patching.replaced(self._trainer, _sorted_checkpoints=lambda *_, **__: list(map(str, folders))):
            rotate()

    def _follow_at_remote(self, newest: Path, local: list[Path], rotate: Callable[[], None]) -> None:
        """The policy cannot run at a URL. If that has more, it is offered stand-ins for them all."""
        for folder in local:
            if folder.name != newest.name and not storage.exists(folder):
                storage.discard(newest.with_name(folder.name))
        plan = self._plan(newest)
        if {copy.name for copy in plan.deletable} <= {folder.name for folder in local}:
            return
        copies, stand_ins = self._offered(plan, newest), scratch.folder(f"rotation-{secrets.token_hex(8)}")
        try:
            for copy in copies:
                library_files.download(
                    storage.files_folder(copy), None, [self._state_file], stand_ins / copy.name
                )
            self._offer([stand_ins / copy.name for copy in copies], rotate)
            for copy in plan.deletable:
                if not storage.exists(stand_ins / copy.name):
                    storage.discard(copy)
        finally:
            scratch.remove(stand_ins)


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
