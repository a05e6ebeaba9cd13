"""Which ranks have ended, as rank 0 sees from their connections to the store that it serves.

A heartbeat could not tell a dead rank from one that writes to a slow disk with the GIL held, and a rank that
dies before its first call to us has sent none. Its kernel closes its connections in any case.
"""

import json
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, get_args

from paddle_ucx.backend import network, ranks
from paddle_ucx.backend.network import Address

if TYPE_CHECKING:
    from paddle_ucx.backend.store import Store

# One for each coordinator. The monitor must know them all: a rank may wait in one that rank 0 has yet to use.
Namespace = Literal["main", "background", "save"]
NAMESPACES: tuple[Namespace, ...] = get_args(Namespace)

SILENT_HOST_SECONDS = 12

_EXTRA_CONNECTIONS = "extra_connections"
_SCAN_SECONDS = 1.0
_SUSPICION_SECONDS = 8.0  # before a rank that cannot be identified is reported as lost
_IDLE_SCANS = 5


def register(store: "Store", addresses: list[Address], extra: int) -> None:
    """Tell the monitor which connections are this rank's, and how many it has added to Paddle's."""
    store.set(f"addresses/{ranks.rank()}", json.dumps(addresses))
    store.add(f"addresses/{ranks.rank()}/version", 1)
    if extra:
        store.add(_EXTRA_CONNECTIONS, extra)


def require_none_lost(store: "Store", namespace: Namespace, round_number: int) -> None:
    """For a rank that has waited a while. The monitor looks only while ranks keep calling this."""
    store.set(f"{namespace}/waiting/round", str(round_number))
    store.add(f"{namespace}/waiting", 1)
    if store.add(f"{namespace}/lost", 0):
        raise ConnectionError(store.get(f"{namespace}/lost/cause"))


class Monitor:
    """A thread on rank 0 that finds dead ranks, even while rank 0 writes or is stuck in a collective."""

    def __init__(self, store: "Store") -> None:
        self._store, self._port = store, network.master()[1]
        store.add(_EXTRA_CONNECTIONS, 1)
        self._seen = {client.peer_address for client in network.clients_of(self._port)}
        self._addresses: dict[int, set[Address]] = {}
        self._versions: dict[int, int] = {}
        self._suspected_since: dict[Namespace, float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ucx-monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """A thread that comes back from Paddle while Python shuts down aborts the process."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        requests, idle_scans = dict.fromkeys(NAMESPACES, 0), _IDLE_SCANS
        with suppress(OSError):  # the store has gone, which every rank notices
            while not self._stopped.wait(_SCAN_SECONDS):
                before, requests = (
                    requests,
                    {name: self._store.add(f"{name}/waiting", 0) for name in requests},
                )
                waiting = [name for name in requests if requests[name] != before[name]]
                idle_scans = 0 if waiting else idle_scans + 1
                if idle_scans <= _IDLE_SCANS:
                    # While nobody waits, a short failure of the network must not end the job.
                    self._scan(waiting, SILENT_HOST_SECONDS if idle_scans < _IDLE_SCANS else 0)

    def _scan(self, waiting: list[Namespace], silence_seconds: int) -> None:
        # Read before the sockets are, so that a connection being made never counts as missing.
        expected = ranks.world_size() + self._store.add(_EXTRA_CONNECTIONS, 0)
        clients = network.clients_of(self._port)
        for client in clients:
            client.limit_silence(silence_seconds)
        present = {client.peer_address for client in clients}
        self._seen |= present
        missing = expected - len(present)
        if not waiting or not present or (missing <= 0 and present == self._seen):
            return
        self._read_addresses()
        for namespace in waiting:
            if cause := self._loss(namespace, present, missing):
                self._store.set(f"{namespace}/lost/cause", cause)
                self._store.add(f"{namespace}/lost", 1)

    def _read_addresses(self) -> None:
        for rank in range(1, ranks.world_size()):
            if (version := self._store.add(f"addresses/{rank}/version", 0)) != self._versions.get(rank, 0):
                addresses = json.loads(self._store.get(f"addresses/{rank}"))
                self._addresses[rank], self._versions[rank] = set(map(tuple, addresses)), version

    def _loss(self, namespace: Namespace, present: set[Address], missing: int) -> str | None:
        """Why the round that ranks wait for cannot complete, if it cannot."""
        round_number = int(self._store.get(f"{namespace}/waiting/round"))
        # A rank that has sent its message for this round holds nobody up.
        awaited = [
            rank
            for rank in range(1, ranks.world_size())
            if present.isdisjoint(self._addresses.get(rank, ()))
            and self._store.add(f"{namespace}/from/{rank}/round", 0) < round_number
        ]
        if ended := [rank for rank in awaited if not self._seen.isdisjoint(self._addresses.get(rank, ()))]:
            return _have_ended(ended)
        # Only the count tells of a rank that never registered, or is behind a NAT.
        closed = self._seen - present
        missing -= sum(len(addresses) for addresses in self._addresses.values() if closed & addresses)
        if missing <= 0 or not awaited:
            self._suspected_since.pop(namespace, None)
            return None
        if sum(len(self._addresses.get(rank, ())) or 1 for rank in awaited) <= missing:
            return _have_ended(awaited)
        now = time.monotonic()
        if now < self._suspected_since.setdefault(namespace, now) + _SUSPICION_SECONDS:
            return None
        return f"of {_named(awaited)}, at least one has ended or cannot be reached"


def _have_ended(lost: list[int]) -> str:
    return f"{_named(lost)} {'has' if len(lost) == 1 else 'have'} ended, or cannot be reached"


def _named(lost: list[int], shown: int = 20) -> str:
    more = f" and {len(lost) - shown} more" if len(lost) > shown else ""
    return ", ".join(f"rank {rank}" for rank in lost[:shown]) + more
