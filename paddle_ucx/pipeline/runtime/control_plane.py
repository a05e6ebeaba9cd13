"""Small messages between ranks, beside the process groups: what is coming, who is ready, who has failed.

Process groups cannot carry them: gloo gives up on a receive after 30 seconds, and a device's stream waits for
a dead peer forever. These TCP connections form a tree. Each pipeline is a chain from its first rank, and the
first ranks are joined among themselves. A failure spreads through the entire tree.
"""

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
from math import ceil, inf
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

# TCP doubles its pause at each loss, so a congested network is silent for far longer than it is down.
SILENCE_SECONDS = 120.0
# After a timeout, the time for the report to reach the rank at fault and for its answer to come back.
BLAME_SECONDS = 2

_PROGRESS_SECONDS = 0.5
_MAX_SILENCE_MS = 2**31 - 1
_log = logging.getLogger("paddle_ucx")


class PipelineStoppedError(Exception):
    """The error that ends a wait when any rank has failed. `ControlPlane.failure` has the cause."""


class Topic(Generic[Value]):
    """A kind of message. Its values travel as JSON, and `parse` gives them their type back."""

    def __init__(self, name: str, parse: Callable[[Any], Value] = lambda payload: payload) -> None:
        self.name, self.parse = name, parse


class Timeouts(NamedTuple):
    """The seconds that a rank waits."""

    answer: float = inf  # for a living rank
    silence: float = SILENCE_SECONDS  # for a host that sends no packet


class StepStart(NamedTuple):
    """A rank's notice that it has begun a step."""

    timeouts: Timeouts
    is_training: bool


class Overdue(NamedTuple):
    """A timeout, passed from each waiting rank to the one that it waits for."""

    waiting_ranks: list[int]
    seconds: float


STEP_START = Topic[StepStart]("step start", lambda fields: StepStart(Timeouts(*fields[0]), fields[1]))
STEP_END = Topic[None]("step end")
PROGRESS = Topic[None]("progress")
_OVERDUE = Topic[Overdue]("overdue", Overdue._make)
_FAILURE = Topic[str]("failure")


def parents_in_tree(pipelines: Sequence[Sequence[int]]) -> dict[int, int]:
    """Of each rank but the root."""
    first = {ranks[0]: pipelines[(index - 1) // 2][0] for index, ranks in enumerate(pipelines) if index}
    return {later: earlier for ranks in pipelines for earlier, later in pairwise(ranks)} | first


def neighbors(rank: int, pipelines: Sequence[Sequence[int]]) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the tree."""
    parents = parents_in_tree(pipelines)
    return parents.get(rank), [child for child, parent in parents.items() if parent == rank]


class ControlPlane:
    """A rank's connections with its neighbors. The one under its own number, if any, is with its watchdog."""

    def __init__(self, rank: int, connections: dict[int, socket.socket]) -> None:
        self.failure: str | None = None
        self._rank, self._connections, self._timeouts = rank, connections, Timeouts()
        self._lock, self._send_lock, self._failed = threading.RLock(), threading.Lock(), threading.Event()
        # One for each peer and topic: every thread that wakes in vain takes the GIL from the computing one.
        self._conditions: dict[tuple[int, str], threading.Condition] = defaultdict(
            lambda: threading.Condition(self._lock)
        )
        self._inbox: dict[tuple[int, str], deque[object]] = defaultdict(deque)
        self._disconnected: set[int] = set()
        self._awaited_peer: int | None = None  # by the training thread
        self._progress_sent_at = -inf
        self._set_socket_options()
        for peer, connection in connections.items():
            # A data loader's worker would keep it open after this process has died.
            os.register_at_fork(after_in_child=partial(_close_inherited, connection))
            threading.Thread(target=self._read, args=(peer,), name=f"ucx-control-{peer}", daemon=True).start()

    def send(self, peer: int, topic: Topic[Value], value: Value) -> None:
        # If the peer is gone, the reading thread finds out.
        with self._send_lock, suppress(OSError):
            self._connections[peer].sendall(json.dumps([topic.name, value]).encode() + b"\n")

    def recv(self, peer: int, topic: Topic[Value], *, in_background: bool = False) -> Value:
        """Raises at any failure or timeout. With `in_background`, only if the peer itself has ended."""
        self._wait(lambda: self._inbox.get((peer, topic.name)), peer, topic.name, in_background)
        return topic.parse(self._inbox[peer, topic.name].popleft())

    def wait_until(self, is_ready: Callable[[], object], peer: int, poll_seconds: float = inf) -> None:
        """For the training thread. `is_ready` is called again at `wake`, and every `poll_seconds`."""
        self._wait(is_ready, peer, "", False, poll_seconds)

    def wake(self, peer: int, topic_name: str = "") -> None:
        with self._lock:
            self._conditions[peer, topic_name].notify_all()

    def check(self) -> None:
        """Raise if the pipeline has stopped. This also shows the watchdog that the caller is not stuck."""
        if self.failure:
            raise PipelineStoppedError(self.failure)
        if self._rank in self._connections and time.monotonic() > self._progress_sent_at + _PROGRESS_SECONDS:
            self._progress_sent_at = time.monotonic()
            self.send(self._rank, PROGRESS, None)

    def has_failed_within(self, seconds: float) -> bool:
        return self._failed.wait(seconds if self._connections else 0)

    def fail(self, cause: str) -> None:
        """Stop this rank and all others. The first cause stands."""
        with self._lock:
            if self.failure:
                return
            self._send_to_all(_FAILURE, cause)  # before any thread sees it, and perhaps ends the process
            self.failure = cause
            self._failed.set()
            self._wake_all()
        self._on_failure(cause)

    @contextmanager
    def in_step(self, timeouts: Timeouts, *, is_training: bool = False) -> Iterator[None]:
        """Within it, this rank's exit is a failure at once. Outside it, only when a peer waits for it."""
        self._set_timeouts(timeouts)
        self._send_to_all(STEP_START, StepStart(timeouts, is_training))
        try:
            yield
        finally:
            self._send_to_all(STEP_END, None)

    def _wait(
        self,
        is_ready: Callable[[], object],
        peer: int,
        topic_name: str,
        in_background: bool,
        poll_seconds: float = inf,
    ) -> None:
        timeout = self._timeouts.answer
        deadline, is_overdue = time.monotonic() + (inf if in_background else timeout), False
        with self._lock:
            while not is_ready():
                if not in_background:
                    self._awaited_peer = peer
                remaining = deadline - time.monotonic()
                if peer in self._disconnected:
                    self.fail(f"rank {peer} has ended")
                elif remaining <= 0 and is_overdue:
                    self.fail(f"rank {peer} has not answered in {timeout:g} s")
                elif remaining <= 0:
                    self.send(peer, _OVERDUE, Overdue([self._rank], timeout))
                    deadline, is_overdue = time.monotonic() + BLAME_SECONDS, True
                if not in_background or peer in self._disconnected:
                    self.check()
                pause = max(0, min(remaining, poll_seconds, threading.TIMEOUT_MAX))
                self._conditions[peer, topic_name].wait(pause)
            if not in_background:
                self._awaited_peer = None

    def _wake_all(self) -> None:
        with self._lock:
            for condition in self._conditions.values():
                condition.notify_all()

    def _send_to_all(self, topic: Topic[Value], value: Value) -> None:
        for peer in self._connections:
            self.send(peer, topic, value)

    def _set_timeouts(self, timeouts: Timeouts) -> None:
        before, self._timeouts = self._timeouts, timeouts
        if timeouts.silence != before.silence:
            self._set_socket_options()

    def _set_socket_options(self) -> None:
        """The peer's kernel answers keep-alive probes, however long its stage computes."""
        silence_ms = ceil(min(1000 * self._timeouts.silence, _MAX_SILENCE_MS))
        options = {"NODELAY": 1, "KEEPIDLE": 2, "KEEPINTVL": 1, "USER_TIMEOUT": silence_ms}
        for peer, connection in self._connections.items():
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in options.items():
                if peer != self._rank and hasattr(socket, f"TCP_{name}"):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)

    def _read(self, peer: int) -> None:
        is_in_step, cause = False, "has ended"
        try:
            for line in self._connections[peer].makefile("rb"):
                topic_name, payload = json.loads(line)
                if topic_name in (STEP_START.name, STEP_END.name):
                    is_in_step = topic_name == STEP_START.name
                self._on_message(peer, topic_name, payload)
        except (ConnectionError, ValueError):
            pass  # it died with something unread, or half written
        except OSError:
            is_in_step = True
            cause = f"cannot be reached: its host has been silent for {self._timeouts.silence:g} s"
        if is_in_step:
            self.fail(f"rank {peer} {cause}")
        self._on_disconnect(peer)

    def _on_message(self, peer: int, topic_name: str, payload: object) -> None:
        if topic_name == _OVERDUE.name:
            self._on_overdue(_OVERDUE.parse(payload))
        elif topic_name == _FAILURE.name:
            self.fail(_FAILURE.parse(payload))
        elif topic_name not in (STEP_START.name, STEP_END.name):
            with self._lock:
                self._inbox[peer, topic_name].append(payload)
                self.wake(peer, topic_name)

    def _on_overdue(self, overdue: Overdue) -> None:
        """One stuck rank stalls all, and any may time out first. At fault is one that waits for no other."""
        if (awaited := self._awaited_peer) is None or awaited in overdue.waiting_ranks:
            self.fail(f"rank {self._rank} has not answered in {overdue.seconds:g} s")
        else:
            self.send(awaited, _OVERDUE, Overdue([*overdue.waiting_ranks, self._rank], overdue.seconds))

    def _on_failure(self, cause: str) -> None:
        # The training thread may be stuck in a collective, and never get to raise.
        _log.error("The pipeline has stopped: %s", cause)

    def _on_disconnect(self, peer: int) -> None:
        self._disconnected.add(peer)
        self._wake_all()


def _close_inherited(connection: socket.socket) -> None:
    with suppress(OSError):  # in a worker's child it is closed already
        os.close(connection.detach())
