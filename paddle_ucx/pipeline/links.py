"""Small messages between ranks, beside the process groups: what is coming, who is ready, who has failed.

Neither kind of group can carry them. Gloo gives up on a receive after 30 seconds, and a card's stream waits
for a dead peer for ever. These TCP connections form a tree: each pipeline is a chain from its first rank, and
the first ranks are joined among themselves. A failure spreads through all of it.
"""

import hmac
import json
import logging
import os
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any

SILENT_HOST_SECONDS = 10

_BLAME_SECONDS = 2
_CONNECT_SECONDS = 300
_GREETING_SECONDS = 10
_log = logging.getLogger("paddle_ucx")


class LinkError(Exception):
    """The cause, naming the rank at fault."""


def neighbours(rank: int, pipelines: Sequence[Sequence[int]]) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the tree."""
    parents = {later: earlier for one in pipelines for earlier, later in pairwise(one)}
    parents |= {one[0]: pipelines[(number - 1) // 2][0] for number, one in enumerate(pipelines) if number}
    return parents.get(rank), [child for child, parent in parents.items() if parent == rank]


def connect(
    rank: int, listener: socket.socket, parent: tuple[int, str, int] | None, children: list[int], secret: str
) -> dict[int, socket.socket]:
    """The parent is given as its rank, host and port. Callers who lack the job's secret are hung up on."""
    connections = {}
    if parent:
        connections[parent[0]] = socket.create_connection(parent[1:], _CONNECT_SECONDS)
        connections[parent[0]].sendall(_greeting(secret, rank))
    listener.settimeout(_CONNECT_SECONDS)
    while missing := [child for child in children if child not in connections]:
        caller, _ = listener.accept()
        caller.settimeout(_GREETING_SECONDS)
        heard = b""
        with suppress(OSError):
            while (lacking := len(_greeting(secret, 0)) - len(heard)) and (part := caller.recv(lacking)):
                heard += part
        known = [child for child in missing if hmac.compare_digest(heard, _greeting(secret, child))]
        if known:
            connections[known[0]] = caller
        else:
            caller.close()
    return connections


def _greeting(secret: str, rank: int) -> bytes:
    return f"{secret}{rank:08x}".encode()


class Links:
    def __init__(self, rank: int, connections: dict[int, socket.socket]) -> None:
        self.failure: str | None = None
        self._connections, self._timeout = connections, inf
        self._lock, self._failed = threading.RLock(), threading.Event()
        # One for each topic: every thread that wakes in vain takes the GIL from the one that computes.
        self._signals: dict[tuple[int, str], threading.Condition] = defaultdict(
            lambda: threading.Condition(self._lock)
        )
        self._writing = threading.Lock()
        self._inbox: dict[tuple[int, str], deque[Any]] = defaultdict(deque)
        self._gone: set[int] = set()
        self._rank = rank
        self._awaited: int | None = None  # by the training thread
        for peer, connection in connections.items():
            _keep_alive(connection)
            # A data loader's worker would keep it open after this process has died.
            os.register_at_fork(after_in_child=partial(_close_copy, connection))
            threading.Thread(target=self._read, args=(peer,), name=f"ucx-link-{peer}", daemon=True).start()

    def tell(self, peer: int, topic: str, value: Any = None) -> None:
        # If the peer is gone, the reader finds out.
        with self._writing, suppress(OSError):
            self._connections[peer].sendall(json.dumps([topic, value]).encode() + b"\n")

    def has(self, peer: int, topic: str) -> bool:
        return bool(self._inbox.get((peer, topic)))

    def take(self, peer: int, topic: str, *, timed: bool = True) -> Any:
        """The training thread's waits are `timed`, and end at any failure. Its helpers' end with the peer."""
        self._wait(partial(self.has, peer, topic), peer, topic, timed)
        return self._inbox[peer, topic].popleft()

    def wait_until(self, is_ready: Callable[[], object], peer: int, pause: float = inf) -> None:
        """`is_ready` is asked again at `wake`, and after each `pause`."""
        self._wait(is_ready, peer, "", True, pause)

    def wake(self, peer: int, topic: str = "") -> None:
        with self._lock:
            self._signals[peer, topic].notify_all()

    def _wait(
        self, is_ready: Callable[[], object], peer: int, topic: str, timed: bool, pause: float = inf
    ) -> None:
        deadline, is_overdue = time.monotonic() + (self._timeout if timed else inf), False
        with self._lock:
            while not is_ready():
                if timed:
                    self._awaited = peer
                left = deadline - time.monotonic()
                if peer in self._gone:
                    self.fail(f"rank {peer} has ended")
                elif left <= 0 and is_overdue:
                    self.fail(f"rank {peer} has not answered in {self._timeout:g} s")
                elif left <= 0:
                    self.tell(peer, "overdue", [[self._rank], self._timeout])
                    deadline, is_overdue = time.monotonic() + _BLAME_SECONDS, True
                if timed or peer in self._gone:
                    self.check()
                self._signals[peer, topic].wait(max(0, min(left, pause, threading.TIMEOUT_MAX)))
            if timed:
                self._awaited = None

    def _pass_blame(self, waiting: list[int], seconds: float) -> None:
        """The rank at fault is the first that is not itself waiting for another."""
        if (awaited := self._awaited) is None or awaited in waiting:
            self.fail(f"rank {self._rank} has not answered in {seconds:g} s")
        else:
            self.tell(awaited, "overdue", [[*waiting, self._rank], seconds])

    def _wake_all(self) -> None:
        with self._lock:
            for signal in self._signals.values():
                signal.notify_all()

    def check(self) -> None:
        if self.failure:
            raise LinkError(self.failure)

    def has_failed_within(self, seconds: float) -> bool:
        return self._failed.wait(seconds if self._connections else 0)

    def fail(self, cause: str) -> None:
        """Stop this rank and all others. The first cause stands."""
        with self._lock:
            if self.failure:
                return
            self._tell_all("failure", cause)  # before any thread sees it, and perhaps ends the process
            self.failure = cause
            self._failed.set()
            self._wake_all()
        # The training thread may be stuck in a collective, and never get to raise.
        _log.error("The pipeline has stopped: %s", cause)

    @contextmanager
    def in_step(self, timeout: float) -> Iterator[None]:
        """A rank that ends in a step has failed. Between steps it has, only if another needs it again."""
        self._timeout = timeout
        self._tell_all("in step", True)
        try:
            yield
        finally:
            self._tell_all("in step", False)

    def _tell_all(self, topic: str, value: Any) -> None:
        for peer in self._connections:
            self.tell(peer, topic, value)

    def _read(self, peer: int) -> None:
        is_in_step, cause = False, "has ended"
        try:
            for line in self._connections[peer].makefile("rb"):
                topic, value = json.loads(line)
                if topic == "in step":
                    is_in_step = value
                elif topic == "overdue":
                    self._pass_blame(*value)
                elif topic == "failure":
                    self.fail(value)
                else:
                    with self._lock:
                        self._inbox[peer, topic].append(value)
                        self.wake(peer, topic)
        except (ConnectionError, ValueError):
            pass  # it died with something unread, or half written
        except OSError:
            is_in_step, cause = (
                True,
                f"cannot be reached: its host has been silent for {SILENT_HOST_SECONDS} s",
            )
        if is_in_step:
            self.fail(f"rank {peer} {cause}")
        self._gone.add(peer)
        self._wake_all()


def _close_copy(connection: socket.socket) -> None:
    with suppress(OSError):  # a worker's own child has none
        os.close(connection.detach())


def _keep_alive(connection: socket.socket) -> None:
    """The peer's kernel answers these probes, however long its stage computes."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 2, "KEEPINTVL": 1, "USER_TIMEOUT": 1000 * SILENT_HOST_SECONDS}
    for name, value in options.items():
        if hasattr(socket, f"TCP_{name}"):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
