"""The commit protocol: a checkpoint exists when its manifest does."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeAlias

from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import lock, mounts
from paddle_ucx.storage.lease import Lease
from paddle_ucx.storage.lookup import abandoned_subfolders, needs_previous, save_folders
from paddle_ucx.storage.names import (
    LOCK_PREFIX,
    MANIFEST,
    PREVIOUS_PREFIX,
    SCRATCH,
    STEP_FOLDER,
    UNCOMMITTED,
    begun_mark_of,
    previous_of,
)
from paddle_ucx.storage.operations import cached_listings, exists, link_target, make_folder, names_in, put
from paddle_ucx.storage.registry import is_local, object_store_for
from paddle_ucx.storage.removal import discard, discard_save_folder, remove_if_empty
from paddle_ucx.storage.urls import is_url

# Gives a manifest's bytes. The argument is the subfolder that holds its files, or None if they lie beside it.
EncodeManifest: TypeAlias = Callable[[str | None], bytes]

# The folders that this process is saving. Their file locks do not exclude its own threads.
_in_progress: set[Path] = set()
_guard = threading.RLock()


class Transaction(ABC):
    """One save, all or nothing: write synced files into `staging`, and `commit`. `close` must follow.

    No file that a committed manifest names is changed. The subclasses in `placements` differ only in where
    the new files lie until the commit.
    """

    manifest_name = MANIFEST

    def __init__(self, folder: Path) -> None:
        """`folder` is a real path."""
        self.folder, self.save_id = folder, secrets.token_hex(8)
        self._cleanup = ExitStack()
        try:
            self._lock = self._cleanup.enter_context(self._claim())
            self.staging = self._begin()
        except BaseException:
            self.close()
            raise

    def commit(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        """`names` are the files that the manifest lists. Returns the folder that now holds them."""
        self.require_lock()
        put(self.staging / self.manifest_name, manifest(None))
        return self._publish(manifest, names)

    def abandon(self) -> None:
        """Leave the folder as it was, once nothing writes to `staging` any more."""
        self.close()

    def require_lock(self) -> None:
        """Raise if another job has taken this one for dead."""
        if self._lock:
            self._lock.require_held()

    def close(self) -> None:
        """Release the folder, and delete hidden files that were not committed."""
        self._cleanup.close()

    @abstractmethod
    def _begin(self) -> Path:
        """Make the folder to write in."""

    @abstractmethod
    def _publish(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        """Make the complete save in `staging` the one that readers find, and delete the one before."""

    def _claim(self) -> AbstractContextManager[lock.Lock | None]:
        return claimed(self.folder)


def locked(folder: Path) -> AbstractContextManager[lock.Lock | None]:
    """Keep other jobs from saving there, where the storage has locks."""
    make_folder(folder.parent)
    return _held(folder) if is_local(folder) or is_url(folder) else nullcontext()


def _held(folder: Path, wait: bool = True) -> AbstractContextManager[lock.Lock]:
    return lock.held(folder, wait, Lease if _is_in_bucket(folder) else None)


def _is_in_bucket(path: Path) -> bool:
    return is_url(path) or mounts.is_bucket(path)


def may_still_commit(subfolder: Path) -> bool:
    """Whether a job that was taken for dead could yet name it in a put, which this store would not refuse."""
    store = object_store_for(subfolder)
    is_refused = store is None or store.has_conditions
    return not is_refused and exists(subfolder / MANIFEST) and exists(subfolder / UNCOMMITTED)


@contextmanager
def claimed(folder: Path) -> Iterator[lock.Lock | None]:
    """Keep all other saves out of the folder, and clear what killed ones have left beside it."""
    with locked(folder) as held, ExitStack() as cleanup:
        with _guard:
            if folder in _in_progress:
                raise lock.BusyError(folder, "this process is already saving it", "Save to another folder")
            _in_progress.add(folder)
            cleanup.callback(_in_progress.discard, folder)
            if held:
                held.require_held()
                if not is_url(folder):
                    _clear_leftovers(folder)
                if _is_in_bucket(folder):
                    _clear_abandoned_saves(folder)
        yield held


def owning_steps(output_dir: Path) -> AbstractContextManager[object]:
    """Keep other jobs from saving any `checkpoint-N` in the folder."""
    return locked(output_dir / lock.ALL_STEPS)


def clear_begun_mark(folder: Path) -> None:
    """With the folder itself, if its save never wrote a file."""
    for path in *save_folders(folder), folder, begun_mark_of(folder):
        remove_if_empty(path)


def recover(folder: Path) -> None:
    """Put back the checkpoint that a killed save had set aside, or delete it if that save had committed."""
    if not exists(previous := previous_of(folder)):
        return
    if needs_previous(folder):
        discard(folder)
        previous.rename(folder)
    else:
        discard(previous)


def _clear_abandoned_saves(target: Path) -> None:
    """Delete what killed saves have uploaded, into the folder or any `checkpoint-N` that shares its lock."""
    is_step = STEP_FOLDER.fullmatch(target.name)
    with cached_listings(target.parent if is_step else target):
        names = filter(STEP_FOLDER.fullmatch, names_in(target.parent)) if is_step else ()
        folders = {target, *({target.parent / name for name in names} - _in_progress)}
        # A link's target has a lock of its own.
        abandoned = [
            path for folder in folders if not link_target(folder) for path in abandoned_subfolders(folder)
        ]
    for subfolder in abandoned:
        if not may_still_commit(subfolder):
            discard_save_folder(subfolder)
            remove_if_empty(subfolder.parent)


def _clear_leftovers(target: Path) -> None:
    """Clear up after killed saves beside a folder. A lock that can be taken shows that its job is gone."""
    for hidden in names_in(target.parent):
        if scratch := SCRATCH.fullmatch(hidden):
            name = scratch[1]
        elif hidden.startswith((PREVIOUS_PREFIX, LOCK_PREFIX)):
            name = hidden.split(".", 2)[2]
        else:
            continue
        folder = target.parent / name
        if folder.parent != target.parent or (folder in _in_progress and not (scratch and folder == target)):
            continue
        with suppress(CheckpointError, OSError), _held(folder, wait=False):
            if hidden == begun_mark_of(folder).name:
                clear_begun_mark(folder)
            elif scratch:
                discard(target.parent / hidden)
            else:
                recover(folder)
