"""Planning and writing the tensors of a save among the ranks, for `save` and for the trainers alike."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats import native
from paddle_ucx.checkpoint.formats.part_names import rank_file_name
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.io.staging import Staging, identity
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.planning.save import REPLICAS_DIFFER
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import some_of
from paddle_ucx.state import tensor_files
from paddle_ucx.state.pretrained import Conversion
from paddle_ucx.state.replicas import Plans, SavePlanner
from paddle_ucx.state.shards import Parts
from paddle_ucx.state.tensor_files import TensorFile

_TASK = "taking a snapshot"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class Layout:
    """Who writes what, in which form, and the files that this makes for this rank."""

    plans: Plans
    conversion: Conversion | None
    files: dict[str, TensorFile]


class PartWriter:
    """Making one is a collective call, and so is `write`, which may run on another thread."""

    def __init__(
        self, parts: Parts, conversion_for: Callable[[Plans], Conversion | None] = lambda plans: None
    ) -> None:
        self._parts, self._conversion_for = parts, conversion_for
        self._planner = SavePlanner(parts)
        self._snapshot: Snapshot | None = None
        self.layout = self._layout(self._planner.expected_plans())

    def add_to(self, snapshot: Snapshot, is_stable: Callable[[Memory], bool]) -> bool:
        """A collective call, which has `write` take the values of this moment. False if a host lacks room."""
        written = self._memories(self.layout.files)
        if not current_coordinator().reduce(_TASK, lambda: snapshot.add(written, is_stable) is not None, all):
            return False
        copied = set(map(identity, written))
        # Should one of these turn out to differ from its writer's, this rank has to write it.
        unwritten = [memory for memory in self._planner.compared() if identity(memory) not in copied]
        waits = current_coordinator().reduce(
            _TASK,
            lambda: snapshot.hold(unwritten, is_stable),
            lambda by_rank: list(map(any, zip(*by_rank, strict=True))),
        )
        snapshot.block(*waits)
        self._snapshot = snapshot
        return True

    def write(self, task: str, folder: Path, threads: int | None) -> dict[str, Checksums]:
        """Then `layout` is the one that was written, which is another if replicas turn out to differ."""
        if self._snapshot:
            return self._write_snapshot(self._snapshot, task, folder, threads)
        coordinator, planner, expected = current_coordinator(), self._planner, self.layout

        def write(files: Mapping[str, TensorFile]) -> dict[str, Checksums]:
            written = tensor_files.write(folder, files, self._live, threads, planner.digests.read)
            for memory in planner.compared():  # those that it has not written, while other ranks still write
                planner.digests.of_all(memory)
            return written

        def remove(names: list[str]) -> None:
            for name in names:
                storage.delete(folder / name)

        written = coordinator.run(task, lambda: write(expected.files))
        if (plans := planner.corrected_plans()) is None:
            return written
        self.layout = layout = self._layout(plans)
        kept = {
            name: written[name] for name, file in expected.files.items() if layout.files.get(name) == file
        }
        # On all ranks before any writes again, since a file's name may pass to another rank.
        coordinator.run(task, lambda: remove([name for name in written if name not in kept]))
        missing = {name: file for name, file in layout.files.items() if name not in kept}
        return kept | coordinator.run(task, lambda: write(missing))

    def tables(self) -> dict[str, Any]:
        """The manifest's `parts`, on rank 0."""
        plans = self.layout.plans
        sharded = {part: plan for part, plan in plans.overall.items() if plans.local[part].index is None}
        warn_of_per_rank({key: reason for plan in sharded.values() for key, reason in plan.per_rank.items()})
        return {
            part: native.table_of(plan.tensors, plan.per_rank, partial(rank_file_name, part))
            for part, plan in sharded.items()
        }

    def _write_snapshot(
        self, snapshot: Snapshot, task: str, folder: Path, threads: int | None
    ) -> dict[str, Checksums]:
        """The replicas are compared first, since training waits for that."""
        coordinator, planner = current_coordinator(), self._planner

        def digest() -> None:
            snapshot.complete()
            with snapshot.reading():
                sources = {identity(memory): snapshot.of(memory) for memory in planner.compared()}
                planner.digests.take_from(sources, thread_count(threads).start)

        def copy_of(part: str, key: str) -> Memory:
            return snapshot.of(self._live(part, key))

        def write() -> dict[str, Checksums]:
            files, read = self.layout.files, Staging(is_settled=True).read
            if snapshot.copy_held(self._memories(files)):
                snapshot.release()
                return tensor_files.write(folder, files, copy_of, threads, read)
            with snapshot.reading():
                written = tensor_files.write(folder, files, copy_of, threads, read)
                snapshot.release()
            return written

        coordinator.run(task, digest)
        if plans := planner.corrected_plans():
            self.layout = self._layout(plans)
        return coordinator.run(task, write)

    def _live(self, part: str, key: str) -> Memory:
        return self._parts[part][key].memory

    def _memories(self, files: Mapping[str, TensorFile]) -> list[Memory]:
        return [self._live(file.part, key) for file in files.values() for key in file.keys]

    def _layout(self, plans: Plans) -> Layout:
        conversion = self._conversion_for(plans)
        files = tensor_files.planned_files(current_coordinator().rank, self._parts, plans, conversion)
        return Layout(plans, conversion, files)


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
