"""The places where a `Checkpointer` keeps its run: the output folder, on one disk or many, and a remote."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from paddle_ucx import nodes, storage
from paddle_ucx.checkpoint import history
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state import discovery, metrics
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.remote import Remote
from paddle_ucx.state.retention import RetentionPolicy
from paddle_ucx.storage import PathLike
from paddle_ucx.storage.transaction import owning_steps

_TASK = "Checkpointer"


class RunFolders:
    """Each method is a collective call."""

    def __init__(
        self, output_dir: Path, remote: PathLike | None, remote_every: int | None, policy: RetentionPolicy
    ) -> None:
        self._output_dir, self._remote_every, self._policy = output_dir, remote_every or 1, policy
        self._remote_folder = None if remote is None else storage.as_path(remote)
        self._remote: Remote | None = None
        self._disks = nodes.Disks()
        self._is_own_run = self._has_rolled_back = False
        self._uncopied: Path | None = None  # the last checkpoint, if the remote lacks it

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keep other jobs from saving in the output folder and at the remote."""

        def take() -> bool:
            if not self._disks.is_leader:
                return True
            ownership.enter_context(owning_steps(storage.real_path(self._output_dir)))
            if self._remote_folder and not coordinator.rank:
                ownership.enter_context(owning_steps(storage.real_path(self._remote_folder)))
            return not history.entries(self._output_dir)

        coordinator, self._disks = current_coordinator(), nodes.disks_of(self._output_dir)
        with ExitStack() as ownership:
            is_empty = coordinator.reduce(_TASK, take, all)
            remote = self._opened_remote()
            self._is_own_run |= is_empty and (remote is None or remote.was_empty)
            yield
            # Any rank may start another job there as soon as it returns.
            coordinator.run(_TASK, ownership.close)

    def find_latest(self, checksums: bool) -> Location | None:
        if remote := self._opened_remote():
            return remote.find_latest(checksums=checksums)
        return discovery.find_latest(self._output_dir, current_coordinator(), checksums=checksums)

    def note_resume(self, location: Location, is_named: bool) -> None:
        parent = storage.real_path(location.path.parent)
        if any(
            parent == storage.real_path(folder)
            for folder in (self._output_dir, self._remote_folder)
            if folder
        ):
            self._is_own_run = True
            self._has_rolled_back |= is_named
        if remote := self._opened_remote():
            self._has_rolled_back |= remote.note_resume(location)

    def require_no_other_run(self) -> None:
        """Before a step. It sends nothing once it has passed."""

        def check() -> None:
            if history.has_resumed(self._output_dir):
                return
            _require_empty(self._output_dir, history.entries(self._output_dir))
            if (
                self._remote
                and not current_coordinator().rank
                and not history.has_resumed(self._remote.folder)
            ):
                _require_empty(self._remote.folder, self._remote.entries())

        if not self._is_own_run:
            self._disks.run_on_leaders(_TASK, check)
            self._is_own_run = True

    def metric_of(self, name: str) -> float | None:
        """That of a saved checkpoint, from whichever disk has it, or else from the remote."""

        def read(parent: Path) -> float | None:
            return metrics.read(parent / name) if storage.exists(parent / name) else None

        def first(by_rank: list[float | None]) -> float | None:
            metric = next((metric for metric in by_rank if metric is not None), None)
            return read(self._remote_folder) if metric is None and self._remote_folder else metric

        return current_coordinator().reduce(
            _TASK, lambda: read(self._output_dir) if self._disks.is_leader else None, first
        )

    def after_commit(self, folder: Path, step: int) -> None:
        """Copy the checkpoint to the remote if that is due, and delete older ones."""
        self._uncopied = folder
        if not step % self._remote_every:
            self.copy_last()
        self._disks.run_on_leaders(_TASK, partial(self._rotate, folder))

    def copy_last(self) -> None:
        """For a job that is ending, and may come back on other nodes."""
        if self._remote and (folder := self._uncopied):
            self._remote.upload(folder, self._rotate)
            self._uncopied = None

    def _rotate(self, newest: Path) -> None:
        self._policy.apply(newest, self._has_rolled_back)

    def _opened_remote(self) -> Remote | None:
        if self._remote_folder and not self._remote:
            self._remote = Remote(
                self._output_dir, self._remote_folder, nodes.disks_of(self._output_dir).leader
            )
        return self._remote


def _require_empty(folder: Path, entries: list[history.Entry]) -> None:
    if finished := [entry for entry in entries if not entry.is_unfinished]:
        newest = max(finished, key=lambda entry: entry.step).name
        raise CheckpointError(
            folder,
            f"it holds {newest}, and this job has not resumed from there, so it would replace that run",
            "Call resume() before the first step, or use another folder",
        )
