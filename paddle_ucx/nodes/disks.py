"""Which ranks see the same folder. A node, in this package, is a set of ranks that do."""

import json
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from paddle_ucx import storage
from paddle_ucx.backend import network, store
from paddle_ucx.backend.network import Route
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator
from paddle_ucx.errors import UnavailableError

Value = TypeVar("Value")

_TASK = "finding the ranks' disks"
_log = logging.getLogger("paddle_ucx")


class Peer(NamedTuple):
    """The leader of a node."""

    rank: int
    route: Route


@dataclass(frozen=True)
class Disks:
    """The nodes of one folder. Each one's leader, its lowest rank, alone commits, copies and deletes."""

    count: int = 1
    node: int = 0  # this rank's. Rank 0's is 0.
    leader: int = 0  # of this rank's node
    is_leader: bool = True
    node_of_rank: Sequence[int] = (0,)  # known to rank 0
    probe: str = ""  # the name of the file that has found them

    @property
    def is_shared(self) -> bool:
        return self.count == 1

    @cached_property
    def leaders(self) -> list[int]:
        """On rank 0: that of each node."""
        return [ranks[0] for ranks in self.by_node(range(len(self.node_of_rank)))]

    def peer(self, node: int) -> Peer:
        """From the store, since a leader needs only a few of the others."""
        return _peer(self.probe, node)

    def of_leaders(self, by_rank: Sequence[Value]) -> list[Value]:
        """On rank 0: what the leaders have sent in a round."""
        return [by_rank[rank] for rank in self.leaders]

    def by_node(self, by_rank: Sequence[Value]) -> list[list[Value]]:
        """On rank 0: what the ranks of each node have sent in a round."""
        values: list[list[Value]] = [[] for _ in range(self.count)]
        for node, value in zip(self.node_of_rank, by_rank, strict=True):
            values[node].append(value)
        return values

    def to_leaders(self, by_node: Sequence[Value], others: Value) -> list[Value]:
        """On rank 0: the answers of a `scatter`."""
        return [
            by_node[node] if self.leaders[node] == rank else others
            for rank, node in enumerate(self.node_of_rank)
        ]

    def run_on_leaders(self, task: str, work: Callable[[], Value]) -> Value | None:
        """A collective call. The result stays on its rank."""
        return current_coordinator().run(task, lambda: work() if self.is_leader else None)


_known: dict[Path, Disks] = {}


def disks_of(folder: Path) -> Disks:
    """A collective call, for a folder that holds checkpoints. Ranks may have it at different paths."""
    coordinator = current_coordinator()
    if coordinator.world_size == 1:
        return Disks()
    real = storage.real_path(folder.absolute())
    probe = _known[real].probe if real in _known else None
    if not coordinator.reduce(_TASK, lambda: probe, lambda by_rank: bool(probe) and set(by_rank) == {probe}):
        _known[real] = _probe(real)
    return _known[real]


def _probe(folder: Path) -> Disks:
    """Rank 0 makes a file. On each disk that lacks it one rank makes it too, and puts its number in."""
    coordinator = current_coordinator()

    def make(name: str) -> None:
        storage.make_folder(folder)
        storage.write_file(folder / name, str(coordinator.rank).encode())

    def make_first() -> tuple[str, bool]:
        make(name := f".ucx-probe.{secrets.token_hex(4)}")
        return name, not storage.is_networked(folder)

    def make_if_absent() -> None:
        if may_be_separate:
            with suppress(FileExistsError):
                make(name)
        elif not storage.wait_until_visible(folder / name):
            # A mount may be missing, or slow to show a file. Two leaders in one folder would ruin its saves.
            raise UnavailableError(
                folder,
                "the ranks do not see the same folder, and it is not on a local disk of each host",
                "Mount the same storage on all hosts, or name a folder on the hosts' own disks",
            )

    def identify() -> int:
        return int(storage.read_bytes(folder / name)) if may_be_separate else 0

    def announce() -> None:
        with store.temporary() as connection, connection.watched():
            connection.set(f"nodes/{name}/{node}", json.dumps(Peer(leader, network.route_to_master())))

    name, is_first_on_host = coordinator.run_on_rank0(_TASK, make_first)
    may_be_separate = is_first_on_host and not storage.is_networked(folder)
    try:
        coordinator.run(_TASK, make_if_absent)
        count, node, leader, node_of_rank = coordinator.scatter(_TASK, identify, _group)
    finally:
        if not coordinator.rank or may_be_separate:
            with suppress(OSError):
                storage.delete(folder / name)
    if count > 1 and not coordinator.rank:
        _log.warning(
            "The ranks have %s on %d separate disks. Each file of a checkpoint is kept on two of them.",
            folder,
            count,
        )
    disks = Disks(count, node, leader, leader == coordinator.rank, node_of_rank.get() or (), name)
    if not disks.is_shared:
        disks.run_on_leaders(_TASK, announce)
    return disks


def _group(makers: list[int]) -> list[tuple[int, int, int, Rank0Only[list[int]]]]:
    leader_of: dict[int, int] = {}
    for rank, maker in enumerate(makers):
        leader_of.setdefault(maker, rank)
    numbers = {maker: node for node, maker in enumerate(leader_of)}
    node_of_rank = Rank0Only([numbers[maker] for maker in makers])
    answers = {maker: (len(numbers), numbers[maker], leader_of[maker], node_of_rank) for maker in numbers}
    return [answers[maker] for maker in makers]


@cache
def _peer(probe: str, node: int) -> Peer:
    with store.temporary() as connection, connection.watched():
        rank, route = json.loads(connection.get(f"nodes/{probe}/{node}"))
    return Peer(rank, Route(*route))
