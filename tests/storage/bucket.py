"""A `Storage` that behaves like an object store, and that several processes can share."""

import errno
import fcntl
import os
import secrets
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock
from urllib.parse import quote, unquote

from paddle_ucx import storage
from paddle_ucx.storage import Status


class Bucket:
    """Flat keys, with no renames, links, locks or empty folders. Each object is a file in `objects`."""

    def __init__(self, prefix, objects):
        self.prefix, self.objects = prefix, objects
        (objects / "uploads").mkdir(parents=True, exist_ok=True)

    def keys(self, folder=None):
        """Of all objects at any depth in the folder."""
        start = f"{self._key(folder or self.prefix)}/"
        keys = map(unquote, os.listdir(self.objects))
        return sorted(key.removeprefix(start) for key in keys if key.startswith(start))

    def file_of(self, path):
        """Where the object's bytes really are."""
        return self.objects / quote(self._key(path), safe="")

    def can_rename(self, folder):
        return False

    def resolve(self, path):
        return Path(os.path.abspath(path))

    def status(self, path, follow_links=True):
        if self.file_of(path).exists():
            return _status(self.file_of(path).stat())
        self.list(path)
        return Status("folder", 0, 0, "")

    def list(self, folder):
        if not (keys := self.keys(folder)) and folder != self.prefix:
            raise FileNotFoundError(errno.ENOENT, "no such key", str(folder))
        return list({key.partition("/")[0] for key in keys})

    def open(self, path):
        return _Download(self.file_of(path))

    def create(self, path):
        return _Upload(self.objects / "uploads" / secrets.token_hex(8), self.file_of(path))

    def put(self, path, content):
        upload = self.create(path)
        upload.write([content], 0)
        upload.finish()
        upload.close()

    def put_if(self, path, content, expected):
        with (self.objects / "server").open("a") as server:
            fcntl.flock(server, fcntl.LOCK_EX)
            if (self.status(path) if self.file_of(path).exists() else None) != expected:
                return False
            self.put(path, content)
        return True

    def delete(self, path):
        self.file_of(path).unlink(missing_ok=True)

    def delete_folder(self, folder):
        for key in self.keys(folder):
            self.delete(folder / key)

    def make_folder(self, folder):
        pass

    sync = sync_folder = make_folder

    def _key(self, path):
        return "key" + os.path.abspath(path).removeprefix(str(self.prefix))


class _Download:
    def __init__(self, file):
        self._file = file.open("rb")

    def status(self):
        return _status(os.fstat(self._file.fileno()))

    def read_into(self, buffers, offset):
        return os.preadv(self._file.fileno(), buffers[:100], offset)

    def mapped(self, offset, size):
        return nullcontext()

    def drop_cache(self):
        pass

    def close(self):
        self._file.close()


class _Upload:
    """An object that nobody sees until it is finished."""

    def __init__(self, parts, target):
        self._parts, self._target, self._file = parts, target, parts.open("xb")

    def write(self, buffers, offset):
        os.pwrite(self._file.fileno(), b"".join(buffers), offset)

    def finish(self):
        self._parts.replace(self._target)

    def close(self):
        self._file.close()


def _status(result):
    return Status("file", result.st_size, result.st_mtime_ns, f"etag-{result.st_ino}")


@contextmanager
def mounted(folder):
    """A bucket at `folder / "bucket"`. Asking the operating system for a path in it fails the test."""
    bucket, direct_calls = Bucket(folder / "bucket", folder / "objects"), []

    def guarded(call):
        def attempt(path=".", *arguments, **named):
            if not isinstance(path, int) and Path(os.fsdecode(path)).is_relative_to(bucket.prefix):
                direct_calls.append(f"{call.__name__}({path})")
                raise AssertionError(f"{direct_calls[-1]} goes around the storage")
            return call(path, *arguments, **named)

        return attempt

    with ExitStack() as stack:
        for name in "access", "listdir", "lstat", "mkdir", "open", "scandir", "stat", "unlink":
            stack.enter_context(mock.patch.object(os, name, guarded(getattr(os, name))))
        storage.register(bucket.prefix, bucket)
        stack.callback(storage.unregister, bucket.prefix)
        yield bucket
    assert not direct_calls
    assert not bucket.prefix.exists()
