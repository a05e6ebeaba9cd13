"""Connections to Paddle's TCPStore, which launch sets up and rank 0's process serves."""

import atexit
import math
import os
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any

from paddle.base import core

from paddle_ucx.backend import liveness, network, ranks, wire

# The server is a C++ thread, which answers however busy rank 0 is with its disk or with Python.
FROZEN_SECONDS = 60

_UNREACHABLE = "rank 0 has ended, or cannot be reached"
_EXIT_SECONDS = 2
_TIMEOUT_SECONDS = 900
_PING = wire.add("", 0)

# Paddle does not say which socket its client has, so we look for that before we open any.
_connecting = threading.Lock()
_permanent: list["Store"] = []


class Store:
    """One connection to the store, for one thread at a time. Its calls raise ConnectionError."""

    def __init__(self, paddle_addresses: list[network.Address] | None = None) -> None:
        """With the addresses of this rank's connection of Paddle's, it is registered with the monitor."""
        self._failure: str | None = None
        self._is_watched, self._is_registered = False, paddle_addresses is not None
        self._client = self._connected()
        if paddle_addresses is not None:
            with self.watched():
                self.call(*liveness.connecting(paddle_addresses))

    def call(self, *requests: wire.Request) -> list[Any]:
        """Send the requests at once, and return their replies."""
        with self._failing():
            return self._client_for(requests).call(requests)

    def get(self, key: str) -> str:
        """Blocks until the key is set."""
        self.wait(key)
        return bytes.decode(self.call(wire.get(key))[0])

    def set(self, key: str, text: str) -> None:
        self.call(wire.put(key, text.encode()))

    def add(self, key: str, amount: int) -> int:
        """Returns the new count. Adding 0 is the only way to read one, and it never blocks."""
        return int(self.call(wire.add(key, amount))[0])

    def notify(self, key: str, text: str) -> None:
        """A small `set`, which any thread may make while another waits, and so may a signal handler."""
        with self._failing():
            self._client.send_now(wire.put(key, text.encode()))

    def wait(self, key: str, seconds: float = math.inf, cancelled: threading.Event | None = None) -> bool:
        """Block until the key is set or added to. False if the time is over first, or `cancelled` is set.

        To wait for the same key again costs no call.
        """
        now = time.monotonic()
        deadline, heard = now + seconds, now
        has_ticks = self._is_watched or cancelled is not None or seconds < math.inf
        while not self.wait_or_hang_up(key, min(1, max(0, deadline - now)) if has_ticks else None, ()):
            if (now := time.monotonic()) >= deadline or (cancelled and cancelled.is_set()):
                return False
            if self._is_watched and now > heard + FROZEN_SECONDS / 3:
                self.call(_PING)  # only a reply tells a slow rank 0 from a frozen one
                heard = now
        return True

    def wait_or_hang_up(self, key: str, seconds: float | None, sockets: Iterable[int]) -> bool:
        """As `wait`, but it is also over when the peer of one of those sockets hangs up."""
        with self._failing():
            return self._client_for([wire.Request(wire.WAIT, key)]).wait(key, seconds, sockets)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Within the block, a call ends if rank 0 is frozen or its host is gone.

        Outside it the network may fail for a while.
        """
        before, self._is_watched = self._is_watched, True
        try:
            self._set_limits(self._client)
            yield
        finally:
            self._is_watched = before
            self._set_limits(self._client)

    def close(self) -> None:
        self._failure = self._failure or _UNREACHABLE
        self._client.close()

    def _client_for(self, requests: Iterable[wire.Request]) -> wire.Client:
        """A wait that was given up, or a call that was interrupted, leaves replies in the way."""
        if not self._client.can_send(requests):
            stale, self._client = self._client, self._connected()
            with closing(stale):
                if self._is_registered:
                    self._client.call(liveness.reconnecting())
                if stale.can_send([_PING]):
                    stale.call([_PING])  # so that what it has set comes before what the new one reads
        return self._client

    def _connected(self) -> wire.Client:
        try:
            client = wire.Client(network.master(), FROZEN_SECONDS)
        except OSError as error:
            self._failure = _UNREACHABLE
            raise ConnectionError(_UNREACHABLE) from error
        self._set_limits(client)
        return client

    def _set_limits(self, client: wire.Client) -> None:
        if not self._failure:
            client.patience = FROZEN_SECONDS if self._is_watched else None
            client.connection.limit_silence(liveness.SILENT_HOST_SECONDS if self._is_watched else 0)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        if self._failure:
            raise ConnectionError(self._failure)
        try:
            yield
        except wire.SilentServerError:
            self._failure = f"rank 0 is frozen: its process has not answered in {FROZEN_SECONDS} s"
            raise ConnectionError(self._failure) from None
        except OSError as error:
            if error.errno is None:  # not the socket's, but raised by a signal handler
                raise
            self._failure = _UNREACHABLE
            raise ConnectionError(self._failure) from error


@cache
def shared() -> Store:
    """The main thread's connection."""
    return connect()


def connect() -> Store:
    """A further connection. It stays open, or the monitor would take it for a lost rank's."""
    store = _connect()
    _permanent.append(store)
    return store


@contextmanager
def temporary() -> Iterator[Store]:
    """A further connection for the block. No other thread may be in a call at its end."""
    with closing(_connect()) as store:
        try:
            yield store
        finally:
            with suppress(ConnectionError), store.watched():
                store.call(*liveness.disconnecting())


def unregistered() -> closing[Store]:
    """A connection for a block in any process, which needs no client of Paddle's and may end at any time."""
    return closing(Store())


def _connect() -> Store:
    with _connecting:
        addresses = _paddle_addresses()
    return Store(addresses)


@cache
def _paddle_addresses() -> list[network.Address]:
    """Of the connection that Paddle's own client keeps for as long as the process lives."""
    core.create_or_get_global_tcp_store()
    if ranks.rank() == 0:
        atexit.register(id, _ServerShutdown())
    connections = network.send_without_delay(network.master()[1])
    for connection in connections:
        connection.limit_silence(0)
    return [connection.local_address for connection in connections]


@contextmanager
def prefixed(prefix: str) -> Iterator[object]:
    """A TCPStore for Paddle's C++ code on any thread, whose keys lie under a prefix in the job's store.

    Paddle has no prefix store, and calls no method of a subclass. A further server would listen on every
    address, for anyone. So this client talks to a thread, which passes its requests on.
    """
    with network.listen() as server:
        port = server.getsockname()[1]
        client = core.TCPStore(network.LOOPBACK, port, False, 0, _TIMEOUT_SECONDS)
        ours = {connection.local_address for connection in network.send_without_delay(port)}
        connection, address = server.accept()
        while address not in ours:
            connection.close()
            connection, address = server.accept()
    with connection, temporary() as store:
        ended = threading.Event()
        relay = threading.Thread(
            target=_relay, args=(connection, store, prefix, ended), name="ucx-store", daemon=True
        )
        relay.start()
        try:
            yield client
        finally:
            ended.set()
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
            relay.join()


def _relay(connection: socket.socket, store: Store, prefix: str, ended: threading.Event) -> None:
    """If the store is lost or a request is unknown, the client reads the end of the stream and raises."""

    @cache  # the client waits for a key twice before it gets it
    def get(key: str) -> bytes:
        if not store.wait(key, cancelled=ended):
            raise ConnectionAbortedError
        return bytes(store.call(wire.get(key))[0])

    with suppress(OSError, struct.error), connection.makefile("rb") as requests, store.watched():
        while (command := wire.read_number(requests, wire.CODE)) in (wire.GET, wire.SET, wire.WAIT):
            key = prefix + wire.read_bytes(requests).decode()
            if command == wire.SET:
                store.call(wire.put(key, wire.read_bytes(requests)))
            else:
                value = get(key)
                connection.sendall(wire.with_length(value) if command == wire.GET else wire.STOP_WAIT)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _ServerShutdown:
    """An object that closes the server's connections when it is deleted, after atexit's last handler.

    If any reference to the store outlives Python, as under gc.freeze or with a daemon thread, its thread runs
    on while C++ destroys its globals. A rank that hangs up just then makes it log, which kills the process.
    """

    def __init__(self) -> None:
        self._process, self._port = os.getpid(), network.master()[1]

    def __del__(self) -> None:
        if os.getpid() != self._process:
            return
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
