"""Opening and reading a checkpoint's files, with errors that say what went wrong."""

import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from paddle_ucx import disk
from paddle_ucx.checkpoint import checksums
from paddle_ucx.checkpoint.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.errors import CheckpointError, UnavailableError

COPY_AGAIN = "Copy or download the file again, or use an earlier checkpoint"
MAX_BUFFERS = 1024  # IOV_MAX

ALTERED = f"{COPY_AGAIN}. If you changed it on purpose, run `paddle-ucx accept` on its folder"


class Fingerprint(NamedTuple):
    size: int
    modified_ns: int
    inode: int


class OpenFile:
    """A regular file, open for positional reads. With checksums, every byte that is read is checked."""

    def __init__(
        self, path: Path, expected: Fingerprint | None = None, listed: Checksums | None = None
    ) -> None:
        self.path = path
        self._listed: Checksums | None = None
        self._kept_number, self._kept_chunk = -1, bytearray()
        try:
            self.fd = disk.retried(self._open)
        except OSError as error:
            raise access_error(path, error) from None
        try:
            self.fingerprint = self._current_fingerprint()
            if expected not in (None, self.fingerprint):
                raise self._changed()
            if listed:
                self.expect(listed)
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
        """Fill flat byte buffers, `size` bytes in all."""
        self._fill(buffers, offset, size)
        self.check(buffers, offset)

    def expect(self, listed: Checksums) -> None:
        size = self.fingerprint.size
        if size != listed.size:
            cause = "is truncated" if size < listed.size else "has grown"
            raise CheckpointError(
                self.path,
                f"the file {cause}: it has {size:,} bytes, and {listed.size:,} were saved",
                ALTERED,
            )
        self._listed = listed

    def check(self, buffers: Sequence[Any], offset: int) -> None:
        """Hold the bytes that came from `offset` against the checksums, if there are any."""
        if self._listed is None:
            return
        for start, views in checksums.by_chunk(buffers, offset):
            number, within = divmod(start, CHUNK_BYTES)
            length = min(CHUNK_BYTES, self._listed.size - number * CHUNK_BYTES)
            if sum(map(len, views)) == length:
                intact = checksums.digest(views) == self._listed.of_chunk(number)
            else:
                intact = self._keep(number, length, self._listed).startswith(b"".join(views), within)
            if not intact:
                raise mismatch(self.path, number)

    def _keep(self, number: int, length: int, listed: Checksums) -> bytearray:
        """A chunk that a read covers in part. It is kept, since the next read mostly needs it too."""
        if number != self._kept_number:
            self._kept_number = -1
            if len(self._kept_chunk) != length:
                self._kept_chunk = bytearray(length)
            self._fill([self._kept_chunk], number * CHUNK_BYTES, length)
            if checksums.digest([self._kept_chunk]) != listed.of_chunk(number):
                raise mismatch(self.path, number)
            self._kept_number = number
        return self._kept_chunk

    def _fill(self, buffers: Sequence[Any], offset: int, size: int) -> None:
        while size:
            try:
                count = os.preadv(self.fd, buffers, offset)
            except OSError:
                count = self._read_again(buffers, offset)
            if not count:
                raise CheckpointError(self.path, f"the file was cut short at byte {offset:,}", COPY_AGAIN)
            offset += count
            size -= count
            if size:
                buffers = after(buffers, count)

    def _open(self) -> int:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return descriptor

    def _read_again(self, buffers: Sequence[Any], offset: int) -> int:
        def attempt() -> int:
            # A stale NFS handle never recovers.
            stale, self.fd = self.fd, self._open()
            os.close(stale)
            if self._current_fingerprint() != self.fingerprint:
                raise self._changed()
            return os.preadv(self.fd, buffers, offset)

        try:
            return disk.retried(attempt)
        except OSError as error:
            raise access_error(self.path, error) from None

    def _current_fingerprint(self) -> Fingerprint:
        try:
            status = disk.retried(lambda: os.fstat(self.fd))
        except OSError as error:
            raise access_error(self.path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(self.path, "it is not a regular file", COPY_AGAIN)
        return Fingerprint(status.st_size, status.st_mtime_ns, status.st_ino)

    def _changed(self) -> CheckpointError:
        return UnavailableError(
            self.path, "the file changed while it was being loaded", "Wait for its writer to finish"
        )


def mismatch(path: Path, chunk: int) -> CheckpointError:
    cause = f"the file is damaged: the chunk from byte {chunk * CHUNK_BYTES:,} does not match its checksum"
    return CheckpointError(path, cause, ALTERED)


def is_inside(name: str) -> bool:
    """Judged by the name alone: in a hub cache every shard is a link that leaves the folder."""
    relative = PurePosixPath(name)
    return not relative.is_absolute() and ".." not in relative.parts


def after(buffers: Sequence[Any], count: int) -> list[Any]:
    """What is left of the buffers when a call has moved only `count` bytes."""
    filled = 0
    while count >= len(buffers[filled]):
        count -= len(buffers[filled])
        filled += 1
    return [memoryview(buffers[filled])[count:], *buffers[filled + 1 :]]


def status_of(path: Path, follow_links: bool = True) -> os.stat_result | None:
    try:
        return disk.status(path, follow_links)
    except OSError as error:
        raise access_error(path, error) from None


def exists(path: Path) -> bool:
    """A broken link counts."""
    return status_of(path, follow_links=False) is not None


def is_folder(path: Path) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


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
    kind = CheckpointError if disk.is_damage(error) else UnavailableError
    return kind(path, f"reading failed ({error.strerror})", "Check the storage and its mount, then try again")
