"""Putting a new checkpoint in an old one's place, so that one of them is whole at every moment.

Hidden folders lie beside the checkpoint, and their names end with its own.
"""

import ctypes
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paddle_ucx import disk
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.locate import STEP_FOLDER, is_part_file
from paddle_ucx.errors import CheckpointError

PREVIOUS_PREFIX = ".ucx-previous."

_SCRATCH = re.compile(r"\.ucx-scratch\.[0-9a-f]{8}\.(.*)", re.DOTALL)
_OTHER_STATE = re.compile(
    r"ucx_(manifest|(state|rng|data)_\d+)\.json|ucx_batches_\d+\.safetensors|ucx_unfinished"
    r"|rng_state(_\d+)?\.pth|(scheduler|scaler)\.pdparams|trainer_state\.(json|bin)|training_args\.bin"
)
_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def previous_of(folder: Path) -> Path:
    """Where a checkpoint waits while it is being replaced."""
    return folder.parent / (PREVIOUS_PREFIX + folder.name)


def surviving(folder: Path) -> Path:
    """The folder, or its previous content if a save over it was cut short."""
    real = Path(os.path.realpath(folder))
    return previous_of(real) if _is_unfinished(real) and os.path.isdir(previous_of(real)) else folder


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A new, empty folder to write in, for `publish`. It is locked, so that no other save clears it away."""
    _prepare(folder)
    if Path.cwd().is_relative_to(folder) or any(os.path.ismount(inner) for inner, _, _ in os.walk(folder)):
        raise CheckpointError(
            folder,
            "a save replaces its folder, and this one holds a mount point or the working directory",
            "Save to a folder inside it, such as checkpoint-100",
        )
    staging = _scratch_for(folder)
    staging.mkdir()
    try:
        with _locked(staging):
            yield staging
    finally:
        discard(staging)


def publish(staging: Path, folder: Path) -> None:
    if not folder.exists():
        disk.sync_folder(staging)
        staging.rename(folder)
        disk.sync_folder(folder.parent)
        return
    _carry_over(folder, staging)
    shutil.copymode(folder, staging)
    old = staging
    if not _exchange(staging, folder):
        # NFS and its like cannot exchange. Between the two renames, `surviving` finds the old one.
        old = folder.rename(previous_of(folder))
        staging.rename(folder)
    disk.sync_folder(folder.parent)
    _carry_over(old, folder)  # what others have added meanwhile
    discard(old)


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
            with suppress(OSError), _locked(folder.parent / name):
                discard(folder.parent / name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if a live save holds it. Some network filesystems have no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                raise
        yield
    finally:
        os.close(descriptor)


def _is_unfinished(folder: Path) -> bool:
    return not os.path.exists(folder) or os.path.exists(folder / manifest.UNFINISHED)


def _scratch_for(folder: Path) -> Path:
    name = left[1] if (left := _SCRATCH.fullmatch(folder.name)) else folder.name.removeprefix(PREVIOUS_PREFIX)
    return folder.parent / f".ucx-scratch.{secrets.token_hex(4)}.{name}"


def _carry_over(old: Path, new: Path) -> None:
    """Keep what is not the old checkpoint's state, such as a tokenizer."""
    names = os.listdir(old)
    if manifest.UNFINISHED in names or any(map(is_part_file, names)):
        names = [name for name in names if not is_part_file(name) and not _OTHER_STATE.fullmatch(name)]
    _link_absent(old, new, names)


def _link_absent(old: Path, new: Path, names: list[str]) -> None:
    for source, target in ((old / name, new / name) for name in names):
        if source.is_dir() and not source.is_symlink():
            if not os.path.lexists(target):
                target.mkdir()
                _link_absent(source, target, os.listdir(source))
                shutil.copystat(source, target)
        elif not os.path.lexists(target):
            _link_or_copy(source, target)
    disk.sync_folder(new)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            disk.sync(target)


def _exchange(one: Path, other: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here = _AT_CURRENT_FOLDER
    return rename is not None and not rename(here, bytes(one), here, bytes(other), _RENAME_EXCHANGE)
