"""The operating system's files: a local disk, NFS or any other mount."""

import errno
import os
import secrets
import shutil
import stat
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal

from paddle_ucx.storage import lock, mounts, pages
from paddle_ucx.storage.base import Buffer, ByteArray, FileWriter, Status, WritableBuffer, skip_bytes
from paddle_ucx.storage.in_order import InOrderWriter
from paddle_ucx.storage.names import scratch_for

_MAX_BUFFERS = 1024  # IOV_MAX
_KINDS: dict[int, Literal["file", "folder", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}
# gcsfuse answers EMFILE for a folder with more files than its --rename-dir-limit, which is 0 by default.
_RENAME_REFUSALS = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV)


class LocalReader:
    """A file descriptor for reading."""

    def __init__(self, path: Path) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait forever.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(self._descriptor, True)

    def status(self) -> Status:
        return _status(os.fstat(self._descriptor))

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int) -> int:
        return os.preadv(self._descriptor, buffers[:_MAX_BUFFERS], offset)  # type: ignore[arg-type]

    def mapped(self, offset: int, size: int) -> AbstractContextManager["ByteArray | None"]:
        return pages.mapped(self._descriptor, offset, size)

    def drop_cache(self) -> None:
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        os.close(self._descriptor)


class LocalWriter:
    """A file descriptor for writing a new file."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, buffers: Sequence[Buffer], offset: int) -> None:
        size, done = sum(map(len, buffers)), 0
        while done < size:
            count = os.pwritev(self._descriptor, buffers[:_MAX_BUFFERS], offset + done)  # type: ignore[arg-type]
            done += count
            buffers = skip_bytes(buffers, count) if done < size else []
        # Starts the writeback now, so that the disk works during the save and not only in the fsync.
        os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class _BucketMountWriter(InOrderWriter):
    """A bucket's mount uploads a file as it is written, and tells of a failure only when it is closed."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        super().__init__()

    def close(self) -> None:
        super().close()
        with suppress(OSError):  # unless it is finished, nobody needs it
            self._file.close()

    def _append(self, view: memoryview) -> None:
        self._file.write(view)

    def _complete(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()


class LocalStorage:
    """The `Storage` of every path for which no other is registered."""

    def __init__(self) -> None:
        self._comparing = threading.Lock()

    def can_rename(self, folder: Path) -> bool:
        """Tries it, with a file in the folder, since a bucket's mount may rename an empty one."""
        if mounts.is_bucket(folder):
            return False
        probe = scratch_for(folder)
        probe.mkdir()
        try:
            (probe / "file").touch()  # its EMFILE would mean too many open files
            renamed = renamed_to_scratch(probe)
            probe = renamed or probe
        finally:
            shutil.rmtree(probe, ignore_errors=True)
        return renamed is not None

    def resolve(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def status(self, path: Path, follow_links: bool = True) -> Status:
        return _status(os.stat(path) if follow_links else os.lstat(path))

    def list(self, folder: Path) -> Sequence[str]:
        return os.listdir(folder)

    def open(self, path: Path) -> LocalReader:
        return LocalReader(path)

    def create(self, path: Path) -> FileWriter:
        return _BucketMountWriter(path) if mounts.is_bucket(path) else LocalWriter(path)

    def put(self, path: Path, content: bytes) -> None:
        temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
        try:
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        self.sync_folder(path.parent)

    def put_if(self, path: Path, content: bytes, expected: Status | None) -> bool:
        # A filesystem has no such call, so writers take turns. On a bucket's mount the caller has a lease.
        with self._comparing, nullcontext() if mounts.is_bucket(path) else lock.held(path):
            if (self.status(path) if path.exists() else None) != expected:
                return False
            self.put(path, content)
        return True

    def delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def delete_folder(self, folder: Path) -> None:
        for parent, subfolders, _ in os.walk(folder):
            for path in (Path(parent, name) for name in subfolders):
                if not path.is_symlink() and path.stat().st_mode & 0o700 != 0o700:
                    with suppress(PermissionError):
                        path.chmod(0o700)
        shutil.rmtree(folder)

    def make_folder(self, folder: Path) -> None:
        missing = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
        folder.mkdir(parents=True, exist_ok=True)
        for path in missing:
            self.sync_folder(path.parent)

    def sync(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def sync_folder(self, folder: Path) -> None:
        try:
            self.sync(folder)
        except OSError as error:
            # Other errors come from network filesystems that cannot sync a folder.
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise


def renamed_to_scratch(folder: Path) -> Path | None:
    """The folder's new, hidden path. None if its mount cannot rename it."""
    if mounts.is_bucket(folder):
        return None
    try:
        return folder.rename(scratch_for(folder))
    except OSError as error:
        if error.errno not in _RENAME_REFUSALS:
            raise
        return None


def _status(result: os.stat_result) -> Status:
    kind = _KINDS.get(stat.S_IFMT(result.st_mode))
    return Status(kind or "other", result.st_size, result.st_mtime_ns, result.st_ino)
