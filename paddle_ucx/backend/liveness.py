"""Which ranks have ended, as rank 0 sees from their connections to the store that it serves.

A heartbeat could not tell a dead rank from one that writes to a slow disk with the GIL held, and a rank that
dies before its first call to us has sent none. Its kernel closes its connections in any case.
"""

import json
import os
import resource
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from paddle_ucx.backend import network, ranks, wire
from paddle_ucx.backend.network import Address

if TYPE_CHECKING:
    from paddle_ucx.backend.store import Store

SILENT_HOST_SECONDS = 12
SUSPICION_SECONDS = 8.0  # before a rank that cannot be identified is reported as lost

# Counts of our connections, which come on top of Paddle's one for each rank.
_OPENED, _CLOSED = "connections/opened", "connections/closed"
# Paddle's, one for each coordinator, the step agreement's, and room for temporary ones.
_CONNECTIONS_OF_A_RANK = 8


def allow_connections() -> None:
    """Raise rank 0's limit of open files, before other ranks connect. The server drops those beyond it."""
    # Not from Paddle, which would keep its first answer though a script sets these later.
    size = os.environ.get("PADDLE_TRAINERS_NUM", "")
    if size.isdigit() and os.environ.get("PADDLE_TRAINER_ID") == "0":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = soft + _CONNECTIONS_OF_A_RANK * int(size)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))


def connecting(addresses: list[Address]) -> list[wire.Request]:
    """To be sent on a new connection, with the addresses of this rank's connections of Paddle's."""
    return [
        wire.put(f"addresses/{ranks.rank()}", json.dumps(addresses).encode()),
        wire.add(f"registered/{ranks.rank()}", 1),
        wire.add(f"connections/{ranks.rank()}", 1),
        wire.add(_OPENED, 1),
    ]


def disconnecting() -> list[wire.Request]:
    return [wire.add(f"connections/{ranks.rank()}", -1), wire.add(_CLOSED, 1)]


def reconnecting() -> list[wire.Request]:
    """To be sent on a new connection, before the one that it replaces is closed."""
    return [wire.add(_OPENED, 1), wire.add(_CLOSED, 1)]


class Loss(NamedTuple):
    """Why ranks wait in vain."""

    cause: str
    ended: int  # how many are known to have


class Clients:
    """On rank 0: the connections that the store has accepted, and whose they are."""

    def __init__(self, store: "Store") -> None:
        self._store, self._port = store, network.master()[1]
        self._present = self._seen = {client.peer_address for client in network.clients_of(self._port)}
        self._addresses: dict[int, set[Address]] = {}
        self._limited: set[network.Connection] = set()
        self._missing = 0
        self._suspected_since: float | None = None

    @property
    def descriptors(self) -> list[int]:
        return [client.descriptor for client in self._limited]

    @property
    def is_suspicious(self) -> bool:
        """Whether `loss` may soon find one, though no further connection ends."""
        return self._suspected_since is not None

    def scan(self) -> bool:
        """Whether a rank may have ended. From now on the kernel ends the connections of a silent host."""
        # In this order, a connection that is being made or closed never counts as missing.
        opened = self._store.add(_OPENED, 0)
        clients = set(network.clients_of(self._port))
        expected = ranks.world_size() + opened - self._store.add(_CLOSED, 0)
        for client in clients - self._limited:
            client.limit_silence(SILENT_HOST_SECONDS)
        self._limited, self._present = clients, {client.peer_address for client in clients}
        self._seen = self._seen | self._present
        self._missing = expected - len(self._present)
        if self._missing <= 0:
            self._suspected_since = None
        if may_be_lost := bool(self._present) and (self._missing > 0 or self._present != self._seen):
            self._read_addresses()
        return may_be_lost

    def relax(self) -> None:
        """While nobody waits, a short failure of the network must not end the job."""
        if self._limited:
            for client in network.clients_of(self._port):
                client.limit_silence(0)
        self._limited = set()

    def loss(self, awaited: Sequence[int]) -> Loss | None:
        """After a scan: why not all of these ranks can come, if they cannot."""
        absent = [
            rank for rank in awaited if rank and self._present.isdisjoint(self._addresses.get(rank, ()))
        ]
        closed = self._seen - self._present
        ended = {rank for rank, addresses in self._addresses.items() if addresses & closed}
        ended = {rank for rank in ended if self._addresses[rank].isdisjoint(self._present)}
        if lost := [rank for rank in absent if rank in ended]:
            return _have_ended(lost)
        # Only the count tells of a rank that never registered, or is behind a NAT.
        if self._missing <= 0 or (missing := self._missing - self._connections_of(ended)) <= 0:
            self._suspected_since = None
            return None
        if not absent:
            return None
        if self._connections_of(absent) <= missing:
            return _have_ended(absent)
        self._suspected_since = self._suspected_since or time.monotonic()
        if time.monotonic() < self._suspected_since + SUSPICION_SECONDS:
            return None
        return Loss(f"of {_named(absent)}, at least one has ended or cannot be reached", 1)

    def _read_addresses(self) -> None:
        unknown = [rank for rank in range(1, ranks.world_size()) if rank not in self._addresses]
        have_registered = self._store.call(*(wire.add(f"registered/{rank}", 0) for rank in unknown))
        known = [
            rank for rank, has_registered in zip(unknown, have_registered, strict=True) if has_registered
        ]
        texts = self._store.call(*(wire.get(f"addresses/{rank}") for rank in known))
        for rank, text in zip(known, texts, strict=True):
            self._addresses[rank] = set(map(tuple, json.loads(text)))

    def _connections_of(self, some_ranks: Iterable[int]) -> int:
        counts = self._store.call(*(wire.add(f"connections/{rank}", 0) for rank in some_ranks))
        return len(counts) + int(sum(counts))


def _have_ended(lost: list[int]) -> Loss:
    return Loss(
        f"{_named(lost)} {'has' if len(lost) == 1 else 'have'} ended, or cannot be reached", len(lost)
    )


def _named(lost: list[int], shown: int = 20) -> str:
    more = f" and {len(lost) - shown} more" if len(lost) > shown else ""
    return ", ".join(f"rank {rank}" for rank in lost[:shown]) + more
