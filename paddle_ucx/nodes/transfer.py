"""Copying files between the nodes' leaders, over gloo groups of two ranks."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import network
from paddle_ucx.backend.links import Link
from paddle_ucx.backend.protocols import Array
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.files import OpenFile, is_inside
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.nodes import routing
from paddle_ucx.nodes.disks import Disks, Peer
from paddle_ucx.nodes.routing import Delivery, Edge

_TASK = "copying files between nodes"
# The tags of messages without bytes. That of any other is their digest.
_END_OF_FILE, _GIVEN_UP = 0, 1

# By the ranks at their ends. Paddle never frees a group, so they serve the whole job.
_links: dict[Edge, Link] = {}


class Plan(NamedTuple):
    """One rank's part in a transfer, as rank 0 sends it."""

    name: str  # new in the job
    steps: int
    deliveries: list[Delivery]  # one that all nodes want names none


def plans_for_ranks(disks: Disks, planned: list[Delivery]) -> list[Plan]:
    """On rank 0: the answers of a `scatter`."""
    name, steps = secrets.token_hex(8), routing.step_count(planned)
    by_node, distinct = routing.for_each_node(planned, disks.count), dict[tuple[int, ...], Plan]()

    def plan_of(own: list[Delivery]) -> Plan:
        """Nodes that take part in the same deliveries get one object, which is encoded once."""
        if (key := tuple(map(id, own))) not in distinct:
            short = [Delivery(nodes if len(nodes) < disks.count else [], bundles) for nodes, bundles in own]
            distinct[key] = Plan(name, steps, short)
        return distinct[key]

    return disks.to_leaders(list(map(plan_of, by_node)), Plan(name, steps, []))


def connect(disks: Disks, sent_plan: Any) -> list[dict[Edge, list[str]]]:
    """A collective call, which makes the links that a plan needs. Returns this rank's part in each step."""
    plan = Plan(*sent_plan)
    planned = [Delivery(wanting or range(disks.count), bundles) for wanting, bundles in plan.deliveries]
    steps = routing.schedule(planned, disks.node, plan.steps)

    def make_links() -> None:
        # Each waits for its peer. Any order that all share avoids a deadlock, and a random one a long queue.
        edges = {edge for step in steps for edge in step if _ranks_of(disks, edge) not in _links}
        for edge in sorted(edges, key=lambda edge: checksums.digest([repr(edge).encode()])):
            host = network.listening_host(disks.peer(disks.node).route, [_other_end(disks, edge).route])
            with _naming_peer(disks, edge):
                link = Link(f"{plan.name}/{edge[0]}-{edge[1]}", edge[0] == disks.node, host)
            _links[_ranks_of(disks, edge)] = link

    if steps:
        _run_together(make_links)
    return steps


def carry_out(disks: Disks, sent_plan: Any, folder: Path | None) -> list[str]:
    """A collective call. Leaders send from `folder` and receive into it. Returns the new, unsynced files."""
    steps = connect(disks, sent_plan)

    def use(edge: Edge, names: list[str]) -> None:
        assert folder is not None
        if unsafe := [name for name in names if not is_inside(name)]:
            raise CheckpointError(unsafe[0], "it lies outside the checkpoint", "Use another checkpoint")
        with _naming_peer(disks, edge):
            move = _send if edge[0] == disks.node else _receive
            move(_links[_ranks_of(disks, edge)], [folder / name for name in names])

    def run_step(step: dict[Edge, list[str]]) -> None:
        run_all([partial(use, *entry) for entry in step.items()], max(1, len(step)), "ucx-transfer")

    # A round after each step, since gloo would not wait long for a node that is still busy with the last.
    for step in steps:
        _run_together(partial(run_step, step))
    return [name for step in steps for edge, names in step.items() if edge[1] == disks.node for name in names]


def _run_together(work: Callable[[], None]) -> None:
    try:
        current_coordinator().run(_TASK, work)
    except BaseException:
        _links.clear()  # on every rank, since a failure ruins a link at both ends
        raise


def _ranks_of(disks: Disks, edge: Edge) -> Edge:
    return disks.peer(edge[0]).rank, disks.peer(edge[1]).rank


def _other_end(disks: Disks, edge: Edge) -> Peer:
    return disks.peer(edge[edge[0] == disks.node])


@contextmanager
def _naming_peer(disks: Disks, edge: Edge) -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise UnavailableError(
            f"rank {_other_end(disks, edge).rank}",
            f"files cannot be exchanged with it ({error})",
            "See that rank's log. Set GLOO_SOCKET_IFNAME if the hosts have several networks",
        ) from None


def _send(link: Link, paths: Iterable[Path]) -> None:
    try:
        for path in paths:
            with OpenFile(path) as file:
                for offset in range(0, size := file.fingerprint.size, len(link.buffer)):
                    piece = link.buffer[: size - offset]
                    file.read_into([piece], offset, len(piece))
                    link.send(len(piece), _digest(piece))
            link.send(0, _END_OF_FILE)
    except CheckpointError:
        link.send(0, _GIVEN_UP)
        raise


def _receive(link: Link, paths: list[Path]) -> None:
    pieces = _pieces(link, len(paths))
    try:
        for path in paths:
            storage.make_folder(path.parent)
            storage.delete(path)
            with closing(storage.create(path)) as file:
                offset = 0
                while len(piece := next(pieces)):
                    file.write([piece], offset)
                    offset += len(piece)
    except StopIteration:
        pass  # the sender has given up, and reports why
    finally:
        for _ in pieces:  # or after a full disk the sender would wait, and then blame the network
            pass


def _pieces(link: Link, file_count: int) -> Iterator[Array]:
    """An empty one ends a file."""
    while file_count:
        piece, tag = link.receive()
        if not len(piece) and tag == _GIVEN_UP:
            return
        if len(piece) and tag != _digest(piece):
            raise ConnectionError("bytes have changed on their way")
        file_count -= not len(piece)
        yield piece


def _digest(piece: Array) -> int:
    return int(checksums.digest([piece]), 16) >> 1
