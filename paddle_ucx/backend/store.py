"""Connections to Paddle's TCPStore, which launch sets up and rank 0's process serves."""

import atexit
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from paddle.base import core

from paddle_ucx._util.signal_mask import signals_blocked
from paddle_ucx.backend import liveness, network, ranks, wire

# The server is a C++ thread, which answers however busy rank 0 is with its disk or with Python.
FROZEN_SECONDS = 60

_PREFIX = "paddle_ucx/"
_UNREACHABLE = "rank 0 has ended, or cannot be reached"
_EXIT_SECONDS = 2
_TIMEOUT_SECONDS = 900
# Paddle's client fails, and loses its place in the stream, when a handler interrupts its read. A preemption
# brings SIGTERM, and the end of a DataLoader's worker SIGCHLD. Ctrl-C and crashes must still be heard.
_HELD_SIGNALS = signal.valid_signals() - {signal.SIGINT, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT}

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
            with signals_blocked(_HELD_SIGNALS):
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


@contextmanager
def temporary() -> Iterator[Store]:
    """A further connection for the block, through a `wire.Client`. No call may be waiting at its end."""
    with _connecting:
        _paddle_connection()
        try:
            store = Store(client := wire.Client(network.master(), FROZEN_SECONDS))
        except OSError as error:
            raise ConnectionError(_UNREACHABLE) from error
        _registered(store, is_extra=True)
        # Or a firewall would forget a connection that is silent until a preemption.
        client.keep_alive()
    try:
        yield store
    finally:
        with _connecting, suppress(ConnectionError):
            for connection in [connection for connection, owner in _claimed.items() if owner is store]:
                del _claimed[connection]
            liveness.register(store, [connection.local_address for connection in _claimed], extra=-1)
        with suppress(OSError):
            client.close()


@contextmanager
def prefixed(prefix: str) -> Iterator[object]:
    """A TCPStore for Paddle's C++ code, whose keys lie under a prefix in the job's store.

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
    relay = threading.Thread(
        target=_relay, args=(connection, shared(), prefix), name="ucx-store", daemon=True
    )
    with connection:
        relay.start()
        try:
            yield client
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
        relay.join()  # not after an error, when it may still wait for a key


def _relay(connection: socket.socket, store: Store, prefix: str) -> None:
    """If the store is lost or a request is unknown, the client reads the end of the stream and raises."""
    get = cache(store.get)  # the client waits for a key twice before it gets it
    with suppress(OSError, struct.error), connection.makefile("rb") as requests:
        while (command := wire.read_number(requests, wire.CODE)) in (wire.GET, wire.SET, wire.WAIT):
            key = prefix + wire.read_bytes(requests).decode()
            if command == wire.SET:
                store.set(key, wire.read_bytes(requests).hex())
            else:
                value = bytes.fromhex(get(key))
                reply = wire.with_length(value) if command == wire.GET else wire.CODE.pack(wire.STOP_WAIT)
                connection.sendall(reply)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@cache
def _paddle_connection() -> Store:
    store = Store(core.create_or_get_global_tcp_store())
    if ranks.rank() == 0:
        atexit.register(id, _ServerShutdown(liveness.Monitor(_new_connection())))
    return store


def _new_connection() -> Store:
    with signals_blocked(_HELD_SIGNALS):
        return Store(core.TCPStore(*network.master(), False, 0, _TIMEOUT_SECONDS))


def _registered(store: Store, is_extra: bool) -> Store:
    with store.watched():
        liveness.register(store, [connection.local_address for connection in _claimed], int(is_extra))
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
