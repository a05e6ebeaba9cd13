"""The ranks of one pipeline, and how they begin and end a step together."""

import atexit
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from paddle_ucx.backend import fleet_pipeline, groups, network, ranks
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, PipelineError
from paddle_ucx.pipeline.runtime import watchdog
from paddle_ucx.pipeline.runtime.control_plane import ControlPlane, Peer, Topic, Value, connect, neighbors

_VOTES, _VERDICT = Topic[list[bool]]("votes"), Topic[bool]("verdict")
_ARRIVED, _RELEASED = Topic[None]("arrived"), Topic[None]("released")


class _Listener(NamedTuple):
    """What a rank publishes so that its neighbors can connect."""

    pipeline: list[int]
    host: str
    ports: list[int]  # for the rank, and for its watchdog if it has one


def reduce_over_job(task: str, work: Callable[[], Any], combine: Callable[[list[Any]], Any]) -> Any:
    """The coordinator's `reduce`, with the class of error that the pipeline's callers catch."""
    try:
        return current_coordinator().reduce(task, work, combine)
    except CheckpointError as error:
        raise PipelineError(error.subject, error.cause, error.remedy) from None


class PipelineGroup:
    """This rank's pipeline, with collectives over the control plane. All ranks make theirs at once."""

    def __init__(self) -> None:
        self.ranks = fleet_pipeline.pipeline_ranks()
        self.position = self.ranks.index(ranks.rank())
        self.pipelines = [self.ranks]  # of the job
        self._parent: int | None = None
        self._children: list[int] = []
        self._next = self.ranks[self.position + 1 : self.position + 2]  # empty on the last rank
        has_watchdog = ranks.world_size() > 1 and not groups.is_gloo()  # gloo's calls time out
        connections, *for_watchdog = self._connect(1 + has_watchdog) if ranks.world_size() > 1 else [{}]
        if has_watchdog:
            connections[ranks.rank()] = watchdog.start(ranks.rank(), self.ranks, *for_watchdog)
        self.control = ControlPlane(ranks.rank(), connections)
        if has_watchdog:
            atexit.register(watchdog.announce_exit, self.control, ranks.rank())

    def _connect(self, count: int) -> list[dict[int, socket.socket]]:
        """Connect with the parent and the children `count` times: for the rank, and for its watchdog."""
        with ExitStack() as stack:
            servers = [stack.enter_context(network.listen()) for _ in range(count)]
            local = _Listener(
                self.ranks, network.local_host(), [server.getsockname()[1] for server in servers]
            )
            secret, published = reduce_over_job(
                "connecting", lambda: local, lambda by_rank: [secrets.token_hex(16), by_rank]
            )
            listeners = list(map(_Listener._make, published))
            self.pipelines = [members for rank, (members, _, _) in enumerate(listeners) if members[0] == rank]
            self._parent, self._children = neighbors(ranks.rank(), self.pipelines)
            parents: list[Peer | None] = [None] * count
            if self._parent is not None:
                _, host, ports = listeners[self._parent]
                parents = [Peer(self._parent, host, port) for port in ports]
            try:
                return [
                    connect(ranks.rank(), server, parent, self._children, secret)
                    for server, parent in zip(servers, parents, strict=True)
                ]
            except OSError as error:
                peers = [peer for peer in (self._parent, *self._children) if peer is not None]
                raise PipelineError(
                    f"rank {ranks.rank()}",
                    f"it cannot connect with the ranks {peers} ({error})",
                    "The hosts must be able to open TCP connections to each other, on any port",
                ) from error

    def broadcast(self, topic: Topic[Value], value: Value) -> Value:
        """The value of the pipeline's first rank, which does not wait."""
        if self.position:
            value = self.control.recv(self.ranks[self.position - 1], topic)
        for peer in self._next:
            self.control.send(peer, topic, value)
        return value

    def gather(self, topic: Topic[list[Value]], values: list[Value]) -> list[Value]:
        """The first rank gets the values of all, once all have called this."""
        for peer in self._next:
            values = values + self.control.recv(peer, topic)
        if self.position:
            self.control.send(self.ranks[self.position - 1], topic, values)
        return values

    def is_true_on_all(self, value: bool) -> bool:
        votes = self.gather(_VOTES, [value])
        return self.broadcast(_VERDICT, all(votes))

    def wait_for_other_pipelines(self) -> None:
        """A barrier of the first ranks. In an all-reduce gloo would time out, and a device could hang."""
        first_ranks = [child for child in self._children if child not in self.ranks]
        for child in first_ranks:
            self.control.recv(child, _ARRIVED)
        if self._parent is not None:
            self.control.send(self._parent, _ARRIVED, None)
            self.control.recv(self._parent, _RELEASED)
        for child in first_ranks:
            self.control.send(child, _RELEASED, None)
