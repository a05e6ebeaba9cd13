"""Putting a new checkpoint in an old one's place, so that one of them is whole at every moment.

Hidden folders lie beside the checkpoint, and their names end with its own.
"""

import ctypes
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from paddle_ucx import disk
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.locate import PARTS, STEP_FOLDER
from paddle_ucx.errors import CheckpointError

PREVIOUS_PREFIX = ".ucx-previous."

_SCRATCH = re.compile(r"\.ucx-scratch\.[0-9a-f]{8}\.(.*)", re.DOTALL)
_WEIGHTS = re.compile(rf"({'|'.join(PARTS)})([.-].*)?\.safetensors(\.index\.json|_shard_\d+)?")
_OTHER_STATE = re.compile(
    r"ucx_(manifest|(state|rng|data)_\d+)\.json|ucx_unfinished|rng_state(_\d+)?\.pth"
    r"|(scheduler|scaler)\.pdparams|trainer_state\.(json|bin)|training_args\.bin"
)
_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def previous_of(folder: Path) -> Path:
    """Where a checkpoint waits while it is being replaced."""
    return folder.parent / (PREVIOUS_PREFIX + folder.name)


def surviving(folder: Path) -> Path:
    """The folder, or its previous content if a save over it was cut short."""
    real = Path(os.path.realpath(folder))
    return previous_of(real) if _is_unfinished(real) and os.path.isdir(previous_of(real)) else folder


def stage(folder: Path) -> Path:
    """A new, empty folder to write in, for `publish`."""
    _prepare(folder)
    if folder.exists() and (os.path.ismount(folder) or Path.cwd().is_relative_to(folder)):
        raise CheckpointError(
            folder,
            "a save replaces its folder, and this one is a mount point or holds the working directory",
            "Save to a folder inside it, such as checkpoint-100",
        )
    staging = _scratch_for(folder)
    staging.mkdir()
    return staging


def publish(staging: Path, folder: Path) -> None:
    if folder.exists():
        _carry_over(folder, staging)
        shutil.copymode(folder, staging)
    disk.sync_folder(staging)
    if not folder.exists():
        staging.rename(folder)
    elif not _exchange(staging, folder):
        # NFS and its like cannot exchange. Between the two renames, `surviving` finds the old one.
        folder.rename(previous_of(folder))
        staging.rename(folder)
    disk.sync_folder(folder.parent)
    discard(staging)
    discard(previous_of(folder))


def begin_in_place(folder: Path) -> None:
    """For a writer that knows only the final name. The folder counts as torn until `finish_in_place`."""
    _prepare(folder)
    staging = _scratch_for(folder)
    staging.mkdir()
    disk.replace(staging / manifest.UNFINISHED, b"")
    if folder.exists():
        folder.rename(previous_of(folder))
    staging.rename(folder)
    disk.sync_folder(folder.parent)


def finish_in_place(folder: Path) -> None:
    if previous_of(folder).exists():
        _carry_over(previous_of(folder), folder)
    (folder / manifest.UNFINISHED).unlink()
    disk.sync_folder(folder)
    discard(previous_of(folder))


def abandon_in_place(folder: Path) -> None:
    """Once nothing writes to it any more."""
    if _is_unfinished(folder):
        discard(folder)
    _roll_back(folder)


def _roll_back(folder: Path) -> None:
    if previous_of(folder).exists() and _is_unfinished(folder):
        discard(folder)
        previous_of(folder).rename(folder)


def discard(folder: Path) -> None:
    """Renamed first, so that no half-deleted checkpoint is left under a name that is read."""
    doomed = _scratch_for(folder)
    with suppress(OSError):
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def _prepare(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(folder, "it is a file, and a checkpoint is a folder", "Choose another name")
    made = [parent for parent in folder.parents if not parent.exists()]
    folder.parent.mkdir(parents=True, exist_ok=True)
    for parent in made:
        disk.sync_folder(parent.parent)
    _roll_back(folder)
    discard(previous_of(folder))
    for name in os.listdir(folder.parent):
        # Left by a killed save. A job seldom saves the same step again, so its other steps count too.
        if (left := _SCRATCH.fullmatch(name)) and (
            left[1] == folder.name or (STEP_FOLDER.fullmatch(left[1]) and STEP_FOLDER.fullmatch(folder.name))
        ):
            discard(folder.parent / name)


def _is_unfinished(folder: Path) -> bool:
    return not os.path.exists(folder) or os.path.exists(folder / manifest.UNFINISHED)


def _scratch_for(folder: Path) -> Path:
    name = left[1] if (left := _SCRATCH.fullmatch(folder.name)) else folder.name.removeprefix(PREVIOUS_PREFIX)
    return folder.parent / f".ucx-scratch.{secrets.token_hex(4)}.{name}"


def _carry_over(old: Path, new: Path) -> None:
    """Keep what is not the old checkpoint's state, such as a tokenizer."""
    names = os.listdir(old)
    held_checkpoint = manifest.UNFINISHED in names or any(map(_WEIGHTS.fullmatch, names))
    for name in names:
        source, target = old / name, new / name
        if os.path.lexists(target) or (
            held_checkpoint and (_WEIGHTS.fullmatch(name) or _OTHER_STATE.fullmatch(name))
        ):
            continue
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(str(source), str(target))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _exchange(one: Path, other: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here = _AT_CURRENT_FOLDER
    return rename is not None and not rename(here, bytes(one), here, bytes(other), _RENAME_EXCHANGE)
