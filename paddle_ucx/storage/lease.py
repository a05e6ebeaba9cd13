"""The lock for an object store or a bucket's mount, which have no file locks and may lack conditional puts.

A job puts an object with a name of its own into the lock's folder, and then lists that. Of two that do so,
at least one sees the other. The holder rewrites its object as a heartbeat. A silent one is deleted.
"""

import hashlib
import logging
import os
import random
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import operations
from paddle_ucx.storage.base import Status
from paddle_ucx.storage.lock import BusyError, busy
from paddle_ucx.storage.registry import object_store_for
from paddle_ucx.storage.removal import remove_if_empty

HEARTBEAT_SECONDS = 10.0
SILENCE_SECONDS = 45.0

_ATTEMPTS = 5
_NAME = re.compile(
    r"(?P<scope>[0-9a-f]{16})\.(?P<pid>[0-9]+)\.(?P<started>[0-9]*)\.[0-9a-f]{8}\.(?P<host>.*)"
)
_log = logging.getLogger("paddle_ucx")


class Lease:
    """A lock that this process holds."""

    def __init__(self, folder: Path, subject: Path, wait: bool) -> None:
        """Raises BusyError. Without `wait`, a holder on another host is taken to be alive."""
        self.users = 0
        self._folder, self._subject, self._beats = folder, subject, 0
        host, pid = re.sub(r"[^\w.-]", "-", socket.gethostname()), os.getpid()
        self._path = folder / f"{_process_scope()}.{pid}.{_start_time(pid)}.{secrets.token_hex(4)}.{host}"
        self._released, self._is_lost = threading.Event(), False
        self._heartbeat = threading.Thread(target=self._beat, name="ucx-lock", daemon=True)
        try:
            self._acquire(wait)
            if store := object_store_for(folder):
                store.probe_conditions(self._path)
            self._heartbeat.start()
        except BaseException:
            self._withdraw()
            raise

    def require_held(self) -> None:
        """A job that was suspended or cut off for long may have been taken for dead."""
        for _ in range(_ATTEMPTS):
            if self._is_lost or self._path.name not in (holders := self._holders()):
                raise self._busy()
            if len(holders) == 1:
                return
            time.sleep(HEARTBEAT_SECONDS / 50)  # for a job that has come late to withdraw
        raise self._busy()

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        self._withdraw()

    def forget(self) -> None:
        pass

    def _acquire(self, wait: bool) -> None:
        for attempt in range(_ATTEMPTS):
            self._clear_dead(wait)
            self._write()
            if self._holders().keys() == {self._path.name}:
                return
            operations.delete(self._path)
            time.sleep(random.SystemRandom().uniform(0, 0.1 * 2**attempt))
        raise self._busy()

    def _clear_dead(self, wait: bool) -> None:
        watched, deadline = self._holders(), time.monotonic() + SILENCE_SECONDS
        for name in [name for name in watched if _is_running(name) is False]:
            operations.delete(self._folder / name)
            del watched[name]
        if watched and wait and not any(map(_is_running, watched)):
            _log.info(
                "Another host has locked %s. Waiting up to %g s to see if its job is alive.",
                self._subject,
                SILENCE_SECONDS,
            )
        # Even a live job is looked at twice: if it has only just come too, it withdraws.
        while watched and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 20)
            holders = self._holders()
            if holders and (not wait or holders != watched or any(map(_is_running, holders))):
                raise self._busy()
            watched = holders
        for name in watched:
            operations.delete(self._folder / name)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, CheckpointError):
                # Or it would bring back a lease that another job has deleted.
                if not operations.exists(self._path):
                    self._is_lost = True
                    return
                self._write()

    def _write(self) -> None:
        self._beats += 1
        operations.make_folder(self._folder)
        operations.put(self._path, str(self._beats).encode())

    def _withdraw(self) -> None:
        with suppress(OSError):
            operations.delete(self._path)
        remove_if_empty(self._folder)

    def _holders(self) -> dict[str, Status]:
        entries = operations.current_statuses(self._folder)
        return {name: status for name, status in entries.items() if _NAME.fullmatch(name)}

    def _busy(self) -> BusyError:
        other = next(filter(None, map(_NAME.fullmatch, self._holders().keys() - {self._path.name})), None)
        return busy(self._subject, dict(other.groupdict()) if other else {})


def _is_running(name: str) -> bool | None:
    """None if the holder's process cannot be seen from here."""
    holder = _NAME.fullmatch(name)
    if not holder or holder["scope"] != _process_scope():
        return None
    # What this process has failed to delete in an outage is no other job's.
    return int(holder["pid"]) != os.getpid() and _start_time(int(holder["pid"])) == holder["started"]


def _process_scope() -> str:
    """The same for processes that see each other: one user's, in one namespace of one running kernel."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}".encode()).hexdigest()[
        :16
    ]


def _start_time(pid: int) -> str:
    """Tells a process from a later one with its id. Empty if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if state == b"Z" else fields[18].decode()
