"""Planning and writing the tensors of a save among the ranks, for `save` and for the trainers alike."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx.backend import ranks
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io import portions
from paddle_ucx.checkpoint.io import snapshot as snapshots
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.digests import Digests
from paddle_ucx.checkpoint.io.portions import Range
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.io.staging import Staging, identity
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.planning.save import REPLICAS_DIFFER, Holdings
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator
from paddle_ucx.errors import some_of
from paddle_ucx.state import pretrained, tensor_files
from paddle_ucx.state.pretrained import Conversion
from paddle_ucx.state.replicas import Plans, SavePlanner
from paddle_ucx.state.save_layout import Rules
from paddle_ucx.state.shards import Parts
from paddle_ucx.state.tensor_files import MemoryOf, OwnPart
from paddle_ucx.storage import shared_files
from paddle_ucx.storage.registry import is_local

_TASK = "taking a snapshot"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class Layout:
    """Who writes what, and what that is for this rank."""

    plans: Plans
    live: MemoryOf

    @cached_property
    def files(self) -> dict[str, OwnPart]:
        """Ask first within a round, since it may fail on one rank alone."""
        files = {name: file for plan in self.plans.local.values() for name, file in plan.files.items()}
        return {name: tensor_files.own_part(name, file, self.live) for name, file in files.items()}

    @property
    def conversion(self) -> Conversion | None:
        """On rank 0, the form in which the model is stored."""
        return self.plans.overall.conversion if self.plans.overall else None


class PartWriter:
    """Making one is a collective call, and so is `write`, which may run on another thread.

    Args:
        model: The one whose library should be able to read the files.
        shared_folder: The folder that `write` will get, if all ranks share it.
    """

    def __init__(self, parts: Parts, model: Any = None, shared_folder: Path | None = None) -> None:
        self._digests = Digests()
        self._snapshot: Snapshot | None = None
        self._planner = SavePlanner(
            {part: Holdings.of({key: held[key].request for key in held}) for part, held in parts.items()},
            _rules_for(model, shared_folder),
            partial(pretrained.conversion_of, model),
            partial(_digests_of, parts, self._digests, self._digests.of_head),
            partial(_digests_of, parts, self._digests, self._digests.of_all),
        )
        self.layout = Layout(self._planner.expected_plans(), partial(_memory_of, parts))

    def add_to(self, snapshot: Snapshot, is_stable: Callable[[Memory], bool]) -> bool:
        """A collective call, which has `write` take the values of this moment. False if a host lacks room."""

        def add() -> tuple[bool, ...]:
            written, _ = self._to_copy()
            if snapshot.add(written, is_stable) is None:
                return True, False, False
            copied = set(map(identity, written))
            # Should one of these turn out to differ from its writer's, this rank has to write all of it.
            unwritten = [memory for memory in self._compared() if identity(memory) not in copied]
            return False, *snapshot.hold(unwritten, is_stable)

        lacks_room, *waits = current_coordinator().reduce(
            _TASK, add, lambda by_rank: list(map(any, zip(*by_rank, strict=True)))
        )
        if lacks_room:
            return False
        snapshot.block(*waits)
        self._snapshot = snapshot
        return True

    def write(self, task: str, folder: Path, threads: int | None) -> dict[str, Checksums]:
        """Then `layout` is the one that was written, which is another if replicas turn out to differ."""
        if self._snapshot:
            return self._write_snapshot(self._snapshot, task, folder, threads)
        coordinator, expected = current_coordinator(), self.layout

        def write(files: Mapping[str, OwnPart]) -> dict[str, Checksums]:
            written = tensor_files.write(folder, files, self._live, self._live, threads, self._digests.read)
            for memory in self._compared():  # those that it has not written, while other ranks still write
                self._digests.of_all(memory)
            return written

        def remove_changed() -> dict[str, Checksums]:
            # Another rank's bytes in a shared file may be the ones that differ.
            alone = {name: own for name, own in expected.files.items() if not own.portion}
            kept = {name: written[name] for name, own in alone.items() if self.layout.files.get(name) == own}
            for name in written.keys() - kept.keys():
                storage.delete(folder / name)
            return kept

        written = self._write_on_all(task, lambda: write(expected.files))
        if (plans := self._planner.corrected_plans()) is None:
            return written
        self.layout = replace(expected, plans=plans)
        # On all ranks before any writes again, since a file's name may pass to another rank.
        kept = coordinator.run(task, remove_changed)
        missing = {name: own for name, own in self.layout.files.items() if name not in kept}
        return kept | self._write_on_all(task, lambda: write(missing))

    def tables(self) -> dict[str, Any]:
        """The manifest's `parts`, on rank 0."""
        tables = self.layout.plans.overall.tables if self.layout.plans.overall else {}
        warn_of_per_rank({key: why for table in tables.values() for key, why in table["per_rank"].items()})
        return dict(tables)

    def indexes(self) -> dict[str, bytes]:
        """The unified indexes by name, on rank 0."""
        return dict(self.layout.plans.overall.indexes) if self.layout.plans.overall else {}

    def _write_on_all(self, task: str, write: Callable[[], dict[str, Checksums]]) -> dict[str, Checksums]:
        """Each rank gets the checksums of its own files, and rank 0 also those of the shared ones."""
        own: dict[str, Checksums] = {}

        def write_portions() -> dict[str, Any] | None:
            own.update(write())
            shared = {name: portion for name in own if (portion := self.layout.files[name].portion)}
            return {name: (portion, own.pop(name)) for name, portion in shared.items()} or None

        def join(by_rank: list[Any]) -> Rank0Only[dict[str, Checksums]]:
            by_name = defaultdict(list)
            for sent in filter(None, by_rank):
                for name, written in sent.items():
                    by_name[name].append(written)
            return Rank0Only({name: portions.joined(name, by_name[name]) for name in by_name})

        joined = current_coordinator().reduce(task, write_portions, join).get()
        return own | (joined or {})

    def _write_snapshot(
        self, snapshot: Snapshot, task: str, folder: Path, threads: int | None
    ) -> dict[str, Checksums]:
        """The replicas are compared first, since training waits for that."""
        coordinator, planner = current_coordinator(), self._planner

        def digest() -> None:
            snapshot.complete()
            with snapshot.reading():
                sources = {identity(memory): snapshot.of(memory) for memory in self._compared()}
                self._digests.take_from(sources, thread_count(threads).start)

        def copy_of(part: str, key: str) -> Memory:
            return snapshot.of(self._live(part, key))

        def write() -> dict[str, Checksums]:
            files, read = self.layout.files, Staging(is_settled=True).read
            whole, ranges = self._to_copy()
            if snapshot.copy_held(whole) and snapshot.copy_ranges(ranges):
                snapshot.release()
                return tensor_files.write(folder, files, self._live, copy_of, threads, read)
            with snapshot.reading():
                written = tensor_files.write(folder, files, self._live, copy_of, threads, read)
                snapshot.release()
            return written

        coordinator.run(task, digest)
        if plans := planner.corrected_plans():
            self.layout = replace(self.layout, plans=plans)
        return self._write_on_all(task, write)

    def _live(self, part: str, key: str) -> Memory:
        return self.layout.live(part, key)

    def _compared(self) -> list[Memory]:
        return [self._live(part, key) for part, keys in self._planner.compared for key in keys]

    def _to_copy(self) -> tuple[list[Memory], dict[object, list[Range]]]:
        """Whole tensors, and by `identity` the ranges of large ones that this rank writes only in part."""
        whole = []
        ranges: dict[object, list[Range]] = defaultdict(list)
        for file, _, keys in self.layout.files.values():
            for key, own in keys.items():
                memory = self._live(file.part, key)
                left = memory.nbytes - sum(stop - start for start, stop in own) if own else 0
                if own and memory.strides is None and left > snapshots.EXTRA_BYTES:
                    ranges[identity(memory)] += own
                else:
                    whole.append(memory)
        return whole, ranges


def _memory_of(parts: Parts, part: str, key: str) -> Memory:
    return parts[part][key].memory


def _rules_for(model: Any, shared_folder: Path | None) -> Rules:
    if shared_folder is None:
        return Rules()
    # A library's trainer in one process reads only a part's first file, and does not miss the other weights.
    is_read_by_library = is_local(shared_folder) and pretrained.is_of_library(model)
    return Rules(shared_files.can_share(shared_folder), is_read_by_library)


def _digests_of(
    parts: Parts, digests: Digests, digest_of: Callable[[Memory], str], part: str, keys: Sequence[str]
) -> list[str]:
    position, texts = ranks.sharding_position(), []
    for shard in map(parts[part].__getitem__, keys):
        texts.append(digest_of(shard.memory))
        if shard.request.why_unknown:
            # Tells undeclared shards apart whose moments start alike, as those of rare words are zero.
            texts[-1] += f"{digests.of_head(shard.weight)} {position if shard.is_flat else 0}"
    return texts


def warn_of_per_rank(reasons: Mapping[str, str]) -> None:
    keys = defaultdict(list)
    for key, reason in reasons.items():
        keys[reason].append(key)
    for reason in keys:
        _warn_once(some_of(keys[reason]), reason)


@cache
def _warn_once(keys: str, reason: str) -> None:
    remedy = "Declare them with slices="
    if reason == REPLICAS_DIFFER:
        remedy = "Check what makes them drift, or declare them with slices= if they are shards or experts"
    _log.warning("%s can resume only at this parallel layout, since %s. %s.", keys, reason, remedy)
