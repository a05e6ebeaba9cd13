"""A remote: a URL or a shared folder that gets a copy of each checkpoint of an output folder.

A local checkpoint counts as newer than the remote's only if its commit record says that it follows that one.
Any other may be of another run, or of a job whose disks a later one never saw.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, history, manifest
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.errors import CheckpointError, RankLostError, UnavailableError
from paddle_ucx.state import discovery, remote_upload
from paddle_ucx.state.discovery import Location
from paddle_ucx.storage.lock import BusyError
from paddle_ucx.storage.names import PREVIOUS_PREFIX, STEP_FOLDER

_TASK = "looking at the remote"
_log = logging.getLogger("paddle_ucx")


class Remote:
    """One job's use of a remote. Making it is a collective call, which must precede the job's first save.

    Each method but `entries` and `supersedes` is collective too. Only `find_latest` may use a process group.

    Args:
        leader: The lowest rank that shares this rank's `output_dir`.
        coordinator: That of the searches, if it is not this thread's.

    Attributes:
        was_empty: Whether nothing had been committed there when this job began.
    """

    def __init__(
        self,
        output_dir: Path,
        folder: storage.PathLike,
        leader: int = 0,
        coordinator: Coordinator | None = None,
    ) -> None:
        self._coordinator = coordinator = coordinator or current_coordinator()
        self.output_dir, self._leader = output_dir, leader
        self.folder = coordinator.run(_TASK, lambda: _checked(output_dir, folder))

        self._sequence = 0  # on rank 0, the highest that this job knows to be there
        self.was_empty = coordinator.run_on_rank0(_TASK, lambda: not self._note_last(_last(self.entries())))

    def entries(self) -> list[Entry]:
        """Its checkpoints whose saves have ended. It raises for one that cannot be examined."""
        entries = history.entries(self.folder) if storage.exists(self.folder) else []
        if error := next((entry.error for entry in entries if entry.error), None):
            raise error
        return [entry for entry in entries if not entry.is_unfinished]

    def upload(self, path: Path, rotate: Callable[[Path], None] | None = None) -> None:
        """Copy a committed `checkpoint-N` of the output folder. Rank 0 then calls `rotate` with the copy."""
        coordinator, target = current_coordinator(), self.folder / path.name

        def claim(sequence: int) -> None:
            # An object store has no lock for a whole folder.
            if _highest_sequence(self.entries()) > self._sequence:
                raise BusyError(
                    self.folder,
                    "another job has saved there since this one began",
                    "Stop that job, or give this one a folder of its own",
                )
            # Before the commit, which may take effect though its answer is lost.
            self._sequence = max(self._sequence + 1, sequence)

        remote_upload.upload(path, target, self._leader, claim)

        def finish() -> None:
            self._note_last(Entry(target, _step(path), "", manifest.read_commit(target)))
            if rotate:
                rotate(target)

        coordinator.run_on_rank0(_TASK, finish)

    def find_latest(
        self, *, checksums: bool = True, weights_only: bool = False, check: discovery.Check | None = None
    ) -> Location | None:
        """The newest complete checkpoint of both folders. Of two copies of one save, the local one."""
        coordinator, failures = self._coordinator, list[CheckpointError]()

        def search(folder: Path) -> Location | None:
            try:
                return discovery.find_latest(
                    folder, coordinator, checksums=checksums, weights_only=weights_only, check=check
                )
            except manifest.OnOtherNodesError as error:
                _log.warning("Skipping %s. %s: %s.", folder, error.subject, error.cause)
                failures.append(error)
                return None
            except (RankLostError, UnavailableError):
                raise
            except CheckpointError as error:  # none of its checkpoints is usable
                failures.append(error)
                return None

        local = search(self.output_dir)
        if local and coordinator.run_on_rank0(_TASK, lambda: _is_newest(local, self.entries())):
            return local
        copy = search(self.folder)
        if local and coordinator.run_on_rank0(_TASK, lambda: _stands_in(local, copy, self.entries())):
            return local
        if copy is None and failures:
            raise failures[-1]
        if local and copy and _step(local.path) > _step(copy.path) and not coordinator.rank:
            _log.warning("Skipping %s, whose job did not know of %s.", local.path, copy.path)
        return copy

    def supersedes(self, name: str, local: Location | None) -> bool:
        """Whether it has a checkpoint of this name, and the local one is absent or an earlier save."""
        entry = next((entry for entry in self.entries() if entry.name == name), None)
        return entry is not None and not (
            local and (_is_ahead(local, entry) or _is_copy(local, entry.folder))
        )

    def note_resume(self, location: Location) -> bool:
        """Have the next commit in each folder abandon what came after this checkpoint, if it is of either.

        Returns whether that is a rollback at the remote. A local checkpoint whose upload was cut short is
        copied now, since this job may never save another.
        """
        path, name = location.path, location.path.name.removeprefix(PREVIOUS_PREFIX)

        def examine() -> tuple[bool, bool, bool]:
            parent, entries = storage.real_path(path.absolute().parent), self.entries()
            is_local = parent == storage.real_path(self.output_dir.absolute())
            if not (STEP_FOLDER.fullmatch(name) and (is_local or parent == storage.real_path(self.folder))):
                return False, False, False
            last, listed = _last(entries), location.manifest or manifest.read(location.folder)
            is_whole = bool(listed and listed.commit) and path.name == name
            is_missing = (
                is_local
                and is_whole
                and (last is None or _is_ahead(replace(location, manifest=listed), last))
            )
            has_later = any(entry.step > _step(path) and not entry.is_abandoned for entry in entries)
            return True, has_later, is_missing

        is_of_run, is_rollback, is_missing = self._coordinator.run_on_rank0(_TASK, examine)
        if is_missing:
            with self._warning_if_damaged(path):
                self.upload(path)
        for folder in (self.output_dir, self.folder) if is_of_run else ():
            history.note_resume(folder / name)
        return is_rollback

    def precede(self, folder: Path) -> None:
        """Have commits follow its last one in a folder from which they are copied to the output folder."""

        def note() -> None:
            if (last := _last(self.entries())) and last.commit:
                history.note_copy(folder, last.sequence, last.commit.origin)

        self._coordinator.run_on_rank0(_TASK, note)

    def backfill(self, path: Path) -> None:
        """Copy an earlier `checkpoint-N` if it lacks that, and has a later one that a resume would prefer."""

        def is_due() -> bool:
            entries = self.entries()
            last, names = _last(entries), [entry.name for entry in entries]
            return bool(last and last.commit and last.step > _step(path) and path.name not in names)

        if STEP_FOLDER.fullmatch(path.name) and current_coordinator().run_on_rank0(_TASK, is_due):
            with self._warning_if_damaged(path):
                remote_upload.upload(path, self.folder / path.name, self._leader, None)

    @contextmanager
    def _warning_if_damaged(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (RankLostError, UnavailableError):
            raise
        except CheckpointError as error:  # it has lost a file that the resume could do without
            _log.warning("%s is not copied to %s. %s", path, self.folder, error)

    def _note_last(self, last: Entry | None) -> bool:
        """On rank 0, whose commits then follow it. Returns whether there is one."""
        self._sequence = max(self._sequence, last.sequence if last else 0)
        history.note_copy(
            self.output_dir, self._sequence, last.commit.origin if last and last.commit else None
        )
        return last is not None


def _checked(output_dir: Path, folder: storage.PathLike) -> Path:
    path = storage.as_path(folder).absolute()
    if storage.real_path(path) == storage.real_path(output_dir.absolute()):
        raise CheckpointError("remote", "it is the output folder itself", "Name a URL or another folder")
    return path


def _highest_sequence(entries: list[Entry]) -> int:
    return max((entry.sequence for entry in entries), default=0)


def _last(entries: list[Entry]) -> Entry | None:
    return max(entries, key=lambda entry: (entry.sequence, entry.step), default=None)


def _step(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _is_ahead(local: Location, entry: Entry) -> bool:
    if (record := local.manifest and local.manifest.commit) and entry.commit:
        origin = entry.commit.origin  # a manifest of version 3 has none
        return origin in record.follows if origin else record.sequence > entry.sequence
    return _step(local.path) > entry.step  # a library has saved one of them alone


def _is_copy(local: Location, path: Path) -> bool:
    if local.manifest is None or path.name != local.path.name:
        return False
    try:
        copy = manifest.read(storage.files_folder(path))
    except UnavailableError:
        raise
    except CheckpointError:
        return False
    return copy is not None and _content(copy) == _content(local.manifest)


def _content(listed: Manifest) -> dict[str, str]:
    names = (name for name in audit.essential_files(listed) if name != manifest.ROLLBACK)
    return {name: listed.files[name].values or listed.files[name].chunks for name in names}


def _is_newest(local: Location, entries: list[Entry]) -> bool:
    last = _last(entries)
    return last is None or _is_ahead(local, last) or _is_copy(local, last.folder)


def _stands_in(local: Location, copy: Location | None, entries: list[Entry]) -> bool:
    """Whether the local checkpoint is the next best, when the remote's newest has turned out unusable."""
    last, record = _last(entries), local.manifest and local.manifest.commit
    if last is None:
        return True
    abandoned = last.commit.abandoned if last.commit else {}
    if _step(local.path) > last.step or (record and abandoned.get(local.path.name) == str(record.sequence)):
        return False
    usable = next((entry for entry in entries if copy and entry.folder.name == copy.path.name), None)
    if copy and usable is None:  # a running job has added it
        return False
    return usable is None or _is_ahead(local, usable) or _is_copy(local, usable.folder)
