"""An object as a file: ranged reads, and a write in parts."""

import errno
import secrets
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import obstore

from paddle_ucx.storage.base import Status, WritableBuffer
from paddle_ucx.storage.connection import Connection
from paddle_ucx.storage.failures import StoreError
from paddle_ucx.storage.in_order import InOrderWriter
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

# The request that opens a file brings its start: most headers, and all of a small file.
_START_BYTES = 64 << 10
_STREAMED_BYTES = 256 << 10
_WRITE_BYTES = 4 << 20
_UNKNOWN_SIZE_PART_BYTES = 64 << 20
_IN_FLIGHT_BYTES = 8 * PART_BYTES


def status_of(meta: "ObjectMeta") -> Status:
    """A listing gives finer times than a request for the object, and Azure's has no quotes."""
    seconds = int(meta["last_modified"].timestamp())
    return Status("file", meta["size"], seconds * 10**9, (meta["e_tag"] or "").strip('"'))


class Start(NamedTuple):
    """An object's status, and its first bytes if they have been read."""

    status: Status
    content: memoryview = memoryview(b"")


def read_start(connection: Connection, path: Path) -> Start:
    def get(client: Client) -> Start:
        reply = obstore.get(client, key_of(path), options={"range": (0, _START_BYTES)})
        return Start(status_of(reply.meta), memoryview(reply.bytes()))

    try:
        return connection.request(path, get)
    except StoreError as error:
        if error.status not in (200, 416):  # an empty object has no range
            raise
    return Start(status_of(connection.request(path, lambda client: obstore.head(client, key_of(path)))))


class ObjectReader:
    """A `FileReader`. Each reply shows whether the object is still the same, so nothing else is asked."""

    def __init__(self, connection: Connection, path: Path, start: Start) -> None:
        self._connection, self._path, self._key = connection, path, key_of(path)
        self._status, self._start = start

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


def _scatter(chunks: Iterable[bytes | memoryview], views: list[memoryview]) -> int:
    """By NumPy, which releases the GIL for the copies."""
    targets = (np.frombuffer(view, np.uint8) for view in views if view)
    target, count = np.frombuffer(b"", np.uint8), 0
    for chunk in chunks:
        rest = np.frombuffer(chunk, np.uint8)
        count += len(rest)
        while len(rest):
            target = target if len(target) else next(targets)
            size = min(len(rest), len(target))
            target[:size] = rest[:size]
            rest, target = rest[size:], target[size:]
    return count


def part_bytes(size: int | None) -> int:
    """S3 takes 10,000 parts, and some stores want them all of one size."""
    if size is None:
        return _UNKNOWN_SIZE_PART_BYTES
    return max(PART_BYTES, -(-size // (MAX_PARTS << 20)) << 20)


class ObjectWriter(InOrderWriter):
    """A small file is one put, and a large one a multipart upload."""

    def __init__(self, store: "ObjectStore", path: Path, size: int | None) -> None:
        super().__init__()
        self._store, self._path, self._part_bytes = store, path, part_bytes(size)
        self._mark, self._write_id = path.with_name(UPLOAD_PREFIX + path.name), secrets.token_hex(8)
        self._small = bytearray()  # the content, until it is too large for one put
        self._upload: obstore.WritableFile | None = None
        self._is_marked = False

    def close(self) -> None:
        super().close()
        self._upload = None  # which cancels the parts in flight
        if self._is_marked:
            with suppress(OSError):  # the mark stays for a later save
                self._store.abort_uploads([key_of(self._path)], self._path)
                self._store.delete(self._mark)

    def _append(self, view: memoryview) -> None:
        if self._offset > MAX_PARTS * self._part_bytes:
            raise OSError(errno.EFBIG, f"the file is larger than {MAX_PARTS:,} parts")
        # obstore waits for the parts in flight only between calls. It keeps what it is given without a
        # copy, and the caller may reuse its buffer.
        for piece in (view[start : start + _WRITE_BYTES] for start in range(0, len(view), _WRITE_BYTES)):
            if self._upload:
                self._store.connection.once(self._path, partial(self._upload.write, bytes(piece)))
                continue
            self._small += piece
            if len(self._small) > self._part_bytes:
                self._begin_upload()

    def _complete(self) -> None:
        if self._upload is None:
            self._store.put(self._path, self._small)
            self._small = bytearray()
            return
        try:
            self._store.connection.once(self._path, self._upload.close)
        except OSError:
            # If the reply was lost, the retry finds no such upload.
            if self._store.written_by(self._path) != self._write_id:
                raise
        self._upload, self._is_marked = None, False
        self._store.delete(self._mark)

    def _begin_upload(self) -> None:
        def begin(client: Client) -> "obstore.WritableFile":
            upload = obstore.open_writer(
                client,
                key_of(self._path),
                attributes={WRITE_ID: self._write_id},
                buffer_size=self._part_bytes,
                max_concurrency=max(2, _IN_FLIGHT_BYTES // self._part_bytes),
            )
            upload.write(self._small)
            return upload

        # No listing of objects shows an upload, and MinIO lists uploads only by their exact key.
        self._is_marked = True
        self._store.put(self._mark, b"")
        self._upload, self._small = (
            self._store.connection.request(self._path, begin, "multipart"),
            bytearray(),
        )
