"""Putting a new checkpoint in an old one's place, so that one of them is complete at every moment.

Hidden folders lie beside the checkpoint, and their names end with its own.
"""

import ctypes
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from paddle_ucx import disk
from paddle_ucx.checkpoint import access, audit, history, lock, manifest, replacing
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.files import exists, is_folder
from paddle_ucx.checkpoint.locate import STEP_FOLDER
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.removal import PREVIOUS_PREFIX, SCRATCH, discard, scratch_for
from paddle_ucx.checkpoint.replacing import OldContent
from paddle_ucx.errors import CheckpointError

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2

# The folders that this process is saving. Its own lock does not keep it from them.
_in_progress: set[Path] = set()
_guard = threading.RLock()


class Transaction:
    """One save of one folder, from `stage` or `begin_in_place` to `commit`. `close` must follow."""

    def __init__(self, path: Path) -> None:
        self.folder = Path(os.path.realpath(path))
        # A checkpoint-N that is a link to another disk still has its place among its neighbours.
        self._named = path if STEP_FOLDER.fullmatch(path.name) else self.folder
        self._staging: Path | None = None
        self._old: OldContent | None = None
        make_folder(self.folder.parent)
        with ExitStack() as stack:
            self._lock = stack.enter_context(lock.held(self.folder))
            self._lock.require_held()
            with _guard:
                if self.folder in _in_progress:
                    raise lock.BusyError(
                        self.folder, "this process is already saving it", "Save to another folder"
                    )
                _in_progress.add(self.folder)
                stack.callback(_in_progress.discard, self.folder)
                _clear_leftovers(self.folder)
            self._cleanup = stack.pop_all()

    def stage(self, overwrite: bool) -> Path:
        """A new, empty folder to write in."""
        _settle_previous(self.folder)
        self._examine(self.folder, overwrite)
        self._staging = self._make_staging()
        return self._staging

    def begin_in_place(self, early_files: Mapping[str, str]) -> None:
        """For a writer that knows only the final name. The folder is marked unfinished until the commit.

        `early_files` are in the folder and belong to this save. Each comes with the name that it is to have.
        """
        folder, previous = self.folder, previous_of(self.folder)
        if not _is_unfinished(folder):
            _settle_previous(folder)
            if (
                is_folder(folder)
                and not manifest.is_ours(folder)
                and audit.files_in(folder).keys() <= early_files.keys()
            ):
                disk.replace(folder / manifest.UNFINISHED, b"")
                return
        self._examine(previous if exists(previous) else folder, overwrite=True)
        staging = self._make_staging()
        disk.replace(staging / manifest.UNFINISHED, b"")
        replacing.link_all(folder, staging, early_files)
        if exists(previous):
            discard(folder)
        elif self._old:
            folder.rename(previous)
        staging.rename(folder)
        disk.sync_folder(folder.parent)

    def commit(
        self, sums: Mapping[str, Checksums], job: dict[str, Any] | None = None, finite: bool | None = None
    ) -> Manifest:
        """`sums` are of files that are synced. The folder's others are synced and measured here."""
        folder, written = self.folder, self._staging or self.folder
        self._lock.require_held()
        audit.check_sizes(Manifest(written, dict(sums)), sums)
        record = history.next_commit(self._named, finite)
        if record and record.abandoned:
            manifest.ROLLBACK_FORMAT.write(written / manifest.ROLLBACK, record._asdict())
        rest = audit.sync_and_measure(written, [name for name in audit.files_in(written) if name not in sums])
        listing = Manifest(written, {**sums, **rest}, record, job)
        manifest.write(listing)
        old = folder if self._staging else previous_of(folder)
        if self._old:
            self._old.carry_over(old, written)
            self._old.pass_access_on(old, written, [*listing.files, manifest.NAME])
        self._lock.require_held()
        if self._staging:
            old = self._publish(self._staging)
        else:
            (folder / manifest.UNFINISHED).unlink()
            disk.sync_folder(folder)
        history.note_commit(self._named)
        if self._old:
            self._old.carry_over(old, folder)  # what others have added meanwhile
            discard(old)
        return listing._replace(folder=folder)

    def abandon(self) -> None:
        """Undo `begin_in_place`, once nothing writes to the folder any more."""
        self._lock.require_held()
        if _is_unfinished(self.folder):
            discard(self.folder)
        _settle_previous(self.folder)

    def close(self) -> None:
        self._cleanup.close()

    def _examine(self, old: Path, overwrite: bool) -> None:
        if exists(old):
            self._old = OldContent(old, overwrite)
            self._old.require_replaceable()

    def _make_staging(self) -> Path:
        staging = scratch_for(self.folder)
        self._cleanup.callback(discard, staging)
        if self._old:
            previous = previous_of(self.folder)
            access.make_private_folder(staging, previous if exists(previous) else self.folder)
        else:
            staging.mkdir()
        return staging

    def _publish(self, staging: Path) -> Path:
        """Returns where the old content is now."""
        folder, old = self.folder, staging
        disk.sync_folder(staging)
        if not self._old:
            staging.rename(folder)
        elif not _exchange(staging, folder):
            # NFS and its like cannot exchange. Between the two renames, `surviving` finds the old one.
            old = folder.rename(previous_of(folder))
            staging.rename(folder)
        disk.sync_folder(folder.parent)
        return old


def previous_of(folder: Path) -> Path:
    """Where a checkpoint waits while it is being replaced."""
    return folder.parent / (PREVIOUS_PREFIX + folder.name)


def surviving(folder: Path) -> Path:
    """The folder, or its previous content if a save over it was cut short."""
    real = Path(os.path.realpath(folder))
    return previous_of(real) if is_folder(previous_of(real)) and _needs_previous(real) else folder


@contextmanager
def backed_up(listing: Manifest) -> Iterator[None]:
    """Keep links to a committed checkpoint's files, in case the block deletes them and is then killed."""
    folder = Path(os.path.realpath(listing.folder))
    staging = scratch_for(folder)
    with suppress(OSError):  # a mount without hard links has no cheap way
        access.make_private_folder(staging, folder)
        for name in *listing.files, manifest.NAME:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(folder / name, staging / name)
        access.copy(folder, staging)
        staging.rename(previous_of(folder))
    discard(staging)
    yield
    discard(previous_of(folder))


def make_folder(folder: Path) -> None:
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for parent in made:
        disk.sync_folder(parent.parent)


def _is_unfinished(folder: Path) -> bool:
    return not exists(folder) or exists(folder / manifest.UNFINISHED)


def _needs_previous(folder: Path) -> bool:
    """Whether its save did not finish, or it has lost files since it was `backed_up`."""
    if _is_unfinished(folder):
        return True
    record = manifest.read_commit(previous := previous_of(folder))
    is_backup = record is not None and record == manifest.read_commit(folder)
    return is_backup and not audit.files_in(previous).items() <= audit.files_in(folder).items()


def _settle_previous(folder: Path) -> None:
    """Finish what a killed save over the folder left half done."""
    if not exists(previous := previous_of(folder)):
        return
    if _needs_previous(folder):
        discard(folder)
        previous.rename(folder)
    else:
        discard(previous)


def _clear_leftovers(own: Path) -> None:
    """Of killed saves beside this one. Whoever holds a folder's lock knows that no other job is at work."""
    for hidden in os.listdir(own.parent):
        if scratch := SCRATCH.fullmatch(hidden):
            name = scratch[1]
        elif hidden.startswith((PREVIOUS_PREFIX, lock.PREFIX)):
            name = hidden.split(".", 2)[2]
        else:
            continue
        folder = own.parent / name
        if folder.parent != own.parent or (folder in _in_progress and not (scratch and folder == own)):
            continue
        with suppress(CheckpointError, OSError), lock.held(folder, wait=False):
            if scratch:
                discard(own.parent / hidden)
            else:
                _settle_previous(folder)


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here = _AT_CURRENT_FOLDER
    return rename is not None and not rename(here, bytes(first), here, bytes(second), _RENAME_EXCHANGE)
