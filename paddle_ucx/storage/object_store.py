"""S3, GCS, Azure and S3-compatible stores, through obstore."""

import errno
import logging
import os
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import obstore

from paddle_ucx._util.workers import run_all
from paddle_ucx.storage.base import Status
from paddle_ucx.storage.connection import Connection, Purpose
from paddle_ucx.storage.failures import Result, StoreError
from paddle_ucx.storage.listings import REQUEST_THREADS, Listings
from paddle_ucx.storage.names import MANIFEST, UPLOAD_PREFIX
from paddle_ucx.storage.object_files import WRITE_ID, ObjectReader, ObjectWriter, Start, read_start, status_of
from paddle_ucx.storage.store_settings import Client
from paddle_ucx.storage.urls import SERVICES, key_of, url_of

FOLDER = Status("folder", 0, 0, "")

_LARGE_PUT_BYTES = 1 << 20
_log = logging.getLogger("paddle_ucx")


class ObjectStore:
    """The `Storage` of one bucket. A folder exists while it has a file."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.connection = Connection(scheme, bucket)
        self._bucket, self._is_s3 = bucket, SERVICES[scheme] == "s3"
        self.has_conditions: bool | None = None  # None until it is probed
        self._thread = threading.local()
        self._read_start = partial(read_start, self.connection)

    def can_rename(self, folder: Path) -> bool:
        return False

    def resolve(self, path: Path) -> Path:
        return url_of(path) or path

    @contextmanager
    def caching(self, folder: Path) -> Iterator[None]:
        """Within the block, this thread lists each folder below this one once, until it changes something."""
        outer = self._listings
        listings = self._thread.listings = outer or Listings(self.current_statuses, self._read_start)
        listings.roots.append(self.resolve(folder))
        try:
            yield
        finally:
            listings.roots.pop()
            self._thread.listings = outer

    def status(self, path: Path, follow_links: bool = True) -> Status:
        key, listings = key_of(path), self._listings
        if key and listings and listings.covers(path.parent):
            if status := self.statuses(path.parent).get(path.name):
                return status
            raise _missing(path)
        if listings and listings.covers(path) and listings.statuses(path) is not None:
            return FOLDER
        if key:
            with suppress(FileNotFoundError):
                status = status_of(self.connection.request(path, lambda client: obstore.head(client, key)))
                # Azure's hierarchical namespace gives a folder as an empty file.
                is_folder = not (status.size or self._is_s3) and self.current_statuses(path)
                return FOLDER if is_folder else status
        # Only a listing tells a missing object from a missing bucket.
        has_files = not (listings and listings.covers(path)) and self._listed(
            path, lambda client: next(iter(obstore.list(client, key, chunk_size=1)), None)
        )
        if key and not has_files:
            raise _missing(path)
        return FOLDER

    def statuses(self, folder: Path) -> dict[str, Status]:
        """Of its files and folders, by name."""
        listings = self._listings
        entries = (
            listings.statuses(folder)
            if listings and listings.covers(folder)
            else self.current_statuses(folder)
        )
        if entries is None:
            raise _missing(folder)
        return entries

    def current_statuses(self, folder: Path) -> dict[str, Status] | None:
        """Never from the cache. None if there is no such folder."""
        key = key_of(folder)
        listing = self._listed(folder, lambda client: obstore.list_with_delimiter(client, key))
        if key and not (listing["objects"] or listing["common_prefixes"]):
            return None
        # Consoles and mounts mark a folder with an object under its own name.
        files = {meta["path"]: status_of(meta) for meta in listing["objects"] if meta["path"] != key}
        entries = dict.fromkeys(listing["common_prefixes"], FOLDER) | files
        return {name.rpartition("/")[2]: status for name, status in entries.items()}

    def list(self, folder: Path) -> Sequence[str]:
        return [*self.statuses(folder)]

    def open(self, path: Path, expected: Status | None = None) -> ObjectReader:
        """With `expected`, it costs no request."""
        listings = self._listings
        if expected:
            start = Start(expected)
        elif path.name == MANIFEST and listings and listings.covers(path):
            start = listings.start_of_manifest(path)
        else:
            start = self._read_start(path)
        return ObjectReader(self.connection, path, start)

    def create(self, path: Path, size: int | None = None) -> ObjectWriter:
        return ObjectWriter(self, path, size)

    def put(self, path: Path, content: bytes | bytearray) -> None:
        self._change(path, partial(_put, key=key_of(path), content=content), _purpose(content))

    def put_if(self, path: Path, content: bytes, expected: Status | None) -> bool:
        """Unless the store `has_conditions`, this is safe only under a lease."""
        key, write_id = key_of(path), secrets.token_hex(8)

        def attempt(client: Client) -> bool:
            # Looking first finds our own put whose reply was lost, and gives GCS's generation number.
            meta, writer = self._head(path)
            if writer == write_id or (meta and status_of(meta)) != expected:
                return writer == write_id
            mode = {name: meta[name] for name in ("e_tag", "version") if meta[name]} if meta else "create"
            if _put(client, key, content, None if self.has_conditions is False else mode, write_id):
                return True
            # The refusal may be due to our own earlier attempt, even one that is still under way.
            raise StoreError("the store refuses a conditional put", "Try again", 412, is_transient=True)

        return self._change(path, attempt, _purpose(content))

    def probe_conditions(self, existing: Path) -> None:
        """Find out once whether conditional puts work, by two over that object that must both fail."""

        def is_refused(mode: object) -> bool:
            try:
                return not self._change(existing, partial(_put, key=key_of(existing), content=b"", mode=mode))
            except StoreError as error:
                if error.status not in (400, 405, 501):
                    raise
                return False

        if self.has_conditions is None:
            self.has_conditions = is_refused("create") and is_refused(
                {"e_tag": f'"{"0" * 32}"', "version": "1"}
            )
            if not self.has_conditions:
                _log.warning(
                    "%s has no conditional puts, so only the lock keeps two jobs apart there.",
                    existing.parents[-1],
                )

    def copy(self, source: Path, target: Path) -> None:
        """Within the store, which copies at most 5 GB in one request."""
        self._change(target, lambda client: obstore.copy(client, key_of(source), key_of(target)), "bulk")

    def written_by(self, path: Path) -> str | None:
        """The id of the write that made the object."""
        return self.connection.retried(path, partial(self._head, path))[1]

    def delete(self, path: Path) -> None:
        self._delete(key_of(path), path)

    def delete_folder(self, folder: Path, but: str | None = None) -> None:
        """With the incomplete uploads in it, `but` for the file of that name."""
        listed = self._listed(
            folder, lambda client: obstore.list(client, key_of(folder), chunk_size=1000).collect()
        )
        spared = but and key_of(folder / but)
        keys = [meta["path"] for meta in listed if meta["path"] != spared]
        marks = (key.rpartition(f"/{UPLOAD_PREFIX}") for key in keys)
        self.abort_uploads([f"{parent}/{name}" for parent, is_mark, name in marks if is_mark], folder)
        self._delete_all(keys, folder)

    def abort_uploads(self, keys: Collection[str], subject: Path) -> None:
        """On S3. obstore has no call for it, and Azure drops unused blocks by itself."""

        def abort(key: str) -> None:
            client = self.connection.botocore_client()
            for upload in client.list_multipart_uploads(Bucket=self._bucket, Prefix=key).get("Uploads", ()):
                if upload["Key"] == key:
                    with suppress(client.exceptions.NoSuchUpload):
                        client.abort_multipart_upload(
                            Bucket=self._bucket, Key=key, UploadId=upload["UploadId"]
                        )

        tasks = (partial(self.connection.retried, subject, partial(abort, key)) for key in keys)
        try:
            run_all(tasks if self._is_s3 else (), REQUEST_THREADS, "ucx-abort")
        except StoreError as error:
            if error.is_transient:
                raise
            _log.warning("The incomplete uploads in %s stay: %s.", subject, error.cause)

    def make_folder(self, folder: Path) -> None:
        pass

    def sync(self, path: Path) -> None:
        pass

    def sync_folder(self, folder: Path) -> None:
        pass

    @property
    def _listings(self) -> Listings | None:
        return getattr(self._thread, "listings", None)

    def _change(self, path: Path, send: Callable[[Client], Result], purpose: Purpose = "request") -> Result:
        if listings := self._listings:
            listings.clear()
        return self.connection.request(path, send, purpose)

    def _head(self, path: Path) -> tuple[Any, str | None]:
        try:
            reply = obstore.get(self.connection.client("request"), key_of(path), options={"head": True})
        except FileNotFoundError:
            return None, None
        return reply.meta, reply.attributes.get(WRITE_ID)

    def _listed(self, folder: Path, send: Callable[[Client], Result]) -> Result:
        """obstore follows the pages. No store answers 404 for a prefix that is only empty."""
        with suppress(FileNotFoundError):
            return self.connection.request(folder, send)
        raise StoreError("its bucket was not found", "Check its name and the endpoint", 404)

    def _delete(self, key: str, subject: Path) -> None:
        with suppress(FileNotFoundError):
            self._change(subject, lambda client: obstore.delete(client, key))

    def _delete_all(self, keys: Sequence[str], subject: Path) -> None:
        try:
            self._change(subject, lambda client: obstore.delete(client, keys), "bulk")
        except OSError as error:
            if isinstance(error, StoreError) and error.is_transient:
                raise
            # Some stores cannot delete in bulk, and others stop at a key that is gone already.
            run_all((partial(self._delete, key, subject) for key in keys), REQUEST_THREADS, "ucx-delete")


def _put(client: Client, key: str, content: bytes | bytearray, mode: Any = None, write_id: str = "") -> bool:
    """False if the condition in `mode` does not hold."""
    attributes = {WRITE_ID: write_id} if write_id else None
    try:
        obstore.put(client, key, content, mode=mode, attributes=attributes, use_multipart=False)
    except (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError):
        if mode is None:
            raise
        return False
    return True


def _purpose(content: bytes | bytearray) -> Purpose:
    return "bulk" if len(content) > _LARGE_PUT_BYTES else "request"


def _missing(path: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
