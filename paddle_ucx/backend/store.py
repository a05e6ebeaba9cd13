"""Connections to Paddle's TCPStore, which launch sets up and rank 0's process serves."""

import atexit
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from paddle.base import core

from paddle_ucx.backend import liveness, network, ranks

# The server is a C++ thread, which answers however busy rank 0 is with its disk or with Python.
FROZEN_SECONDS = 60

_PREFIX = "paddle_ucx/"
_UNREACHABLE = "rank 0 has ended, or cannot be reached"
_EXIT_SECONDS = 2

# Paddle does not say which socket a client has, so clients are made one by one, and each takes the new one.
_connecting = threading.RLock()
_claimed: dict[network.Connection, "Store"] = {}


class Store:
    """One connection to the store, for one thread at a time. Its calls raise ConnectionError."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._connections = set(network.send_without_delay(network.master()[1])) - _claimed.keys()
        _claimed.update(dict.fromkeys(self._connections, self))
        self._calls = 0
        self._is_calling = False
        self._failure = _UNREACHABLE

    def get(self, key: str) -> str:
        """Blocks until the key is set."""
        return bytes.decode(self._call("get", key))

    def set(self, key: str, text: str) -> None:
        self._call("set", key, text)

    def add(self, key: str, amount: int) -> int:
        """Returns the new count. Adding 0 is the only read that never blocks."""
        return int(self._call("add", key, amount))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Within the block, a call ends if rank 0 is frozen or its host is gone.

        Outside it the network may fail for a while, and Paddle's own calls may wait for as long as they like.
        """
        done = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(done,), name="ucx-watchdog", daemon=True)
        for connection in self._connections:
            connection.limit_silence(liveness.SILENT_HOST_SECONDS)
        watchdog.start()
        try:
            yield
        finally:
            done.set()
            for connection in self._connections:
                connection.limit_silence(0)

    def _call(self, method: str, key: str, *arguments: str | int) -> Any:
        self._calls, self._is_calling = self._calls + 1, True
        try:
            return getattr(self.client, method)(_PREFIX + key, *arguments)
        except (OSError, RuntimeError, ValueError) as error:
            raise ConnectionError(self._failure) from error
        finally:
            self._is_calling = False

    def _watch(self, done: threading.Event) -> None:
        # Ticks rather than a deadline, which would have passed when a suspended job wakes up.
        ticks, seen = 0, self._calls
        while not done.wait(1):
            ticks, seen = (ticks + 1 if self._is_calling and seen == self._calls else 0), self._calls
            if ticks >= FROZEN_SECONDS:
                self._failure = f"rank 0 is frozen: its process has not answered in {FROZEN_SECONDS} s"
                for connection in self._connections:
                    connection.hang_up()
                return


@cache
def shared() -> Store:
    """The connection that Paddle itself uses, and so only for the main thread."""
    with _connecting:
        return _registered(_paddle_connection(), is_extra=False)


def connect() -> Store:
    """A further connection. It stays open, or the monitor would take it for a lost rank's."""
    with _connecting:
        _paddle_connection()
        try:
            # Paddle's client would try to reach a dead server forever.
            socket.create_connection(network.master(), FROZEN_SECONDS).close()
        except OSError as error:
            raise ConnectionError(_UNREACHABLE) from error
        return _registered(_new_connection(), is_extra=True)


@cache
def _paddle_connection() -> Store:
    store = Store(core.create_or_get_global_tcp_store())
    if ranks.rank() == 0:
        atexit.register(id, _ServerShutdown(liveness.Monitor(_new_connection())))
    return store


def _new_connection() -> Store:
    return Store(core.TCPStore(*network.master(), False, 0, 900))


def _registered(store: Store, is_extra: bool) -> Store:
    with store.watched():
        liveness.register(store, [connection.local_address for connection in _claimed], is_extra)
    return store


class _ServerShutdown:
    """An object that closes the server's connections when it is deleted, after atexit's last handler.

    If any reference to the store outlives Python, as under gc.freeze or with a daemon thread, its thread runs
    on while C++ destroys its globals. A rank that hangs up just then makes it log, which kills the process.
    """

    def __init__(self, monitor: liveness.Monitor) -> None:
        self._monitor, self._process, self._port = monitor, os.getpid(), network.master()[1]

    def __del__(self) -> None:
        if os.getpid() != self._process:
            return
        self._monitor.stop()
        clients = network.clients_of(self._port)
        sockets = {client.descriptor: _socket_at(client.descriptor) for client in clients}
        for client in clients:
            client.hang_up()
        deadline = time.monotonic() + _EXIT_SECONDS
        while sockets and time.monotonic() < deadline:
            time.sleep(0.001)
            sockets = {
                number: name for number, name in sockets.items() if name and _socket_at(number) == name
            }


def _socket_at(descriptor: int) -> str | None:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None
