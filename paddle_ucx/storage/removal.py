"""Deleting a folder so that no half of it is ever read, and nothing outside it is touched."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import mounts, operations
from paddle_ucx.storage.local import renamed_to_scratch
from paddle_ucx.storage.names import MANIFEST, UNCOMMITTED, UNFINISHED
from paddle_ucx.storage.registry import is_local, object_store_for, storage_for

_log = logging.getLogger("paddle_ucx")


def first_mount(folder: Path) -> Path | None:
    """A mount point at or below the folder. `os.path.ismount` misses a bind mount of the same filesystem."""
    if not is_local(folder):
        return None
    real = operations.real_path(folder.absolute())
    return next((mount for mount in mounts.table() if mount.is_relative_to(real)), None)


def discard(folder: Path) -> None:
    """Delete a folder, if it is there. A failure is only a warning, and the next save tries again."""
    with _warning_on_failure(folder):
        if not _can_delete(folder):
            return
        if is_local(folder) and (hidden := renamed_to_scratch(folder)):
            storage_for(folder).delete_folder(hidden)
        else:
            # Without the mark, a trainer's files could pass for a checkpoint that the library saved alone.
            operations.delete(folder / MANIFEST)
            _delete_under_mark(folder, UNFINISHED)


def discard_save_folder(subfolder: Path, keep_mark: bool = False) -> None:
    """As `discard`, for `<checkpoint>/<save id>`."""
    with _warning_on_failure(subfolder):
        if _can_delete(subfolder):
            _delete_under_mark(subfolder, UNCOMMITTED, keep_mark)


def remove_if_empty(folder: Path) -> None:
    if is_local(folder):
        with suppress(OSError):
            if not os.listdir(folder):  # rclone logs each refusal as an error
                folder.rmdir()


def _delete_under_mark(folder: Path, mark: str, keep_mark: bool = False) -> None:
    """The mark goes last, so that what a kill leaves is known for garbage."""
    storage = storage_for(folder)
    with suppress(OSError):  # a full disk must not stop a deletion
        storage.put(folder / mark, b"\n")  # rclone may upload an empty file after it was deleted
    if store := object_store_for(folder):
        store.delete_folder(folder, but=mark)
    else:
        for path in (folder / name for name in storage.list(folder) if name != mark):
            is_folder = storage.status(path, follow_links=False).kind == "folder"
            (storage.delete_folder if is_folder else storage.delete)(path)
    if not keep_mark:
        store.delete(folder / mark) if store else storage.delete_folder(folder)


def _can_delete(folder: Path) -> bool:
    if not operations.exists(folder):
        return False
    if mount := first_mount(folder):
        _log.warning("%s is not deleted: %s is a mount point.", folder, mount)
    return mount is None


@contextmanager
def _warning_on_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointError) as error:
        _log.warning("%s could not be deleted (%s).", folder, error)
