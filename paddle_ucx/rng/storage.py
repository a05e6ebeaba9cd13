"""Saving a rank's state in a checkpoint's folder, and finding it there again."""

import os
from collections.abc import Collection
from pathlib import Path

from paddle_ucx import disk
from paddle_ucx.backend import ranks
from paddle_ucx.errors import JobChangedError, RngError, RngUnavailableError
from paddle_ucx.rng import fileformat, stock
from paddle_ucx.rng.providers import DEVICE_PREFIX, NUMPY, PYTHON
from paddle_ucx.rng.snapshot import capture, restore_or_reseed, world_size_error
from paddle_ucx.rng.state import RESEED, RngState

# For each folder, this run's saves into it. All ranks count alike, so the count identifies a save.
_save_counts: dict[str, int] = {}


def save(directory: str | os.PathLike[str]) -> Path:
    """Write this rank's state atomically, and return its file. Every rank saves its own; none waits."""
    path = _folder(directory) / fileformat.file_name(ranks.rank())
    key = os.path.realpath(path.parent)
    overwrites = _save_counts.get(key, 0)
    _save_counts[key] = overwrites + 1  # also if this rank fails to write, since the others go on counting
    fileformat.write(capture(), path, overwrites)
    return path


def add_to_checkpoint(folder: Path) -> Path:
    """As `save`, without its count: the manifest shows that all ranks' files are of one save."""
    path = folder / fileformat.file_name(ranks.rank())
    fileformat.write(capture(), path, 0)
    return path


def load(
    directory: str | os.PathLike[str], *, reseed: int | None = None, saved_card: int | None = None
) -> bool:
    """Restore this rank's state from what `save`, PaddleNLP or PaddleFormers wrote. See `restore`.

    `saved_card` is the card that this rank had at the save, for a library's file that does not tell.
    """
    folder = _folder(directory)
    key, save_count = os.path.realpath(folder), 0

    def obtain() -> RngState:
        nonlocal save_count
        names = _list(folder)
        if not (ours := list(filter(fileformat.NAME_PATTERN.fullmatch, names))):
            return _find_stock(folder, names, saved_card)
        # No manifest vouches for this folder, so its files may be of several saves.
        state, overwrites = _find_ours(folder, ours)
        save_count = overwrites + 1
        if key not in _save_counts:  # or else the other ranks may still be writing this run's save
            _require_one_save(folder, ours, overwrites)
        _require_no_later_stock_save(folder, names, state)
        return state

    is_exact = restore_or_reseed(obtain, reseed)
    if is_exact:
        _save_counts.setdefault(key, save_count)
    return is_exact


def _folder(directory: str | os.PathLike[str]) -> Path:
    if not disk.is_path(directory):
        raise RngError("directory", f"{directory!r} is not a path", "Name the checkpoint's folder")
    if disk.is_url(directory):
        raise RngError(os.fspath(directory), *disk.NO_URL)
    return Path(os.path.expanduser(directory))


def find(folder: Path, files: Collection[str] | None = None) -> RngState:
    """This rank's state, from among the given files or else all that are there."""
    names = sorted(files) if files else _list(folder)
    if ours := list(filter(fileformat.NAME_PATTERN.fullmatch, names)):
        return _find_ours(folder, ours).state
    return _find_stock(folder, names)


def _list(folder: Path) -> list[str]:
    try:
        return sorted(disk.retried(lambda: os.listdir(folder)))
    except OSError as error:
        if not disk.is_damage(error):
            raise RngUnavailableError(
                folder, f"reading failed ({error.strerror})", "Check this user's access, and the storage"
            ) from None
        raise RngError(
            folder, f"the RNG state is missing ({error.strerror})", "Name the checkpoint's folder"
        ) from None


def _find_ours(folder: Path, names: list[str]) -> fileformat.RngFile:
    own = fileformat.file_name(ranks.rank())
    # Another rank's file still tells whether the world size has changed.
    file = fileformat.read(folder / (own if own in names else names[0]))
    if file.state.world_size != ranks.world_size():
        raise world_size_error(folder, file.state.world_size)
    if own not in names:
        raise _missing(folder / own)
    return file


def _require_one_save(folder: Path, names: list[str], overwrites: int) -> None:
    """Each rank compares with the next, so that any mix is seen and no file has more than two readers."""
    neighbour = (ranks.rank() + 1) % ranks.world_size()
    if neighbour == ranks.rank() or fileformat.file_name(neighbour) not in names:
        return
    try:
        is_same_save = fileformat.read(folder / fileformat.file_name(neighbour)).overwrites == overwrites
    except RngError:
        return  # that rank reports it
    if not is_same_save:
        raise RngError(
            folder,
            f"the RNG files of ranks {ranks.rank()} and {neighbour} are of different saves: one was cut off",
            "Use an earlier checkpoint, or pass reseed=SEED to go on with new random numbers",
        )


def _require_no_later_stock_save(folder: Path, names: list[str], state: RngState) -> None:
    """A trainer that is not attached overwrites a checkpoint, and leaves our file of the older one in it."""
    ours = folder / fileformat.file_name(state.rank)
    theirs = [folder / name for name in stock.file_names(state.rank, state.world_size) if name in names]
    device = DEVICE_PREFIX + state.device_kind
    try:
        if not any(path.stat().st_mtime_ns > ours.stat().st_mtime_ns for path in theirs):
            return
        # Copying changes the times too, so only another content proves another save.
        later = _find_stock(folder, names, state.streams[device]["own_card"])
        if all(later.streams.get(name) == state.streams[name] for name in (PYTHON, NUMPY, device)):
            return
    except JobChangedError:
        pass
    except (RngError, OSError):
        return  # an unusable file is no rival
    raise RngError(
        ours,
        "the library's RNG file beside it was written later, and holds another state",
        "Delete the RNG files that do not belong to this checkpoint's weights",
    )


def _find_stock(folder: Path, files: list[str], saved_card: int | None = None) -> RngState:
    if not (names := list(filter(stock.NAME_PATTERN.fullmatch, files))):
        raise RngError(folder, "the RNG state is missing: the folder has no RNG files", RESEED)
    rank, world_size = ranks.rank(), ranks.world_size()
    expected = stock.file_names(rank, world_size)
    for name in [name for name in expected if name in names] or names[:1]:
        file = stock.read(folder / name)
        if file.world_size == world_size and rank in file.by_rank:
            stock.require_same_group(file, rank, ranks.tensor_parallel_group())
            return file.state_of(rank, saved_card)
    if file.world_size != world_size:
        raise world_size_error(file.path, file.world_size)
    raise _missing(folder / expected[0])


def _missing(path: Path) -> RngError:
    return RngError(path, "this rank's RNG file is missing", fileformat.DAMAGED)
