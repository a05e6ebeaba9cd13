"""Counters and texts that the processes of one host share, as files under TMPDIR."""

import fcntl
import os
import select
import time
from contextlib import suppress
from pathlib import Path

from paddle_ucx.storage import scratch

_KEPT_SECONDS = 24 * 3600


class HostBoard:
    """The calls of a store, for processes that have none yet. They raise OSError."""

    def __init__(self, name: str) -> None:
        self._folder = scratch.folder("boards") / name
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            for other in self._folder.parent.iterdir():
                with suppress(FileNotFoundError):
                    if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                        scratch.remove(other)

    def add(self, key: str, amount: int) -> int:
        with open(os.open(self._path(key), os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            count = int.from_bytes(file.read(), "little") + amount
            os.pwrite(file.fileno(), count.to_bytes(8, "little"), 0)
        return count

    def set(self, key: str, text: str) -> None:
        draft = self._path(f"{key}/{os.urandom(8).hex()}")
        draft.write_text(text)
        draft.replace(self._path(key))
        with suppress(OSError):  # nobody waits
            os.close(os.open(self._path(f"{key}/pipe"), os.O_WRONLY | os.O_NONBLOCK))

    def get(self, key: str, seconds: float) -> str | None:
        """All readers of a named pipe wake up when its writer closes it."""
        path, pipe = self._path(key), self._path(f"{key}/pipe")
        with suppress(FileExistsError):
            os.mkfifo(pipe, 0o600)
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
            if not path.exists():
                poller = select.poll()
                poller.register(reader, select.POLLHUP)
                poller.poll(1000 * seconds)
        return path.read_text() if path.exists() else None

    def _path(self, key: str) -> Path:
        return self._folder / key.replace("/", ".")
