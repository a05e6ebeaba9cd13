"""Where a transaction's files lie until the commit. The old checkpoint stays complete until then."""

import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import filterfalse
from pathlib import Path

from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import access, lookup
from paddle_ucx.storage.lock import BusyError
from paddle_ucx.storage.names import (
    MANIFEST,
    NEW_MODEL,
    UNCOMMITTED,
    UNFINISHED,
    begun_mark_of,
    previous_of,
    scratch_for,
)
from paddle_ucx.storage.operations import (
    cached_listings,
    delete,
    exists,
    is_folder,
    make_folder,
    names_in,
    put,
    real_path,
    status,
    sync_folder,
    write_file,
)
from paddle_ucx.storage.registry import is_local, storage_for
from paddle_ucx.storage.removal import discard, discard_save_folder, first_mount, remove_if_empty
from paddle_ucx.storage.replacing import Examine, ReplacedFolder, link_all
from paddle_ucx.storage.transaction import (
    EncodeManifest,
    Transaction,
    claimed,
    clear_begun_mark,
    locked,
    may_still_commit,
    recover,
)
from paddle_ucx.storage.urls import is_url

_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def begin(folder: Path, examine: Examine) -> Transaction:
    """For a writer that can write anywhere. The folder's storage decides on the placement."""
    if is_url(folder):
        return SaveIdFolder(folder, examine)
    with locked(folder):
        with claimed(folder):  # first, since what a killed save has left may fill the disk
            can_rename = storage_for(folder).can_rename(folder)
        return (SiblingFolder if can_rename else SaveIdFolder)(folder, examine)


class _Replacement(Transaction):
    """A transaction that replaces the checkpoint in its folder, if there is one."""

    def __init__(self, folder: Path, examine: Examine) -> None:
        self._examine = examine
        self._replaced: ReplacedFolder | None = None
        super().__init__(folder)

    def _make_sibling(self, old: Path) -> Path:
        """A hidden folder that will take the place of `old`."""
        sibling = scratch_for(self.folder)
        self._cleanup.callback(discard, sibling)
        if not exists(old):
            sibling.mkdir()
            return sibling
        if first_mount(old) or Path.cwd().is_relative_to(old):
            raise CheckpointError(
                old,
                "a save replaces its folder, and this one holds a mount point or the working directory",
                "Save to a folder inside it, such as checkpoint-100",
            )
        self._replaced = ReplacedFolder(old, self._examine)
        access.make_private_folder(sibling, like=old)
        return sibling

    def _mark_begun(self) -> None:
        """Before making a new folder on a mount that cannot rename: a kill would leave it empty."""
        if is_local(self.folder):
            self._cleanup.callback(clear_begun_mark, self.folder)
            make_folder(begun_mark_of(self.folder))

    def _inherit(self, old: Path, names: Collection[str]) -> None:
        """The last step before the commit."""
        if self._replaced:
            self._replaced.carry_over(old, self.staging)
            self._replaced.pass_access_on(old, self.staging, names)
        self.require_lock()

    def _retire(self, old: Path) -> None:
        if self._replaced:
            self._replaced.carry_over(old, self.folder)  # what others have added meanwhile
            discard(old)


class SiblingFolder(_Replacement):
    """A transaction that writes a hidden folder beside the checkpoint, and renames it."""

    def _begin(self) -> Path:
        recover(self.folder)
        return self._make_sibling(self.folder)

    def _publish(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        folder, old = self.folder, self.staging
        self._inherit(folder, names)
        sync_folder(self.staging)
        if not self._replaced:
            self.staging.rename(folder)
        elif not _exchange(self.staging, folder):
            # NFS and its like cannot exchange. Between the two renames, `committed_folder` finds the old one.
            old = folder.rename(previous_of(folder))
            self.staging.rename(folder)
        sync_folder(folder.parent)
        self._retire(old)
        return folder


class InPlace(_Replacement):
    """A transaction for a writer that knows only the final folder, which is marked unfinished meanwhile."""

    def __init__(self, folder: Path, examine: Examine, early_files: Mapping[str, str]) -> None:
        """`early_files` are in the folder already and belong to this save. The values are their new names."""
        self._early_files = early_files
        super().__init__(folder, examine)

    def abandon(self) -> None:
        self.require_lock()
        if exists(self.folder / UNFINISHED):
            discard(self.folder)
        recover(self.folder)

    def _begin(self) -> Path:
        folder, previous = self.folder, previous_of(self.folder)
        if not is_local(folder):
            raise CheckpointError(
                folder, "a trainer can write only to a filesystem", "Save to a mounted folder"
            )
        if exists(folder) and not exists(folder / UNFINISHED):
            recover(folder)
            if self._holds_only_early_files():
                put(folder / UNFINISHED, b"")
                return folder
        if not storage_for(folder).can_rename(folder):
            return self._begin_without_renaming()
        marked = self._make_sibling(previous if exists(previous) else folder)
        put(marked / UNFINISHED, b"")
        link_all((folder / name, marked / new_name) for name, new_name in self._early_files.items())
        if exists(previous):
            discard(folder)
        elif self._replaced:
            folder.rename(previous)
        marked.rename(folder)
        sync_folder(folder.parent)
        return folder

    def _holds_only_early_files(self) -> bool:
        if not is_folder(self.folder) or exists(self.folder / MANIFEST):
            return False
        return lookup.files_in(self.folder).keys() <= self._early_files.keys()

    def _begin_without_renaming(self) -> Path:
        folder = self.folder
        if not exists(folder):
            self._mark_begun()
            make_folder(folder)
            write_file(folder / UNFINISHED, b"")
            sync_folder(folder)
            return folder
        if not lookup.is_unfinished(folder) or any(old != new for old, new in self._early_files.items()):
            raise CheckpointError(
                folder,
                "this storage cannot rename folders, so a trainer cannot save over it safely",
                "Delete that checkpoint, or save to another folder",
            )
        replaced = ReplacedFolder(folder, self._examine)
        put(folder / UNFINISHED, b"")
        replaced.delete_state(folder, keep=self._early_files)
        for subfolder in lookup.replaceable_subfolders(folder):
            discard_save_folder(subfolder)
        return folder

    def _publish(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        self._inherit(previous_of(self.folder), names)
        delete(self.folder / UNFINISHED)
        sync_folder(self.folder)
        self._retire(previous_of(self.folder))
        return self.folder


class SaveIdFolder(_Replacement):
    """A transaction that writes `<folder>/<save id>/`, and names it in the folder's manifest.

    It needs no rename. Of two saves that started from one manifest, only one can replace it.
    """

    def _begin(self) -> Path:
        folder, staging = self.folder, self.folder / self.save_id
        with cached_listings(folder):
            self._expected = status(folder / MANIFEST)
            if exists(folder):
                self._replaced = ReplacedFolder(folder, self._examine)
            else:
                self._mark_begun()
        self._undo = self._cleanup.enter_context(ExitStack())
        # At a URL, what a lost rank still uploads would bring the folder back without its mark.
        self._undo.callback(discard_save_folder, staging, keep_mark=is_url(folder))
        if self._replaced and is_local(folder):
            access.make_private_folder(staging, like=folder)
        else:
            make_folder(staging)
        write_file(staging / UNCOMMITTED, b"")
        return staging

    def _publish(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        folder, staging = self.folder, self.staging
        # Listed before the commit: no save that began earlier can commit after it, and a later one can.
        content = manifest(self.save_id)
        with cached_listings(folder):
            obsolete = [*filterfalse(may_still_commit, lookup.replaceable_subfolders(folder) - {staging})]
            if status(folder / MANIFEST) != self._expected or not exists(staging / UNCOMMITTED):
                raise self._overtaken()
            self._inherit(folder, names)
        # After an error the put may have taken effect all the same, so the files stay.
        undo = self._undo.pop_all()
        if not storage_for(folder).put_if(folder / MANIFEST, content, self._expected):
            undo.close()
            raise self._overtaken()
        # A job that has taken this one for dead may be deleting its files.
        self.require_lock()
        if self._replaced:
            delete(folder / UNFINISHED)
        access.copy(staging / MANIFEST, folder / MANIFEST)
        if self._replaced:
            with cached_listings(folder):
                self._replaced.carry_over(folder, staging)  # what others have added meanwhile
            self._replaced.delete_state(folder)
        delete(staging / UNCOMMITTED)
        for subfolder in obsolete:
            discard_save_folder(subfolder)
        return staging

    def _overtaken(self) -> BusyError:
        return BusyError(
            self.folder,
            "another job has saved or deleted it since this save began",
            "Stop that job, or give this one a folder of its own",
        )


class LinkedFiles(Transaction):
    """A transaction for a folder that stays in use, such as a trainer's output folder with its open logs.

    The files are committed in a hidden folder inside it, then linked into place under the unfinished mark.
    `replace` must come before `commit`.
    """

    def __init__(self, folder: Path, examine: Examine) -> None:
        """`examine` is for a hidden folder that a killed save has left."""
        self._examine = examine
        super().__init__(folder)

    def replace(self, stale: Sequence[str], access_from: Mapping[str, str], manifest: bytes) -> None:
        """Name the files that go, in order, those whose access new files get, and the folder's manifest."""
        present = [name for name in stale if exists(self.folder / name)]
        access.require_writable(self.folder, present, recursive=False)
        for name, template in access_from.items():
            access.copy(self.folder / template, self.staging / name)
        self._stale, self._final_manifest = stale, manifest

    def commit(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        """The files appear in the order of `names`."""
        return self._publish(manifest, names)

    def _claim(self) -> nullcontext[None]:
        return nullcontext()  # the hidden folder's transaction does it

    def _begin(self) -> Path:
        self._hidden = self._cleanup.enter_context(closing(begin(self.folder / NEW_MODEL, self._examine)))
        self.save_id = self._hidden.save_id
        return self._hidden.staging

    def _publish(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        folder, source = self.folder, self._hidden.commit(manifest, names)
        put(folder / UNFINISHED, b"")
        for name in self._stale:
            delete(folder / name)
        for subfolder in {(folder / name).parent for name in self._stale} - {folder}:
            remove_if_empty(subfolder)
        link_all((source / name, folder / name) for name in names)
        for subfolder in {(folder / name).parent for name in names}:
            sync_folder(subfolder)
        put(folder / MANIFEST, self._final_manifest)
        delete(folder / UNFINISHED)
        sync_folder(folder)
        discard(folder / NEW_MODEL)
        for name in names_in(folder):
            if name.startswith(".ucx_") and name.endswith(".tmp"):  # of a put that was killed
                delete(folder / name)
        return folder


@contextmanager
def backed_up(path: Path, names: Collection[str]) -> Iterator[None]:
    """Keep hard links to a committed checkpoint's files, in case the block deletes them and is killed."""
    folder = real_path(path)
    backup = scratch_for(folder)
    with suppress(OSError):  # without hard links a backup would cost a copy
        access.make_private_folder(backup, like=folder)
        for name in *names, MANIFEST:
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            (backup / name).hardlink_to(folder / name)
        access.copy(folder, backup)
        backup.rename(previous_of(folder))
    discard(backup)
    yield
    discard(previous_of(folder))


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here = _AT_CURRENT_FOLDER
    return rename is not None and not rename(here, bytes(first), here, bytes(second), _RENAME_EXCHANGE)
