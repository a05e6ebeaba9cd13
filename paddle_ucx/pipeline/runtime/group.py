"""The ranks of one pipeline, and how they begin and end a step together."""

import atexit
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle_ucx.backend import fleet_pipeline, groups, network, ranks
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, PipelineError
from paddle_ucx.pipeline.runtime import watchdog
from paddle_ucx.pipeline.runtime.connections import Caller, Listener, call
from paddle_ucx.pipeline.runtime.control_plane import ControlPlane, Topic, Value, neighbors, parents_in_tree

_VOTES, _VERDICT = Topic[list[bool]]("votes"), Topic[bool]("verdict")
_ARRIVED = Topic[None]("arrived")


def reduce_over_job(
    task: str, work: Callable[[], Any], combine: Callable[[list[Any]], Any], *, has_collectives: bool = False
) -> Any:
    """The coordinator's `reduce`, with the class of error that the pipeline's callers catch."""
    with _as_pipeline_errors():
        return current_coordinator().reduce(task, work, combine, has_collectives=has_collectives)


@contextmanager
def _as_pipeline_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise PipelineError(error.subject, error.cause, error.remedy) from None


def _share_with_neighbors(pipelines: list[list[int]], work: Callable[[], Any]) -> dict[int, Any]:
    """A collective call. A rank gets the results of itself, its parent and its children."""

    def deal(by_rank: list[Any]) -> list[list[tuple[int, Any]]]:
        answers = [[(rank, result)] for rank, result in enumerate(by_rank)]
        for child, parent in parents_in_tree(pipelines).items():
            answers[child].append((parent, by_rank[parent]))
            answers[parent].append((child, by_rank[child]))
        return answers

    with _as_pipeline_errors():
        return dict(current_coordinator().scatter("connecting", work, deal))


class PipelineGroup:
    """This rank's pipeline, with collectives over the control plane. All ranks make theirs at once."""

    def __init__(self) -> None:
        self.ranks = fleet_pipeline.pipeline_ranks()
        self.position = self.ranks.index(ranks.rank())
        self.pipelines = fleet_pipeline.all_pipelines()  # of the job
        self._parent: int | None = None
        self._children: list[int] = []
        self._next = self.ranks[self.position + 1 : self.position + 2]  # empty on the last rank
        has_watchdog = ranks.world_size() > 1 and not groups.is_gloo()  # gloo's calls time out
        connections, *for_watchdog = self._connect(has_watchdog) if ranks.world_size() > 1 else [{}]
        if has_watchdog:
            connections[ranks.rank()] = watchdog.start(ranks.rank(), self.ranks, *for_watchdog)
        self.control = ControlPlane(ranks.rank(), connections)
        if has_watchdog:
            atexit.register(watchdog.announce_exit, self.control, ranks.rank())

    def _connect(self, has_watchdog: bool) -> list[dict[int, socket.socket]]:
        """The connections with the parent and the children: the rank's, and its watchdog's if it has one.

        Each step is a round of the coordinator, so that all ranks raise what goes wrong on one.
        """
        rank = ranks.rank()
        secret = reduce_over_job("connecting", lambda: None, lambda _: secrets.token_hex(32)).encode()
        ends = _share_with_neighbors(self.pipelines, network.route_to_master)
        routes = {neighbor: network.Route(*route) for neighbor, route in ends.items()}
        self._parent, self._children = neighbors(rank, self.pipelines)
        users = [False, True] if has_watchdog else [False]
        connections: list[dict[int, socket.socket]] = [{} for _ in users]
        listeners: list[Listener] = []

        def listen() -> network.Address | None:
            if not self._children:
                return None
            host = network.listening_host(routes[rank], [routes[child] for child in self._children])
            callers = [Caller(child, for_watchdog) for child in self._children for for_watchdog in users]
            listeners.append(Listener(rank, host, callers, secret))
            return listeners[0].address

        def call_parent() -> None:
            if (parent := self._parent) is not None:
                host, port = addresses[parent]
                address = network.calling_host(routes[rank], routes[parent], host), port
                for for_watchdog in users:
                    connections[for_watchdog][parent] = call(
                        Caller(rank, for_watchdog), parent, address, secret
                    )

        try:
            addresses = _share_with_neighbors(self.pipelines, listen)
            reduce_over_job("connecting", call_parent, lambda _: None)
        finally:
            for listener in listeners:
                listener.close()
                for (child, for_watchdog), connection in sorted(listener.connections.items()):
                    connections[for_watchdog][child] = connection
        return connections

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

    def meet_other_pipelines(self, topic: Topic[Value], value: Value) -> Value:
        """A barrier of the first ranks, at which all get rank 0's value.

        In an all-reduce gloo would time out, and a device could hang.
        """
        first_ranks = [child for child in self._children if child not in self.ranks]
        for child in first_ranks:
            self.control.recv(child, _ARRIVED)
        if self._parent is not None:
            self.control.send(self._parent, _ARRIVED, None)
            value = self.control.recv(self._parent, topic)
        for child in first_ranks:
            self.control.send(child, topic, value)
        return value
