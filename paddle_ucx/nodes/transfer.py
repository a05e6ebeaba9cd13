"""Copying files between the nodes' leaders, over gloo groups of two ranks."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import network
from paddle_ucx.backend.links import Link
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.distributed.coordinator import current_coordinator, first_reason
from paddle_ucx.errors import UnavailableError
from paddle_ucx.nodes import file_stream, routing
from paddle_ucx.nodes.disks import Disks, Peer
from paddle_ucx.nodes.file_stream import Contents
from paddle_ucx.nodes.routing import Bundle, Delivery, Edge

Step = dict[Edge, list[str]]

_TASK = "copying files between nodes"
_ATTEMPTS = 5

# By the ranks at their ends. Paddle never frees a group, so they serve the whole job.
_links: dict[Edge, Link] = {}


class Plan(NamedTuple):
    """One rank's part in a transfer, as rank 0 sends it."""

    name: str  # new in the job
    steps: int
    deliveries: list[Delivery]  # with a label for each bundle's names. One that all nodes want names none.
    contents: Contents  # of the bundles that it holds. The others' names come with their files.


def plans_for_ranks(disks: Disks, planned: list[Delivery]) -> list[Plan]:
    """On rank 0: the answers of a `scatter`."""
    contents: list[Contents] = [{} for _ in range(disks.count)]
    labels = map(str, count())

    def labelled(bundle: Bundle) -> Bundle:
        label = next(labels)
        for node in bundle.holders:
            contents[node][label] = list(bundle.names)
        return Bundle(bundle.holders, [label])

    planned = [Delivery(wanting, list(map(labelled, bundles))) for wanting, bundles in planned]
    name, steps = secrets.token_hex(8), routing.step_count(planned)
    plans = [
        Plan(
            name,
            steps,
            [Delivery(nodes if len(nodes) < disks.count else [], bundles) for nodes, bundles in own],
            held,
        )
        for own, held in zip(routing.for_each_node(planned, disks.count), contents, strict=True)
    ]
    return disks.to_leaders(plans, Plan(name, steps, [], {}))


def connect(disks: Disks, sent_plan: Any) -> None:
    """A collective call, which makes the links that a plan needs."""
    _connect(disks, Plan(*sent_plan).name, _steps_of(disks, Plan(*sent_plan)))


def carry_out(disks: Disks, sent_plan: Any, folder: Path | None) -> list[str]:
    """A collective call. Leaders send from `folder` and receive into it. Returns the new, unsynced files."""
    plan, failures = Plan(*sent_plan), 0
    steps = _steps_of(disks, plan)
    _connect(disks, plan.name, steps)
    # A round after each step, since gloo would not wait long for a node that is still busy with the last.
    for number, step in enumerate(steps):
        # On a device, a training thread that waits in `item()` keeps the GIL from a background save. That can
        # outlast gloo's patience, and the round's is far longer.
        while reason := _try_step(disks, step, folder, plan.contents):
            if (failures := failures + 1) == _ATTEMPTS:
                raise UnavailableError(
                    _TASK, reason, "Check those ranks' disks, and the network between them"
                )
            _connect(disks, f"{plan.name}.{failures}", steps[number:])
    received = (labels for step in steps for edge, labels in step.items() if edge[1] == disks.node)
    return [name for labels in received for label in labels for name in plan.contents[label]]


def _steps_of(disks: Disks, plan: Plan) -> list[Step]:
    planned = [Delivery(wanting or range(disks.count), bundles) for wanting, bundles in plan.deliveries]
    return routing.schedule(planned, disks.node, plan.steps)


def _connect(disks: Disks, name: str, steps: list[Step]) -> None:
    def make_link(edge: Edge) -> Link:
        peer = _other_end(disks, edge)
        host = network.listening_host(disks.peer(disks.node).route, [peer.route])
        try:
            return Link(f"{name}/{edge[0]}-{edge[1]}", edge[0] == disks.node, host)
        except ConnectionError as error:
            raise UnavailableError(
                f"rank {peer.rank}",
                f"gloo cannot connect to it ({error})",
                "Set GLOO_SOCKET_IFNAME to an interface that joins the hosts",
            ) from None

    def make_links() -> None:
        # Each waits for its peer. Any order that all share avoids a deadlock, and a random one a long queue.
        edges = {edge for step in steps for edge in step if _ranks_of(disks, edge) not in _links}
        for edge in sorted(edges, key=lambda edge: checksums.digest([repr(edge).encode()])):
            _links[_ranks_of(disks, edge)] = make_link(edge)

    if steps:
        with _dropping_links_on_failure():
            current_coordinator().run(_TASK, make_links, has_collectives=True)


def _try_step(disks: Disks, step: Step, folder: Path | None, contents: Contents) -> str | None:
    """A collective call. Returns why a link has failed on some rank, and raises for anything else."""

    def use(edge: Edge, labels: list[str]) -> str | None:
        assert folder is not None
        move, ends = (
            file_stream.send if edge[0] == disks.node else file_stream.receive,
            _ranks_of(disks, edge),
        )
        try:
            move(_links[ends], folder, labels, contents)
        except ConnectionError as error:
            return f"rank {ends[0]} could not send to rank {ends[1]} ({error})"
        return None

    def use_all() -> str | None:
        tasks = [partial(use, *entry) for entry in step.items()]
        return first_reason(run_all(tasks, max(1, len(tasks)), "ucx-transfer"))

    with _dropping_links_on_failure():
        if reason := current_coordinator().reduce(_TASK, use_all, first_reason):
            _links.clear()
    return reason


@contextmanager
def _dropping_links_on_failure() -> Iterator[None]:
    """On every rank, since a failure ruins a link at both ends."""
    try:
        yield
    except BaseException:
        _links.clear()
        raise


def _ranks_of(disks: Disks, edge: Edge) -> Edge:
    return disks.peer(edge[0]).rank, disks.peer(edge[1]).rank


def _other_end(disks: Disks, edge: Edge) -> Peer:
    return disks.peer(edge[edge[0] == disks.node])
