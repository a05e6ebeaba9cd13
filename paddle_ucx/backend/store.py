"""This rank's connection to the store that launch sets up, which rank 0's process serves."""

import atexit
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from paddle.base import core

from paddle_ucx.backend import network, ranks
from paddle_ucx.backend.liveness import PREFIX, SILENT_HOST_SECONDS, Monitor

# The server is a C++ thread, which answers however busy rank 0 is with its disk or with Python.
FROZEN_SECONDS = 60

_EXIT_SECONDS = 2


class Store:
    """Paddle's client, with the deadlines that it lacks. Calls raise ConnectionError."""

    def __init__(self) -> None:
        self.client = core.create_or_get_global_tcp_store()
        self._connections = network.send_without_delay(network.master()[1])
        self._calls = 0
        self._is_calling = False
        self._failure = "rank 0 has ended, or cannot be reached"
        with self.watched():
            self.call("set", f"ends/{ranks.rank()}", json.dumps([own.own_end for own in self._connections]))
            self.call("add", f"ends/{ranks.rank()}/known", 1)
        if ranks.rank() == 0:
            atexit.register(id, _Exit(Monitor()))

    def call(self, method: str, key: str, *arguments: Any) -> Any:
        self._calls, self._is_calling = self._calls + 1, True
        try:
            return getattr(self.client, method)(PREFIX + key, *arguments)
        except (OSError, RuntimeError, ValueError) as error:
            raise ConnectionError(self._failure) from error
        finally:
            self._is_calling = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Within the block, a call ends if rank 0 is frozen or its host is gone.

        Outside it the network may fail for a while, and Paddle's own calls may wait for as long as they like.
        """
        done = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(done,), name="ucx-watchdog", daemon=True)
        for connection in self._connections:
            connection.limit_silence(SILENT_HOST_SECONDS)
        watchdog.start()
        try:
            yield
        finally:
            done.set()
            for connection in self._connections:
                connection.limit_silence(0)

    def _watch(self, done: threading.Event) -> None:
        # Counted in ticks, so that a job that was suspended as a whole does not wake up to a passed deadline.
        ticks, seen = 0, self._calls
        while not done.wait(1):
            ticks, seen = (ticks + 1 if self._is_calling and seen == self._calls else 0), self._calls
            if ticks >= FROZEN_SECONDS:
                self._failure = f"rank 0 is frozen: its process has not answered in {FROZEN_SECONDS} s"
                for connection in self._connections:
                    connection.hang_up()
                return


class _Exit:
    """Ends the server's connections when it is deleted, which atexit does after its last handler.

    If any reference to the store outlives Python, as under gc.freeze or with a daemon thread, its thread runs
    on while C++ destroys its globals. A rank that hangs up just then makes it log, which kills the process.
    """

    def __init__(self, monitor: Monitor) -> None:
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


@cache
def shared() -> Store:
    return Store()
