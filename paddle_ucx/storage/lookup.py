"""From a checkpoint's path to its committed files, wherever a save, or a kill during one, has left them."""

import json
import logging
import os
import re
from pathlib import Path

from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.base import Status
from paddle_ucx.storage.failures import ALTERED
from paddle_ucx.storage.names import MANIFEST, SAVE_ID, UNCOMMITTED, UNFINISHED, begun_mark_of, previous_of
from paddle_ucx.storage.operations import (
    cached_listings,
    can_list,
    exists,
    is_folder,
    names_in,
    read_bytes,
    real_path,
    status,
    statuses,
)
from paddle_ucx.storage.urls import is_url

_DIRECTORY_FIELD = re.compile(rf'"directory"\s*:\s*(?:null|"({SAVE_ID.pattern})")')
# A large model's manifest has tens of megabytes. The fields that identify it come first.
_USUAL_HEAD_BYTES, _HEAD_BYTES = 4 << 10, 1 << 20
_MAX_NAME_BYTES = 255
_log = logging.getLogger("paddle_ucx")


def committed_folder(path: Path) -> Path:
    """The folder that holds the checkpoint's files and their manifest. Other paths come back as they are.

    Take names, steps and seeds from `path`, never from the result.
    """
    real = real_path(path.absolute())
    can_have_previous = not is_url(real) and len(os.fsencode(previous_of(real).name)) <= _MAX_NAME_BYTES
    if can_have_previous and is_folder(previous_of(real)) and needs_previous(real):
        _log.warning("A save over %s was cut short. Reading what it held before.", path)
        path = previous_of(real)
    return checked_files_folder(path)


def checked_files_folder(path: Path) -> Path:
    """As `files_folder`, but a checkpoint in a subfolder must have both of its manifests."""
    with cached_listings(path):
        folder = files_folder(path)
        if folder == path and not _only_save_folders(path):
            return path
    if exists(folder / MANIFEST):
        return folder
    if is_unfinished(path):
        raise CheckpointError(path, "its save has not finished", "Use an earlier checkpoint")
    raise CheckpointError(folder / MANIFEST, "the file is missing, so the checkpoint is incomplete", ALTERED)


def files_folder(folder: Path) -> Path:
    """The subfolder that its manifest names, or else the folder itself."""
    match = _DIRECTORY_FIELD.search(manifest_head(folder))
    return folder / match[1] if match and match[1] else folder


def is_unfinished(folder: Path) -> bool:
    """Whether a save into it has begun, and it holds no committed checkpoint."""
    with cached_listings(folder):
        if exists(folder / UNFINISHED):
            return True
        subfolders = _only_save_folders(folder)
        if subfolders is None or not all(map(_is_uncommitted, subfolders)):
            return False
        # Empty folders alone prove nothing: a copy of a checkpoint starts with those too.
        return any(map(names_in, subfolders)) or exists(begun_mark_of(real_path(folder.absolute())))


def manifest_head(folder: Path) -> str:
    """The start of its manifest, unchecked. Empty if it has none."""
    try:
        entry = status(folder / MANIFEST)
        head = read_bytes(folder / MANIFEST, _USUAL_HEAD_BYTES) if entry and entry.kind == "file" else b""
        if len(head) == _USUAL_HEAD_BYTES and b'"algorithm"' not in head:  # the field after those
            head = read_bytes(folder / MANIFEST, _HEAD_BYTES)
    except UnavailableError:
        raise
    except CheckpointError:
        return ""
    return head.decode(json.detect_encoding(head), "replace")


def needs_previous(folder: Path) -> bool:
    """Whether the save over it did not finish, or it has lost files since its backup was made."""
    if not exists(folder) or exists(folder / UNFINISHED):
        return True
    previous = previous_of(folder)
    is_backup = manifest_head(previous) == manifest_head(folder) != ""
    return is_backup and not files_in(previous).items() <= files_in(folder).items()


def files_in(folder: Path, prefix: str = "") -> dict[str, Status]:
    """Its files at any depth, without hidden ones, the manifest and the unfinished mark."""
    files: dict[str, Status] = {}
    listed = statuses(folder, lambda name: not name.startswith(".") and name not in (MANIFEST, UNFINISHED))
    for name, own in listed.items():
        if own.kind == "folder":
            files |= files_in(folder / name, f"{prefix}{name}/")
        entry = status(folder / name) if own.kind == "link" else own
        if entry and entry.kind == "file":
            files[prefix + name] = entry
    return files


def save_folders(folder: Path) -> list[Path]:
    """The subfolders of single saves in it, committed or not."""
    names = names_in(folder) if is_folder(folder) and can_list(folder) else []
    return [folder / name for name in names if _is_save_folder(folder / name)]


def committed_subfolders(folder: Path) -> list[Path]:
    return [path for path in save_folders(folder) if not _is_uncommitted(path)]


def replaceable_subfolders(folder: Path) -> set[Path]:
    """Those that go with the checkpoint in the folder: its own, and what killed saves have left.

    A committed one below any other folder may be a user's copy, and is not among them.
    """
    if (current := files_folder(folder)) != folder:
        return {current, *save_folders(folder)}
    return set(filter(_is_uncommitted, save_folders(folder)))


def abandoned_subfolders(folder: Path) -> list[Path]:
    """Those that killed saves have left. The caller has the lock, so none of them is running."""
    names = names_in(folder) if is_folder(folder) else []
    if MANIFEST in names and sum(bool(SAVE_ID.fullmatch(name)) for name in names) < 2:
        return []
    current = files_folder(folder)
    is_replaced = current != folder and exists(current / MANIFEST)
    return [
        path for path in save_folders(folder) if path != current and (is_replaced or _is_uncommitted(path))
    ]


def _is_save_folder(path: Path) -> bool:
    if not (SAVE_ID.fullmatch(path.name) and is_folder(path)):
        return False
    return _is_uncommitted(path) or f'"{path.name}"' in manifest_head(path)


def _is_uncommitted(subfolder: Path) -> bool:
    """For the subfolder of a save. An empty one is of a save that was killed before it had made its mark."""
    names = names_in(subfolder)
    return UNCOMMITTED in names or not names


def _only_save_folders(folder: Path) -> list[Path] | None:
    """The folder's content if it has only subfolders of saves, and no manifest that names one."""
    if not is_folder(folder) or exists(folder / MANIFEST) or not can_list(folder):
        return None
    paths = [folder / name for name in names_in(folder) if not name.startswith(".")]
    return paths if all(map(_is_save_folder, paths)) else None
