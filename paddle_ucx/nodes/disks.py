"""Which ranks see the same folder. A node, in this package, is a set of ranks that do."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from paddle_ucx import storage
from paddle_ucx.backend import network
from paddle_ucx.backend.network import Route
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import UnavailableError

Value = TypeVar("Value")

_TASK = "finding the ranks' disks"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class Disks:
    """The nodes of one folder. Each one's leader, its lowest rank, alone commits, copies and deletes."""

    count: int = 1
    node: int = 0  # this rank's. Rank 0's is 0.
    leader: int = 0  # of this rank's node
    is_leader: bool = True
    leaders: Sequence[int] = (0,)  # known to the leaders, and so are their routes
    routes: Sequence[Route] = ()
    node_of_rank: Sequence[int] = (0,)  # known to rank 0

    @property
    def is_shared(self) -> bool:
        return self.count == 1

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


# By folder, with the name of the probe that has found them.
_known: dict[Path, tuple[str, Disks]] = {}


def disks_of(folder: Path) -> Disks:
    """A collective call, for a folder that holds checkpoints. Ranks may have it at different paths."""
    coordinator = current_coordinator()
    if coordinator.world_size == 1:
        return Disks()
    real = storage.real_path(folder.absolute())
    probe, _ = _known.get(real, (None, None))
    if not coordinator.reduce(_TASK, lambda: probe, lambda by_rank: bool(probe) and set(by_rank) == {probe}):
        _known[real] = _probe(real)
    return _known[real][1]


def _probe(folder: Path) -> tuple[str, Disks]:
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

    def identify() -> tuple[int, Route | None]:
        if not may_be_separate:
            return 0, None
        return int(storage.read_bytes(folder / name)), network.route_to_master()

    name, is_first_on_host = coordinator.run_on_rank0(_TASK, make_first)
    may_be_separate = is_first_on_host and not storage.is_networked(folder)
    try:
        coordinator.run(_TASK, make_if_absent)
        count, node, leader, leaders, routes, node_of_rank = coordinator.scatter(_TASK, identify, _group)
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
    routes = [Route(*ends) for ends in routes]
    return name, Disks(count, node, leader, leader == coordinator.rank, leaders, routes, node_of_rank)


def _group(by_rank: list[tuple[int, Route | None]]) -> list[tuple[Any, ...]]:
    leader_of: dict[int, int] = {}
    for rank, (maker, _) in enumerate(by_rank):
        leader_of.setdefault(maker, rank)
    numbers = {maker: node for node, maker in enumerate(leader_of)}
    leaders, node_of_rank = list(leader_of.values()), [numbers[maker] for maker, _ in by_rank]
    routes = [by_rank[rank][1] for rank in leaders] if len(leaders) > 1 else []
    return [
        (len(leaders), node, rank, leaders, routes, [] if rank else node_of_rank)
        if leaders[node] == rank
        else (len(leaders), node, leaders[node], [], [], [])
        for rank, node in enumerate(node_of_rank)
    ]
