"""An object as a file: ranged reads, and a write in parts."""

import errno
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import obstore

from paddle_ucx.storage.base import Buffer, Status, WritableBuffer
from paddle_ucx.storage.connection import Connection
from paddle_ucx.storage.failures import StoreError
from paddle_ucx.storage.names import UPLOAD_PREFIX
from paddle_ucx.storage.store_settings import Client
from paddle_ucx.storage.urls import key_of

if TYPE_CHECKING:
    from obstore import ObjectMeta

    from paddle_ucx.storage.object_store import ObjectStore

# An object's metadata under this name tells our write from another's, when the store's reply was lost.
WRITE_ID = "ucxwrite"
PART_BYTES = 16 << 20
MAX_PARTS = 10_000

# The request that opens a file brings its start: a header's first checksummed chunk, or all of a small file.
_START_BYTES = 1 << 20
_STREAMED_BYTES = 256 << 10
_UNKNOWN_SIZE_PART_BYTES = 64 << 20
_PARTS_IN_FLIGHT = 4
_SPOOL_BYTES = 32 << 20


def status_of(meta: "ObjectMeta") -> Status:
    """A listing gives finer times than a request for the object, and Azure's has no quotes."""
    seconds = int(meta["last_modified"].timestamp())
    return Status("file", meta["size"], seconds * 10**9, (meta["e_tag"] or "").strip('"'))


class ObjectReader:
    """A `FileReader`. Each reply shows whether the object is still the same, so nothing else is asked."""

    def __init__(self, connection: Connection, path: Path, expected: Status | None) -> None:
        """With `expected`, opening costs no request."""
        self._connection, self._path, self._key = connection, path, key_of(path)
        self._start = memoryview(b"")
        self._status = expected or self._read_start()

    def status(self) -> Status:
        return self._status

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int) -> int:
        views = [memoryview(buffer) for buffer in buffers]  # type: ignore[arg-type]
        end = min(offset + sum(map(len, views)), self._status.size)
        if offset >= end:
            return 0
        if offset < len(self._start):
            return _scatter([self._start[offset:end]], views)

        def get(client: Client) -> int | None:
            reply = obstore.get(client, self._key, options={"range": (offset, end)})
            if status_of(reply.meta) != self._status:
                return None
            return _scatter(reply.stream(_STREAMED_BYTES), views)

        count = None
        try:
            count = self._connection.request(self._path, get)
        except StoreError as error:
            if error.status != 416:  # it has shrunk
                raise
        if count is None:
            raise OSError(errno.ESTALE, "the object has changed")
        return count

    def mapped(self, offset: int, size: int) -> AbstractContextManager[None]:
        return nullcontext()

    def drop_cache(self) -> None:
        self._start = memoryview(b"")

    def close(self) -> None:
        pass

    def _read_start(self) -> Status:
        def get(client: Client) -> Status:
            reply = obstore.get(client, self._key, options={"range": (0, _START_BYTES)})
            status, self._start = status_of(reply.meta), memoryview(reply.bytes())
            return status

        try:
            return self._connection.request(self._path, get)
        except StoreError as error:
            if error.status not in (200, 416):  # an empty object has no range
                raise
        return status_of(self._connection.request(self._path, lambda client: obstore.head(client, self._key)))


def _scatter(chunks: Iterable[bytes | memoryview], views: list[memoryview]) -> int:
    targets, target, count = iter(views), memoryview(b""), 0
    for chunk in map(memoryview, chunks):
        count += len(chunk)
        while chunk:
            while not target:
                target = next(targets)
            size = min(len(chunk), len(target))
            target[:size] = chunk[:size]
            chunk, target = chunk[size:], target[size:]
    return count


def part_bytes(size: int | None) -> int:
    """S3 takes 10,000 parts, and some stores want them all of one size."""
    if size is None:
        return _UNKNOWN_SIZE_PART_BYTES
    return max(PART_BYTES, -(-size // (MAX_PARTS << 20)) << 20)


class ObjectWriter:
    """A `FileWriter`. Parts are sent in order, and a range that comes early waits in a temporary file."""

    def __init__(self, store: "ObjectStore", path: Path, size: int | None) -> None:
        self._store, self._path, self._part_bytes = store, path, part_bytes(size)
        self._mark, self._write_id = path.with_name(UPLOAD_PREFIX + path.name), secrets.token_hex(8)
        self._lock = threading.Lock()
        self._offset = 0  # of the next byte to send
        self._small = bytearray()  # the content, until it is too large for one put
        self._upload: obstore.WritableFile | None = None
        self._is_marked = False
        self._failure: OSError | None = None
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._early: dict[int, tuple[int, int]] = {}  # by offset, the position in the spool and the size

    def write(self, buffers: Sequence[Buffer], offset: int) -> None:
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]  # type: ignore[arg-type]
        with self._lock:
            if offset != self._offset and views:
                self._early[offset] = self._spool.seek(0, 2), sum(map(len, views))
                for view in views:
                    self._spool.write(view)
                return
            for view in views:
                self._append(view)
            while self._offset in self._early:
                position, size = self._early.pop(self._offset)
                self._spool.seek(position)
                self._append(memoryview(self._spool.read(size)))
            if not self._early:
                self._spool.truncate(0)

    def finish(self) -> None:
        if self._failure:
            raise self._failure
        if self._early:
            raise OSError(errno.EINVAL, f"the bytes from {self._offset:,} were never written")
        if self._upload is None:
            self._store.put(self._path, bytes(self._small))
            self._small = bytearray()
            return
        try:
            self._send(self._upload.close)
        except OSError:
            # If the reply was lost, the retry finds no such upload.
            if self._store.written_by(self._path) != self._write_id:
                raise
        self._upload = None
        self._store.delete(self._mark)
        self._is_marked = False

    def close(self) -> None:
        self._spool.close()
        self._upload = None  # which cancels the parts in flight
        if self._is_marked:
            with suppress(OSError):  # the mark stays for a later save
                self._store.abort_uploads([key_of(self._path)], self._path)
                self._store.delete(self._mark)

    def _append(self, view: memoryview) -> None:
        self._offset += len(view)
        if self._offset > MAX_PARTS * self._part_bytes:
            raise OSError(errno.EFBIG, f"the file is larger than {MAX_PARTS:,} parts")
        if self._upload is None and self._offset <= PART_BYTES:
            self._small += view
            return
        upload = self._upload or self._begin_upload()
        self._send(lambda: upload.write(view))

    def _begin_upload(self) -> "obstore.WritableFile":
        # No listing of objects shows an upload, and MinIO lists uploads only by their exact key.
        self._is_marked = True
        self._store.put(self._mark, b"")
        connection = self._store.connection
        upload = self._upload = obstore.open_writer(
            connection.request(self._path, lambda client: client, "multipart"),
            key_of(self._path),
            attributes={WRITE_ID: self._write_id},
            buffer_size=self._part_bytes,
            max_concurrency=_PARTS_IN_FLIGHT,
        )
        self._send(lambda: upload.write(self._small))
        self._small = bytearray()
        return upload

    def _send(self, call: Callable[[], object]) -> None:
        if self._failure:
            raise self._failure
        try:
            self._store.connection.once(self._path, call)
        except OSError as error:
            self._failure = error
            raise
