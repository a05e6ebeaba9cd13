"""A lock, so that one job at a time writes to a checkpoint, or to an output folder's `checkpoint-N`.

The holder keeps a file lock, which tells its own host at once whether it is alive. Network filesystems may
have no locks, keep them for each host apart, or keep a dead host's forever. So it also writes a heartbeat
counter into the file, which another host can watch.
"""

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from paddle_ucx._util.jsontext import Json
from paddle_ucx.errors import UnavailableError
from paddle_ucx.storage.failures import retried
from paddle_ucx.storage.names import LOCK_PREFIX, STEP_FOLDER

ALL_STEPS = "steps"  # one lock serves every checkpoint-N
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0

_ATTEMPTS = 3


class BusyError(UnavailableError):
    """The error of a save into a folder that another save is using."""


class Lock(Protocol):
    """A lock that this process holds: a `FileLock`, or in a bucket a `Lease`."""

    users: int

    def require_held(self) -> None: ...

    def release(self) -> None: ...

    def forget(self) -> None:
        """In a forked child, which must leave it to its parent."""


class FileLock:
    """A lock file that this process has made."""

    def __init__(self, path: Path, subject: Path) -> None:
        """Raises FileExistsError if it is there."""
        self.users = 0
        self._path, self._subject, self._token = path, subject, secrets.token_hex(8)
        self._holder = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="ucx-lock", daemon=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            with suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._holder["scope"] = _lock_scope(path)
            self._write(0)
            self._heartbeat.start()
        except BaseException:
            os.close(self._descriptor)
            path.unlink(missing_ok=True)
            raise

    def require_held(self) -> None:
        """A job that was suspended for long may have been taken for dead."""
        if (holder := _holder(self._path)).get("token") != self._token:
            raise busy(self._subject, holder)

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(BusyError, OSError):
            self.require_held()
            self._path.unlink()
        os.close(self._descriptor)

    def forget(self) -> None:
        os.close(self._descriptor)

    def _beat(self) -> None:
        count = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                self._write(count := count + 1)

    def _write(self, count: int) -> None:
        os.pwrite(self._descriptor, json.dumps(self._holder | {"count": count}).encode(), 0)
        os.fsync(self._descriptor)  # or other hosts would not see it


_held: dict[Path, Lock] = {}
_guard = threading.RLock()


@contextmanager
def held(
    folder: Path, wait: bool = True, acquire: Callable[[Path, Path, bool], Lock] | None = None
) -> Iterator[Lock]:
    """The lock for a checkpoint's folder, given by its real path. One process may take it several times.

    Without `wait`, a holder on another host is taken to be alive.
    """
    is_step = folder.name == ALL_STEPS or STEP_FOLDER.fullmatch(folder.name)
    path = folder.parent / (LOCK_PREFIX + (ALL_STEPS if is_step else folder.name))
    with _guard:
        if path not in _held:
            _held[path] = (acquire or _acquire)(path, folder.parent if is_step else folder, wait)
        lock = _held[path]
        lock.users += 1
    try:
        yield lock
    finally:
        with _guard:
            lock.users -= 1
            if not lock.users and _held.get(path) is lock:
                _held.pop(path).release()


def _acquire(path: Path, subject: Path, wait: bool) -> Lock:
    for _ in range(_ATTEMPTS):
        with suppress(FileExistsError):
            return FileLock(path, subject)
        holder = _holder(path)
        if _is_alive(path, holder, wait):
            break
        if _holder(path) == holder:
            path.unlink(missing_ok=True)
    raise busy(subject, holder)


def _is_alive(path: Path, holder: dict[str, Json], wait: bool) -> bool:
    if not holder or holder.get("scope") == _lock_scope(path):
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        except OSError:
            pass  # this mount has no locks
    deadline = time.monotonic() + SILENCE_SECONDS
    while wait and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if (now := _holder(path)) != holder:
            return bool(now)
    return not wait


def _holder(path: Path) -> dict[str, Json]:
    try:
        return dict(json.loads(retried(path.read_bytes)))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def _lock_scope(path: Path) -> str:
    """Within one mount of one running kernel, file locks can be trusted."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {path.parent.stat().st_dev}"


def busy(subject: Path, holder: dict[str, Json]) -> BusyError:
    who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
    return BusyError(
        subject, f"another job is saving there{who}", "Stop that job, or give this one a folder of its own"
    )


def _forget_in_child() -> None:
    """A data loader's worker would keep the lock after its parent has died."""
    global _guard
    _guard = threading.RLock()
    while _held:
        _held.popitem()[1].forget()


os.register_at_fork(after_in_child=_forget_in_child)
