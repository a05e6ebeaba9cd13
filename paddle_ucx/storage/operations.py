"""Calls on a path, whichever storage it is on.

Those that read are retried, and raise CheckpointError for damage and UnavailableError for anything else.
Those that write raise OSError.
"""

import errno
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from paddle_ucx._util.workers import run_all
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage import access, failures, mounts
from paddle_ucx.storage.base import FileReader, FileWriter, Status
from paddle_ucx.storage.failures import Result, retried
from paddle_ucx.storage.registry import PathLike, as_path, is_local, object_store_for, storage_for

# A network filesystem may remember for a while that a name did not exist.
_VISIBILITY_SECONDS = 5
_COPY_BYTES = 16 << 20
_MAX_STORE_COPY_BYTES = 1 << 30
_FEW_CALLS, _CALL_THREADS = 64, 16


def reading(path: Path, action: Callable[[], Result]) -> Result:
    """The result of a call that reads the path, with retries, and with its failure explained."""
    try:
        return retried(action)
    except OSError as error:
        target = link_target(path) if error.errno in (errno.ENOENT, errno.ELOOP) else None
        raise failures.read_error(path, error, target) from None


def real_path(path: PathLike) -> Path:
    expanded = as_path(path)
    return storage_for(expanded).resolve(expanded)


def existing_path(path: PathLike) -> Path:
    expanded = as_path(path)
    if not exists(expanded):
        raise UnavailableError(
            expanded, "there is no such file or folder", "Name a folder, index or safetensors file"
        )
    reading(expanded, partial(storage_for(expanded).status, expanded))  # raises for a broken link
    return expanded


def status(path: Path, follow_links: bool = True) -> Status | None:
    """None only if there is no such file. `os.path.exists` says the same of one that it cannot reach."""

    def look_up() -> Status | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return storage_for(path).status(path, follow_links)
        return None

    return reading(path, look_up)


def exists(path: Path) -> bool:
    """A broken link counts."""
    return status(path, follow_links=False) is not None


def is_folder(path: Path) -> bool:
    entry = status(path)
    return entry is not None and entry.kind == "folder"


def link_target(path: Path) -> str | None:
    """None unless it is a symbolic link."""
    return os.readlink(path) if is_local(path) and os.path.islink(path) else None


def names_in(folder: Path) -> list[str]:
    return sorted(reading(folder, partial(storage_for(folder).list, folder)))


def statuses(folder: Path, wanted: Callable[[str], bool] = bool) -> dict[str, Status]:
    """Of the files, folders and links in it that have a `wanted` name, in their order."""
    if store := object_store_for(folder):
        listed = reading(folder, partial(store.statuses, folder))
        return {name: listed[name] for name in sorted(listed) if wanted(name)}
    names = list(filter(wanted, names_in(folder)))
    entries = side_by_side([partial(status, folder / name, follow_links=False) for name in names])
    return {name: entry for name, entry in zip(names, entries, strict=True) if entry}


def current_statuses(folder: Path) -> dict[str, Status]:
    """As `statuses`, but never from `cached_listings`, and empty if there is no such folder."""
    if store := object_store_for(folder):
        return reading(folder, partial(store.current_statuses, folder)) or {}
    return statuses(folder) if is_folder(folder) else {}


def side_by_side(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of calls that each cost a round trip, as for the files of thousands of ranks."""
    return (
        run_all(calls, _CALL_THREADS, "ucx-look") if len(calls) > _FEW_CALLS else [call() for call in calls]
    )


def can_list(folder: Path) -> bool:
    """A user may be allowed to open a folder's files, and not to list them."""
    return not is_local(folder) or os.access(folder, os.R_OK)


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """The file's content, or its first `limit` bytes."""
    return reading(path, partial(read_once, path, limit))


def read_once(path: Path, limit: int | None = None) -> bytes:
    """As `read_bytes`, for a caller that retries and explains an OSError itself."""
    with closing(open_file(path)) as file:
        size, done = file.status().size, 0
        buffer = io.BytesIO(bytes(size if limit is None else min(size, limit)))
        with buffer.getbuffer() as content:
            while done < len(content) and (count := file.read_into([content[done:]], done)):
                done += count
    buffer.truncate(done)
    return buffer.getvalue()


def wait_until_visible(path: Path) -> bool:
    """Whether this rank sees what rank 0 has just made."""
    if object_store_for(path):  # an object is visible at once
        return exists(path)
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while not (is_folder(path.parent) and path.name in names_in(path.parent)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def make_folder(folder: Path) -> None:
    """With its parents, durably. It may exist."""
    storage_for(folder).make_folder(folder)


def create(path: Path, size: int | None = None) -> FileWriter:
    """By the file's `size` an object store chooses that of its parts."""
    store = object_store_for(path)
    return store.create(path, size) if store else storage_for(path).create(path)


def open_file(path: Path, expected: Status | None = None) -> FileReader:
    """Raises OSError. An object store takes the `expected` status on trust, until a read shows another."""
    store = object_store_for(path)
    return store.open(path, expected) if store else storage_for(path).open(path)


def cached_listings(folder: Path) -> AbstractContextManager[None]:
    """For a block that asks much about a folder. An object store then lists each subfolder once."""
    store = object_store_for(folder)
    return store.caching(folder) if store else nullcontext()


def write_file(path: Path, content: bytes) -> None:
    """Write and sync a new file that nobody reads yet."""
    with closing(create(path, len(content))) as file:
        file.write([content], 0)
        file.finish()


def put(path: Path, content: bytes) -> None:
    """Write or replace a small file, atomically and durably."""
    storage_for(path).put(path, content)


def delete(path: Path) -> None:
    """Delete a file, if it is there."""
    storage_for(path).delete(path)


def sync(path: Path) -> None:
    storage_for(path).sync(path)


def sync_folder(folder: Path) -> None:
    storage_for(folder).sync_folder(folder)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a new file the content of another, by a hard link where the storage has those."""
    if (store := object_store_for(source)) and store is object_store_for(target):
        entry = status(source)
        if entry and entry.size <= _MAX_STORE_COPY_BYTES:
            store.copy(source, target)
            return
    if not (is_local(source) and is_local(target)):
        _copy(source, target)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            access.copy(source, target)
            sync(target)


def _copy(source: Path, target: Path) -> None:
    with closing(open_file(source)) as reader, closing(create(target, reader.status().size)) as writer:
        size, done = reader.status().size, 0
        while done < size:
            window = memoryview(bytearray(min(size - done, _COPY_BYTES)))
            if not (count := reading(source, partial(reader.read_into, [window], done))):
                raise CheckpointError(source, f"the file was cut short at byte {done:,}", failures.COPY_AGAIN)
            writer.write([window[:count]], done)
            done += count
        writer.finish()


@contextmanager
def local_folder(folder: Path, is_direct: bool = True) -> Iterator[Path]:
    """A path that a library's own code can write to. At the end of the block its files are in `folder`.

    With `is_direct` it is the folder itself, unless that is in a bucket, where a library could not seek.
    """
    if is_direct and is_local(folder) and not mounts.is_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="ucx-upload-") as temporary:
        yield Path(temporary)
        for path in filter(Path.is_file, Path(temporary).rglob("*")):
            target = folder / path.relative_to(temporary)
            make_folder(target.parent)
            delete(target)
            _copy(path, target)
