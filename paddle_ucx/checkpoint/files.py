"""Opening and reading a checkpoint's files, with errors that say what went wrong."""

import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx.errors import CheckpointError, UnavailableError

COPY_AGAIN = "Copy or download the file again, or use an earlier checkpoint"


class Fingerprint(NamedTuple):
    size: int
    modified_ns: int
    inode: int


class OpenFile:
    """A regular file, open for positional reads."""

    def __init__(self, path: Path, expected: Fingerprint | None = None) -> None:
        self.path = path
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise access_error(path, error) from None
        try:
            os.set_blocking(self.fd, True)
            self.fingerprint = self._current_fingerprint()
            if expected not in (None, self.fingerprint):
                raise self._changed()
        except BaseException:
            os.close(self.fd)
            raise

    def __enter__(self) -> "OpenFile":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None and self._current_fingerprint() != self.fingerprint:
                raise self._changed()
        finally:
            os.close(self.fd)

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into([buffer], offset, size)
        return bytes(buffer)

    def read_into(self, buffers: Sequence[Any], offset: int, size: int) -> None:
        """Fill flat byte buffers, `size` bytes in all, however few bytes each call returns."""
        while size:
            try:
                count = os.preadv(self.fd, buffers, offset)
            except OSError as error:
                raise access_error(self.path, error) from None
            if not count:
                raise CheckpointError(self.path, f"the file was cut short at byte {offset:,}", COPY_AGAIN)
            offset += count
            size -= count
            if size:
                buffers = _after(buffers, count)

    def _current_fingerprint(self) -> Fingerprint:
        try:
            status = os.fstat(self.fd)
        except OSError as error:
            raise access_error(self.path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(self.path, "it is not a regular file", COPY_AGAIN)
        return Fingerprint(status.st_size, status.st_mtime_ns, status.st_ino)

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            self.path, "the file changed while it was being loaded", "Wait for its writer to finish"
        )


def _after(buffers: Sequence[Any], count: int) -> list[Any]:
    filled = 0
    while count >= len(buffers[filled]):
        count -= len(buffers[filled])
        filled += 1
    return [memoryview(buffers[filled])[count:], *buffers[filled + 1 :]]


def access_error(path: Path, error: OSError) -> CheckpointError:
    if error.errno in (errno.ENOENT, errno.ELOOP) and os.path.islink(path):
        return CheckpointError(
            path,
            f"it is a broken link to {os.readlink(path)!r}",
            "Download the file again, or copy the folder with its links resolved (cp -L)",
        )
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        return CheckpointError(path, "the file is missing", COPY_AGAIN)
    if isinstance(error, PermissionError):
        return UnavailableError(path, "permission to read it is denied", "Give this user read access")
    return CheckpointError(path, f"reading failed ({error.strerror})", "Check the storage and its mount")
