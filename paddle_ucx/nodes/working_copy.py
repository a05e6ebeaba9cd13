"""A temporary folder on each node, in which its ranks read a checkpoint that lies on many.

It starts with all small files, and the first bytes of each large one, which hold its header. That is enough
to plan a resume at any layout. A node then fetches only the large files that its ranks' plans name.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

from paddle_ucx import storage
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import ExplainedError
from paddle_ucx.nodes import inventory, routing, transfer
from paddle_ucx.nodes.disks import Disks
from paddle_ucx.nodes.heads import HEADS, NotFetchedError, StorageWithHeads
from paddle_ucx.nodes.inventory import Inventory, Needed
from paddle_ucx.nodes.transfer import Plan
from paddle_ucx.storage.names import scratch_for
from paddle_ucx.storage.replacing import link_all

Result = TypeVar("Result")

_TASK = "gathering a checkpoint"
_PARTIAL_ATTEMPTS = 2

_open: list["WorkingCopy"] = []


class WorkingCopy:
    """This node's copy. Making one is a collective call, and so is each method."""

    def __init__(self, disks: Disks, path: Path, held: Inventory, cleanup: ExitStack) -> None:
        coordinator, self._disks = current_coordinator(), disks
        real = storage.real_path(path.absolute())
        # Its name ends with the checkpoint's, so the next save clears it away after a kill.
        self.folder = real.parent / coordinator.run_on_rank0(_TASK, lambda: scratch_for(path).name)
        self._holders = held.holders.get() or {}  # on rank 0
        if disks.is_leader:
            cleanup.callback(storage.discard, self.folder)
        plan = coordinator.scatter(_TASK, lambda: self._link(held), self._plan_start)
        transfer.carry_out(disks, plan, self.folder)
        self._storage = coordinator.run(_TASK, lambda: StorageWithHeads(self.folder))
        storage.register(self.folder, self._storage)
        cleanup.callback(storage.unregister, self.folder)

    def fetch(self, names: Iterable[str] | None = None) -> None:
        """Make these files, or all, complete on this rank's node. Only then can a library open them."""

        def absent() -> list[str]:
            return self._storage.absent(self._storage.sizes if names is None else names)

        def plan(sent: dict[int, list[str]], firsts: list[int]) -> list[Plan]:
            wanting: dict[str, list[int]] = defaultdict(list)
            for node, lists in enumerate(self._disks.by_node(firsts)):
                for name in set().union(*(sent[first] for first in set(lists))):
                    wanting[name].append(node)
            planned = routing.deliveries(self._holders, wanting)
            return transfer.plans_for_ranks(self._disks, planned)

        coordinator = current_coordinator()
        wanted = coordinator.run(_TASK, absent)
        transfer.carry_out(self._disks, coordinator.scatter_unique(_TASK, wanted, plan), self.folder)

    def run(self, resume: Callable[[], Result]) -> Result:
        """Repeat a collective call that has read a file which no plan had named, such as for an `extra`."""
        for attempt in range(1, _PARTIAL_ATTEMPTS + 1):
            try:
                return resume()
            except NotFetchedError:
                self.fetch(self._storage.missed if attempt < _PARTIAL_ATTEMPTS else None)
        return resume()

    def _link(self, held: Inventory) -> list[str]:
        """Returns the large files, of which it has made the heads."""
        if not self._disks.is_leader:
            return []
        storage.make_folder(self.folder)
        link_all((source, self.folder / name) for name, source in held.files.items())
        listed = held.manifest.files if held.manifest else {}
        large = {name: size for name in held.files if (size := _head_size(name, listed.get(name)))}
        for name, size in large.items():
            storage.make_folder((head := self.folder / HEADS / name).parent)
            with closing(storage.create(head)) as file:
                file.write([storage.read_bytes(self.folder / name, size)], 0)
        return list(large)

    def _plan_start(self, by_rank: list[list[str]]) -> list[Plan]:
        large, everyone = set().union(*by_rank), range(self._disks.count)
        holders = {f"{HEADS}/{name}" if name in large else name: held for name, held in self._holders.items()}
        planned = routing.deliveries(holders, dict.fromkeys(holders, everyone))
        return transfer.plans_for_ranks(self._disks, planned)


@contextmanager
def gathered(path: Path, needed: Needed) -> Iterator[WorkingCopy | None]:
    """A collective block. None if all ranks can read the checkpoint at `path`, or none has a manifest."""
    disks = inventory.disks_holding(path.absolute().parent, lambda: [path])
    if not (disks and (held := inventory.locate(disks, path, needed))):
        yield None
        return
    with ExitStack() as cleanup:
        _open.append(copy := WorkingCopy(disks, path, held, cleanup))
        cleanup.callback(_open.remove, copy)
        try:
            yield copy
        except ExplainedError as error:
            subject, cause = (
                text.replace(str(copy.folder), str(path)) for text in (error.subject, error.cause)
            )
            raise type(error)(subject, cause, error.remedy).with_traceback(error.__traceback__) from None
        current_coordinator().barrier(_TASK)  # before the leader deletes what its ranks still read


def fetch(paths: Callable[[], Iterable[Path]]) -> None:
    """Before reading files. A collective call while a working copy is open, and otherwise nothing."""
    for copy in _open:
        inside = (path for path in set(paths()) if path.is_relative_to(copy.folder))
        copy.fetch([path.relative_to(copy.folder).as_posix() for path in inside])


def _head_size(name: str, listed: Checksums | None) -> int:
    """0 for a file that is fetched at once: a small one, or a pickle, which has no header at its start."""
    if not listed or listed.size <= CHUNK_BYTES or not name.endswith(".safetensors"):
        return 0
    return int(listed.head.partition(":")[0]) if listed.head else CHUNK_BYTES
