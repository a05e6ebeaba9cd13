"""S3, GCS, Azure and S3-compatible stores, through obstore."""

import errno
import logging
import os
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import obstore

from paddle_ucx._util.workers import run_all
from paddle_ucx.storage.base import Status
from paddle_ucx.storage.connection import Connection, Purpose
from paddle_ucx.storage.failures import StoreError
from paddle_ucx.storage.names import UPLOAD_PREFIX
from paddle_ucx.storage.object_files import WRITE_ID, ObjectReader, ObjectWriter, status_of
from paddle_ucx.storage.store_settings import Client
from paddle_ucx.storage.urls import SERVICES, key_of, url_of

FOLDER = Status("folder", 0, 0, "")

_LARGE_PUT_BYTES = 1 << 20
_REQUEST_THREADS = 16
_log = logging.getLogger("paddle_ucx")


class ObjectStore:
    """The `Storage` of one bucket. A folder exists while it has a file."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.connection = Connection(scheme, bucket)
        self._bucket, self._is_s3 = bucket, SERVICES[scheme] == "s3"

    def can_rename(self, folder: Path) -> bool:
        return False

    def resolve(self, path: Path) -> Path:
        return url_of(path) or path

    def status(self, path: Path, follow_links: bool = True) -> Status:
        if key := key_of(path):
            with suppress(FileNotFoundError):
                return status_of(self.connection.request(path, lambda client: obstore.head(client, key)))
        # Only a listing tells a missing object from a missing bucket.
        first = self._listed(path, lambda client: next(iter(obstore.list(client, key, chunk_size=1)), None))
        if not first and key:
            raise _missing(path)
        return FOLDER

    def statuses(self, folder: Path) -> dict[str, Status]:
        """Of its files and folders, by name."""
        key = key_of(folder)
        listing = self._listed(folder, lambda client: obstore.list_with_delimiter(client, key))
        if key and not (listing["objects"] or listing["common_prefixes"]):
            raise _missing(folder)
        # Consoles and mounts mark a folder with an object under its own name.
        files = {meta["path"]: status_of(meta) for meta in listing["objects"] if meta["path"] != key}
        entries = dict.fromkeys(listing["common_prefixes"], FOLDER) | files
        return {name.rpartition("/")[2]: status for name, status in entries.items()}

    def list(self, folder: Path) -> Sequence[str]:
        return [*self.statuses(folder)]

    def open(self, path: Path, expected: Status | None = None) -> ObjectReader:
        return ObjectReader(self.connection, path, expected)

    def create(self, path: Path, size: int | None = None) -> ObjectWriter:
        return ObjectWriter(self, path, size)

    def put(self, path: Path, content: bytes) -> None:
        self.connection.request(
            path,
            lambda client: obstore.put(client, key_of(path), content, use_multipart=False),
            _purpose(content),
        )

    def put_if(self, path: Path, content: bytes, expected: Status | None) -> bool:
        key, write_id = key_of(path), secrets.token_hex(8)

        def attempt(client: Client) -> bool:
            # Looking first finds our own put whose reply was lost, and gives GCS's generation number.
            meta, writer = self._head(path)
            if writer == write_id or (meta and status_of(meta)) != expected:
                return writer == write_id
            mode = {name: meta[name] for name in ("e_tag", "version") if meta[name]} if meta else "create"
            try:
                obstore.put(client, key, content, mode=mode, attributes={WRITE_ID: write_id})  # type: ignore[arg-type]
            except (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError):
                # That may be our own earlier attempt, even one that is still under way.
                raise StoreError(
                    "the store refuses a conditional put", "Try again", 412, is_transient=True
                ) from None
            return True

        return self.connection.request(path, attempt, _purpose(content))

    def written_by(self, path: Path) -> str | None:
        """The id of the write that made the object."""
        return self.connection.retried(path, partial(self._head, path))[1]

    def delete(self, path: Path) -> None:
        self._delete([key_of(path)], path)

    def delete_folder(self, folder: Path) -> None:
        """With the incomplete uploads in it."""
        listed = self._listed(
            folder, lambda client: obstore.list(client, key_of(folder), chunk_size=1000).collect()
        )
        keys = [meta["path"] for meta in listed]
        marks = (key.rpartition(f"/{UPLOAD_PREFIX}") for key in keys)
        self.abort_uploads([f"{parent}/{name}" for parent, is_mark, name in marks if is_mark], folder)
        self._delete(keys, folder)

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
            run_all(tasks if self._is_s3 else (), _REQUEST_THREADS, "ucx-abort")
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

    def _head(self, path: Path) -> tuple[Any, str | None]:
        try:
            reply = obstore.get(self.connection.client("request"), key_of(path), options={"head": True})
        except FileNotFoundError:
            return None, None
        return reply.meta, reply.attributes.get(WRITE_ID)

    def _listed(self, folder: Path, send: Any) -> Any:
        """obstore follows the pages. No store answers 404 for a prefix that is only empty."""
        with suppress(FileNotFoundError):
            return self.connection.request(folder, send)
        raise StoreError("its bucket was not found", "Check its name and the endpoint", 404)

    def _delete(self, keys: Sequence[str], subject: Path) -> None:
        def delete(client: Client) -> None:
            obstore.delete(client, keys)

        with suppress(FileNotFoundError):
            self.connection.request(subject, delete)


def _purpose(content: bytes) -> Purpose:
    return "large put" if len(content) > _LARGE_PUT_BYTES else "request"


def _missing(path: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
