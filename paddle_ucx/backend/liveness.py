"""Which ranks have ended, as rank 0 sees from their connections to the store that it serves.

A heartbeat could not tell a dead rank from one that writes to a slow disk with the GIL held, and a rank that
dies before its first call to us has sent none. Its kernel closes its connection in any case.
"""

import json
import threading
import time
from contextlib import suppress
from typing import Any

from paddle.base import core

from paddle_ucx.backend import network, ranks

PREFIX = "paddle_ucx/"
SILENT_HOST_SECONDS = 12
# A rank that has waited for a while writes its round here, and looks whether one is lost.
WAITING, LOST = "waiting", "lost"

_SCAN_SECONDS = 1.0
_DOUBT_SECONDS = 8.0
_IDLE_SCANS = 5

End = tuple[str, int]


class Monitor:
    """A thread, since rank 0 itself may be at its disk, or stuck in a collective with the dead rank."""

    def __init__(self) -> None:
        host, self._port = network.master()
        # A blocked call holds a connection, so it has its own.
        self._store = core.TCPStore(host, self._port, False, 0, 900)
        network.send_without_delay(self._port)
        self._call("add", WAITING, 0)
        self._seen = {client.other_end for client in network.clients_of(self._port)}
        self._ends: dict[int, set[End]] = {}
        self._doubted_since: float | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ucx-monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """A thread that comes back from Paddle while Python shuts down aborts the process."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        asked, idle = 0, _IDLE_SCANS
        with suppress(OSError, RuntimeError, ValueError):  # the store has gone, which every rank notices
            while not self._stopped.wait(_SCAN_SECONDS):
                asked, before = self._call("add", WAITING, 0), asked
                idle = idle + 1 if asked == before else 0
                if idle > _IDLE_SCANS:
                    continue
                clients = network.clients_of(self._port)
                for client in clients:
                    # While nobody waits, a short failure of the network must not end the job.
                    client.limit_silence(SILENT_HOST_SECONDS if idle < _IDLE_SCANS else 0)
                if not idle and (cause := self._loss({client.other_end for client in clients})):
                    self._call("set", f"{LOST}/cause", cause)
                    self._call("add", LOST, 1)
                    return

    def _loss(self, present: set[End]) -> str | None:
        self._seen |= present
        missing = ranks.world_size() + 1 - len(present)
        if not present or (missing <= 0 and present == self._seen):
            return None
        number = int(self._call("get", f"{WAITING}/round"))
        # One that has done its part of this round holds nobody up.
        awaited = [
            rank
            for rank in range(1, ranks.world_size())
            if present.isdisjoint(self._ends_of(rank)) and self._call("add", f"from/{rank}/round", 0) < number
        ]
        if ended := [rank for rank in awaited if self._seen & self._ends_of(rank)]:
            return _have_ended(ended)
        # Only the count tells of a rank that never said which connection is its own, or is behind a NAT.
        known_ends = set().union(*self._ends.values())
        missing -= len((self._seen - present) & known_ends)
        if missing <= 0 or not awaited:
            self._doubted_since = None
            return None
        if len(awaited) <= missing:
            return _have_ended(awaited)
        self._doubted_since = self._doubted_since or time.monotonic()
        if time.monotonic() < self._doubted_since + _DOUBT_SECONDS:
            return None
        return f"of {_named(awaited)}, at least one has ended or cannot be reached"

    def _ends_of(self, rank: int) -> set[End]:
        if rank not in self._ends and self._call("add", f"ends/{rank}/known", 0):
            self._ends[rank] = {(host, port) for host, port in json.loads(self._call("get", f"ends/{rank}"))}
        return self._ends.get(rank, set())

    def _call(self, method: str, key: str, *arguments: Any) -> Any:
        return getattr(self._store, method)(PREFIX + key, *arguments)


def _have_ended(lost: list[int]) -> str:
    return f"{_named(lost)} {'has' if len(lost) == 1 else 'have'} ended, or cannot be reached"


def _named(lost: list[int], shown: int = 20) -> str:
    more = f" and {len(lost) - shown} more" if len(lost) > shown else ""
    return ", ".join(f"rank {rank}" for rank in lost[:shown]) + more
