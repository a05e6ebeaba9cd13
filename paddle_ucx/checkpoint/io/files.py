"""Reading a checkpoint's files, checked against their checksums and against changes during the read."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage import Status
from paddle_ucx.storage.base import ByteArray, WritableBuffer, skip_bytes
from paddle_ucx.storage.failures import ALTERED, COPY_AGAIN, StoreError, read_error
from paddle_ucx.storage.operations import open_file, reading


class OpenFile:
    """A regular file, open for ranged reads. With checksums, every byte that is read is checked."""

    def __init__(self, path: Path, expected: Status | None = None, listed: Checksums | None = None) -> None:
        """`expected` is the file's `fingerprint` when it was opened before."""
        self.path = path
        self._listed: Checksums | None = None
        self._cached_number = -1
        self._chunks = [memoryview(b""), memoryview(b"")]  # the cached one, and a spare
        self._open = partial(open_file, path)
        self._reader = reading(path, partial(self._open, expected))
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
        if self._listed and self._listed.head and offset + size <= int(self._listed.head.partition(":")[0]):
            return self._head[offset : offset + size]
        buffer = bytearray(size)
        self.read_into([buffer], offset, size)
        return bytes(buffer)

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int, size: int) -> None:
        """Fill flat byte buffers, `size` bytes in all."""
        if (listed := self._listed) is None:
            self._fill(buffers, offset, size)
            return
        if offset + size > listed.size:
            raise CheckpointError(self.path, f"the file was cut short at byte {listed.size:,}", COPY_AGAIN)
        # A chunk of which only a part is wanted, at either end, comes in the same call as the others.
        runs, partial_runs, cached = [], [], self._cached_number
        for start, views in checksums.by_chunk(buffers, offset):
            number, position = divmod(start, CHUNK_BYTES)
            if sum(map(len, views)) == (length := _length(start, listed)):
                runs.append((start, views))
                continue
            if number != cached or start != offset:
                self._cached_number, cached = -1, number
                self._chunks.reverse()
                if len(self._chunks[0]) != length:
                    self._chunks[0] = memoryview(bytearray(length))
                runs.append((start - position, [self._chunks[0]]))
            partial_runs.append((views, self._chunks[0][position:]))
        if runs:
            self._read_chunks(runs, listed)
        self._cached_number = cached  # the next read usually needs the rest
        for views, rest in partial_runs:
            for view in views:
                view[:], rest = rest[: len(view)], rest[len(view) :]

    def mapped(self, offset: int, size: int) -> AbstractContextManager["ByteArray | None"]:
        """The range as it lies in the page cache, if it does.

        Not with checksums: they cover the gaps too, and then a copy costs less than the page faults.
        """
        return nullcontext() if self._listed else self._reader.mapped(offset, size)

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

    def _read_chunks(self, runs: list[tuple[int, list[memoryview]]], listed: Checksums) -> None:
        buffers = [view for _, views in runs for view in views]
        self._fill(buffers, runs[0][0], sum(map(len, buffers)))
        for start, views in runs:
            if checksums.digest(views) != listed.of_chunk(start // CHUNK_BYTES):
                raise mismatch(self.path, start // CHUNK_BYTES)

    @cached_property
    def _head(self) -> bytes:
        """A header has a checksum of its own, so that it is read without the rest of its chunk."""
        assert self._listed
        assert self._listed.head
        size, _, expected = self._listed.head.partition(":")
        buffer = bytearray(min(int(size), self._listed.size))
        self._fill([buffer], 0, len(buffer))
        if checksums.digest([buffer]) != expected:
            raise mismatch(self.path, 0)
        return bytes(buffer)

    def _fill(self, buffers: Sequence[WritableBuffer], offset: int, size: int) -> None:
        while size:
            try:
                count = self._reader.read_into(buffers, offset)
            except StoreError as error:
                raise read_error(self.path, error) from None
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


def _length(offset: int, listed: Checksums) -> int:
    """Of the chunk in which that byte lies."""
    return min(CHUNK_BYTES, listed.size - offset + offset % CHUNK_BYTES)


def mismatch(path: Path, chunk: int) -> CheckpointError:
    cause = f"the file is damaged: the chunk from byte {chunk * CHUNK_BYTES:,} does not match its checksum"
    return CheckpointError(path, cause, ALTERED)


def is_inside(name: str) -> bool:
    """Judged by the name alone: in a hub cache every file is a link that leaves the folder."""
    relative = PurePosixPath(name)
    return not relative.is_absolute() and ".." not in relative.parts
