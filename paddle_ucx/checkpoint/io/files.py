"""Reading a checkpoint's files, checked against their checksums and against changes during the read."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path, PurePosixPath

from paddle_ucx import storage
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage import Status
from paddle_ucx.storage.base import Buffer, ByteArray, WritableBuffer, skip_bytes
from paddle_ucx.storage.failures import ALTERED, COPY_AGAIN
from paddle_ucx.storage.operations import reading


class OpenFile:
    """A regular file, open for ranged reads. With checksums, every byte that is read is checked."""

    def __init__(self, path: Path, expected: Status | None = None, listed: Checksums | None = None) -> None:
        """`expected` is the file's `fingerprint` when it was opened before."""
        self.path = path
        self._listed: Checksums | None = None
        self._cached_number, self._cached_chunk = -1, bytearray()
        self._open = partial(storage.storage_for(path).open, path)
        self._reader = reading(path, self._open)
        try:
            self.fingerprint = self._current_status()
            if expected not in (None, self.fingerprint):
                raise self._changed()
            if listed:
                self.expect(listed)
        except BaseException:
            self._reader.close()
            raise

    def __enter__(self) -> "OpenFile":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None and self._current_status() != self.fingerprint:
                raise self._changed()
        finally:
            self._reader.close()

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into([buffer], offset, size)
        return bytes(buffer)

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int, size: int) -> None:
        """Fill flat byte buffers, `size` bytes in all."""
        self._fill(buffers, offset, size)
        self.check(buffers, offset)

    def mapped(self, offset: int, size: int) -> AbstractContextManager["ByteArray | None"]:
        """The range as it lies in the page cache, if it does. The caller must `check` it."""
        return self._reader.mapped(offset, size)

    def drop_cache(self) -> None:
        self._reader.drop_cache()

    def expect(self, listed: Checksums) -> None:
        """Check the size now, and all later reads."""
        size = self.fingerprint.size
        if size != listed.size:
            cause = "is truncated" if size < listed.size else "has grown"
            raise CheckpointError(
                self.path,
                f"the file {cause}: it has {size:,} bytes, and {listed.size:,} were saved",
                ALTERED,
            )
        self._listed = listed

    def check(self, buffers: Sequence[Buffer], offset: int) -> None:
        """Compare the bytes that came from `offset` with the checksums, if there are any."""
        if self._listed is None:
            return
        for start, views in checksums.by_chunk(buffers, offset):
            number, within = divmod(start, CHUNK_BYTES)
            length = min(CHUNK_BYTES, self._listed.size - number * CHUNK_BYTES)
            if sum(map(len, views)) == length:
                intact = checksums.digest(views) == self._listed.of_chunk(number)
            else:
                intact = self._full_chunk(number, length, self._listed).startswith(b"".join(views), within)
            if not intact:
                raise mismatch(self.path, number)

    def _full_chunk(self, number: int, length: int, listed: Checksums) -> bytearray:
        """A chunk that a read covers in part. It is cached, since the next read usually needs it too."""
        if number != self._cached_number:
            self._cached_number = -1
            if len(self._cached_chunk) != length:
                self._cached_chunk = bytearray(length)
            self._fill([self._cached_chunk], number * CHUNK_BYTES, length)
            if checksums.digest([self._cached_chunk]) != listed.of_chunk(number):
                raise mismatch(self.path, number)
            self._cached_number = number
        return self._cached_chunk

    def _fill(self, buffers: Sequence[WritableBuffer], offset: int, size: int) -> None:
        while size:
            try:
                count = self._reader.read_into(buffers, offset)
            except OSError:
                count = reading(self.path, partial(self._reopen_and_read, buffers, offset))
            if not count:
                raise CheckpointError(self.path, f"the file was cut short at byte {offset:,}", COPY_AGAIN)
            offset += count
            size -= count
            if size:
                buffers = skip_bytes(buffers, count)

    def _reopen_and_read(self, buffers: Sequence[WritableBuffer], offset: int) -> int:
        # A stale NFS handle never recovers.
        stale, self._reader = self._reader, self._open()
        stale.close()
        if self._current_status() != self.fingerprint:
            raise self._changed()
        return self._reader.read_into(buffers, offset)

    def _current_status(self) -> Status:
        status = reading(self.path, self._reader.status)
        if status.kind != "file":
            raise CheckpointError(self.path, "it is not a regular file", COPY_AGAIN)
        return status

    def _changed(self) -> CheckpointError:
        return UnavailableError(
            self.path, "the file changed while it was being loaded", "Wait for its writer to finish"
        )


def mismatch(path: Path, chunk: int) -> CheckpointError:
    cause = f"the file is damaged: the chunk from byte {chunk * CHUNK_BYTES:,} does not match its checksum"
    return CheckpointError(path, cause, ALTERED)


def is_inside(name: str) -> bool:
    """Judged by the name alone: in a hub cache every file is a link that leaves the folder."""
    relative = PurePosixPath(name)
    return not relative.is_absolute() and ".." not in relative.parts
