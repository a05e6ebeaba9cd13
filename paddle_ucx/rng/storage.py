"""Saving a rank's state in a checkpoint's folder, and finding it there again."""

import os
from collections.abc import Collection
from pathlib import Path

from paddle_ucx import disk
from paddle_ucx.backend import ranks
from paddle_ucx.errors import RngError, RngUnavailableError
from paddle_ucx.rng import fileformat, stock
from paddle_ucx.rng.snapshot import capture, restore_or_reseed, world_size_error
from paddle_ucx.rng.state import RESEED, RngState


def save(directory: str | os.PathLike[str]) -> Path:
    """Write this rank's state atomically, and return its file. Every rank saves its own; none waits."""
    path = _folder(directory) / fileformat.file_name(ranks.rank())
    fileformat.write(capture(), path)
    return path


def load(directory: str | os.PathLike[str], *, reseed: int | None = None) -> bool:
    """Restore this rank's state from what `save`, PaddleNLP or PaddleFormers wrote. See `restore`."""
    folder = _folder(directory)
    return restore_or_reseed(lambda: find(folder), reseed)


def _folder(directory: str | os.PathLike[str]) -> Path:
    if not disk.is_path(directory):
        raise RngError("directory", f"{directory!r} is not a path", "Name the checkpoint's folder")
    if disk.is_url(directory):
        raise RngError(os.fspath(directory), *disk.NO_URL)
    return Path(os.path.expanduser(directory))


def find(folder: Path, files: Collection[str] | None = None) -> RngState:
    """This rank's state, from among the given files or else all that are there."""
    try:
        names = sorted(files or disk.retried(lambda: os.listdir(folder)))
    except OSError as error:
        if not disk.is_damage(error):
            raise RngUnavailableError(
                folder, f"reading failed ({error.strerror})", "Check this user's access, and the storage"
            ) from None
        raise RngError(
            folder, f"the RNG state is missing ({error.strerror})", "Name the checkpoint's folder"
        ) from None
    if ours := list(filter(fileformat.NAME_PATTERN.fullmatch, names)):
        return _find_ours(folder, ours)
    if theirs := list(filter(stock.NAME_PATTERN.fullmatch, names)):
        return _find_stock(folder, theirs)
    raise RngError(folder, "the RNG state is missing: the folder has no RNG files", RESEED)


def _find_ours(folder: Path, names: list[str]) -> RngState:
    own = fileformat.file_name(ranks.rank())
    # Another rank's file still tells whether the world size has changed.
    state = fileformat.read(folder / (own if own in names else names[0]))
    if state.world_size != ranks.world_size():
        raise world_size_error(folder, state.world_size)
    if own not in names:
        raise _missing(folder / own)
    return state


def _find_stock(folder: Path, names: list[str]) -> RngState:
    rank, world_size = ranks.rank(), ranks.world_size()
    expected = stock.file_names(rank, world_size)
    for name in [name for name in expected if name in names] or names[:1]:
        file = stock.read(folder / name)
        if file.world_size == world_size and rank in file.by_rank:
            stock.require_same_group(file, rank, ranks.tensor_parallel_group())
            return file.state_of(rank)
    if file.world_size != world_size:
        raise world_size_error(file.path, file.world_size)
    raise _missing(folder / expected[0])


def _missing(path: Path) -> RngError:
    return RngError(path, "this rank's RNG file is missing", fileformat.DAMAGED)
