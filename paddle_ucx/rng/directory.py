"""Saving a rank's state in a checkpoint's folder, and finding it there again."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.backend import ranks
from paddle_ucx.errors import (
    CheckpointError,
    JobChangedError,
    RngError,
    RngUnavailableError,
    UnavailableError,
)
from paddle_ucx.rng import fileformat, upstream_files
from paddle_ucx.rng.devices import DeviceStream
from paddle_ucx.rng.fileformat import RngFile
from paddle_ucx.rng.providers import DEVICE_PREFIX, NUMPY, PYTHON
from paddle_ucx.rng.snapshot import capture, restore_or_reseed, world_size_error
from paddle_ucx.rng.state import RESEED, RngState
from paddle_ucx.storage import PathLike
from paddle_ucx.storage.names import MANIFEST

# For each folder, this run's saves into it. All ranks count alike, so the count identifies a save.
_save_counts: dict[Path, int] = {}
_log = logging.getLogger("paddle_ucx")


def save(directory: PathLike) -> Path | str:
    """Write this rank's state atomically, and return its file. Every rank saves its own; none waits."""
    with _as_rng_errors():
        folder, real = storage.as_path(directory), storage.real_path(directory)
        overwrites = _save_counts.get(real, 0)
        _save_counts[real] = overwrites + 1  # also if this rank fails to write, since the others count on
        folder, state = storage.files_folder(folder), capture()
        path = folder / fileformat.file_name(state.rank)
        if not _is_committed(path):
            return storage.for_user(_write(folder, RngFile(state, overwrites)))
        if fileformat.read(path).state != state:
            raise RngError(
                path,
                "it belongs to a committed checkpoint, which another state would damage",
                "Name another folder, or leave this call out: the checkpoint has the state of its own save",
            )
        return storage.for_user(path)


def add_to_checkpoint(folder: Path, state: RngState | None = None) -> Path:
    """As `save`, without its count: the manifest shows that all ranks' files are of one save."""
    return _write(folder, RngFile(state or capture(), 0))


def load(directory: PathLike, *, reseed: int | None = None, saved_device: int | None = None) -> bool:
    """Restore this rank's state from what `save`, PaddleNLP or PaddleFormers wrote. See `restore`.

    `saved_device` is the device that this rank had at the save, for a trainer's file that does not tell.
    """
    with _as_rng_errors():
        path, real = storage.as_path(directory), storage.real_path(directory)
    save_count = 0

    @_as_rng_errors()
    def read() -> RngState:
        nonlocal save_count
        folder = storage.committed_folder(path)
        names = _names_in(folder)
        if not (file := _read_ours(folder, names)):
            return _read_upstream(folder, names, saved_device)
        save_count = file.overwrites + 1
        # No manifest is checked here, so the files may be of several saves.
        if real not in _save_counts:  # or else the other ranks may still be writing this run's save
            _require_same_save(folder, names, file.overwrites)
        _require_no_later_upstream_save(folder, names, file.state)
        warn_if_unrepeatable(file.state)
        return file.state

    is_exact = restore_or_reseed(read, reseed)
    if is_exact:
        _save_counts.setdefault(real, save_count)
    return is_exact


def find(folder: Path, files: Collection[str] | None = None) -> RngState:
    """This rank's state, from among the given files or else all that are there."""
    with _as_rng_errors():
        names = sorted(files) if files else _names_in(folder)
        file = _read_ours(folder, names)
        return file.state if file else _read_upstream(folder, names)


def why_unrepeatable(state: RngState) -> str:
    return f"the job has used {', '.join(state.unrepeatable)}, whose random numbers no saved state reaches"


def warn_if_unrepeatable(state: RngState) -> None:
    """Logged rather than warned: a user who turns warnings into errors would lose the checkpoint."""
    if state.unrepeatable:
        _log.warning(
            "A resume from this checkpoint cannot be exact: %s. All else is restored. "
            "docs/rng.md says how to avoid each such operator.",
            why_unrepeatable(state),
        )


@contextmanager
def _as_rng_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        kind = RngUnavailableError if isinstance(error, UnavailableError) else RngError
        raise kind(error.subject, error.cause, error.remedy) from None


def _write(folder: Path, file: RngFile) -> Path:
    path = folder / fileformat.file_name(file.state.rank)
    fileformat.write(file.state, path, file.overwrites)
    warn_if_unrepeatable(file.state)
    return path


def _is_committed(path: Path) -> bool:
    manifest = path.with_name(MANIFEST)
    return storage.exists(manifest) and f'"{path.name}"'.encode() in storage.read_bytes(manifest)


def _names_in(folder: Path) -> list[str]:
    if not storage.is_folder(folder):
        raise RngError(
            folder, "the RNG state is missing: there is no such folder", "Name the checkpoint's folder"
        )
    return storage.names_in(folder)


def _read_ours(folder: Path, names: list[str]) -> RngFile | None:
    """None if the folder has no RNG file of this package."""
    if not (ours := list(filter(fileformat.NAME_PATTERN.fullmatch, names))):
        return None
    name = fileformat.file_name(ranks.rank())
    # Another rank's file still tells whether the world size has changed.
    file = fileformat.read(folder / (name if name in ours else ours[0]))
    if file.state.world_size != ranks.world_size():
        raise world_size_error(folder, file.state.world_size)
    if name not in ours:
        raise _missing(folder / name)
    return file


def _read_upstream(folder: Path, names: list[str], saved_device_id: int | None = None) -> RngState:
    if not (theirs := list(filter(upstream_files.NAME_PATTERN.fullmatch, names))):
        raise RngError(folder, "the RNG state is missing: the folder has no RNG files", RESEED)
    rank, world_size = ranks.rank(), ranks.world_size()
    expected = upstream_files.file_names(rank, world_size)
    for name in [name for name in expected if name in theirs] or theirs[:1]:
        file = upstream_files.read(folder / name)
        if file.world_size == world_size and rank in file.by_rank:
            file.require_same_group(rank, ranks.tensor_parallel_group())
            return file.state_of(rank, saved_device_id)
    if file.world_size != world_size:
        raise world_size_error(file.path, file.world_size)
    raise _missing(folder / expected[0])


def _require_same_save(folder: Path, names: list[str], overwrites: int) -> None:
    """Each rank compares with the next, so that any mix is seen and no file has more than two readers."""
    neighbor = (ranks.rank() + 1) % ranks.world_size()
    if neighbor == ranks.rank() or fileformat.file_name(neighbor) not in names:
        return
    try:
        is_same_save = fileformat.read(folder / fileformat.file_name(neighbor)).overwrites == overwrites
    except RngError:
        return  # that rank reports it
    if not is_same_save:
        raise RngError(
            folder,
            f"the RNG files of ranks {ranks.rank()} and {neighbor} are of different saves: one was cut short",
            "Use an earlier checkpoint, or pass reseed=SEED to continue with new random numbers",
        )


def _require_no_later_upstream_save(folder: Path, names: list[str], state: RngState) -> None:
    """A trainer that is not attached overwrites a checkpoint, and leaves our file of the older one in it."""
    if not (theirs := set(upstream_files.file_names(state.rank, state.world_size)).intersection(names)):
        return
    ours, device = fileformat.file_name(state.rank), DEVICE_PREFIX + state.device_kind
    try:
        if max(_modified_ns(folder / name) for name in theirs) <= _modified_ns(folder / ours):
            return
        # Copying changes the times too, so only another content proves another save.
        later = _read_upstream(folder, names, DeviceStream.parse(state.streams[device]).local_device_id)
        if all(later.streams.get(name) == state.streams[name] for name in (PYTHON, NUMPY, device)):
            return
    except JobChangedError:
        pass
    except (RngError, CheckpointError):
        return  # a file that cannot be used does not count
    raise RngError(
        folder / ours,
        "the library's RNG file beside it was written later, and holds another state",
        "Delete the RNG files that do not belong to this checkpoint's weights",
    )


def _modified_ns(path: Path) -> int:
    status = storage.status(path)
    return status.modified_ns if status else 0


def _missing(path: Path) -> RngError:
    return RngError(path, "this rank's RNG file is missing", fileformat.DAMAGED)
