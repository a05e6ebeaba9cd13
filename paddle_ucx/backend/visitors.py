"""The job's store for a process that may not be a rank, such as a child that inherits launch's variables."""

import multiprocessing
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from paddle_ucx.backend import network, ranks, store, wire

_CONNECTING_SECONDS = 5
_JOINED = b"/init/"  # Paddle's count of the ranks that have connected


class StoreBoard:
    """A connection of its own, on which no rank expects anything."""

    def __init__(self, connection: store.Store) -> None:
        self._connection, self.add = connection, connection.add

    def set(self, key: str, text: str) -> None:
        self._connection.set(key, text)
        self.add("", 0)  # the reply shows that the store has it

    def get(self, key: str, seconds: float) -> str | None:
        return self._connection.get(key) if self._connection.wait(key, seconds) else None


@contextmanager
def board() -> Iterator[StoreBoard | None]:
    """None until all ranks have joined the store, and after rank 0 has ended."""
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(store.unregistered()) if _have_all_joined() else None
        except ConnectionError:
            connection = None
        if connection:
            stack.enter_context(connection.watched())
        yield StoreBoard(connection) if connection else None


def is_rank() -> bool:
    """As far as that can be told: until the ranks have met, a rank's child looks like the rank."""
    if ranks.is_fork() or multiprocessing.parent_process():
        return ranks.have_group() and not ranks.is_fork()  # `paddle.distributed.spawn` starts ranks
    return _is_connected() or not _have_all_joined()


def job_name() -> str:
    """Launch names each start on a host at random."""
    return " ".join(map(str, (*network.master(), os.environ.get("POD_NAME", ""))))


def _is_connected() -> bool:
    return any(connection.peer_address[1] == network.master()[1] for connection in network.connections())


def _have_all_joined() -> bool:
    if _is_connected():
        return True
    try:
        # By hand, since this key is not among ours, and Paddle's client waits for a server forever.
        with socket.create_connection(network.master(), _CONNECTING_SECONDS) as probe:
            probe.sendall(wire.CODE.pack(wire.ADD) + wire.with_length(_JOINED) + wire.AMOUNT.pack(0))
            with probe.makefile("rb") as replies:
                return wire.read_number(replies, wire.AMOUNT) >= ranks.world_size()
    except (OSError, struct.error):
        return False
