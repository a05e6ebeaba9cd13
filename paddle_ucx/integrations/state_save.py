"""Adding a trainer's other objects to a checkpoint that its library writes."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx.backend import optimizers, ranks
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.integrations import found_state
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.integrations.trainer_objects import CALLBACKS, DATA, TrainerObjects
from paddle_ucx.state import merging, shards, stability, statefile, values
from paddle_ucx.state.object_save import ObjectSnapshot
from paddle_ucx.state.objects import OPTIMIZER, Stateful
from paddle_ucx.state.part_writer import PartWriter
from paddle_ucx.state.resume_steps import union_of
from paddle_ucx.state.statefile import RankState

_TASK = "saving"
_log = logging.getLogger("paddle_ucx")


class WrittenState(NamedTuple):
    """This rank's files, and on rank 0 the manifest's `parts`."""

    checksums: dict[str, Checksums]
    parts: dict[str, Any]


class StateSave:
    """One save. Making it is a collective call, and so is `describe`, and what that returns."""

    def __init__(self, trainer: Trainer, objects: TrainerObjects, data: Stateful) -> None:
        self._trainer, self._objects = trainer, objects
        self._is_whole = objects.keeps_whole_optimizer()
        self._live, self._callbacks = current_coordinator().run(
            _TASK, lambda: objects.survey({}, {DATA: data})
        )
        self._kept = self._live.kept_parameters(self._is_whole)

    def hiding(self) -> AbstractContextManager[None]:
        """For the library's writer."""
        return self._objects.hiding(self._kept, self._is_whole)

    def describe(self, folder: Path, copies: Snapshot | None) -> Callable[[], WrittenState]:
        """Returns what writes them. With `copies`, training may continue before that is called."""
        coordinator, live, changes = current_coordinator(), self._live, self._objects.changes
        others = self._objects.other_models(live)

        def changed_here() -> list[str]:
            return [
                name
                for name in others
                if not changes.digest_if_unchanged(live.named[name], live.weights[name])
            ]

        changed = coordinator.reduce(_TASK, changed_here, union_of)
        snapshot = coordinator.run(
            _TASK, lambda: self._snapshot([name for name in others if name not in changed])
        )
        parts = {STATE_PART: snapshot.shards}
        writer = PartWriter(parts) if coordinator.any(_TASK, bool(snapshot.shards)) else None
        if copies and writer and not writer.add_to(copies, stability.of_parts(self._trainer.model, parts)):
            written = self._write(folder, snapshot, writer)
            return lambda: written
        return partial(self._write, folder, snapshot, writer)

    def _write(self, folder: Path, snapshot: ObjectSnapshot, writer: PartWriter | None) -> WrittenState:
        coordinator, written, parts, plans = current_coordinator(), {}, {}, {}
        if writer:
            written = writer.write(_TASK, folder, None)
            parts, plans = writer.tables(), writer.layout.plans.local
        agreement = merging.compare(coordinator, snapshot.records)

        def write_record() -> dict[str, Checksums]:
            state, name = (
                RankState(ranks.world_size(), ranks.topology(), snapshot.records),
                statefile.file_name(ranks.rank()),
            )
            statefile.write(folder / name, state.completed(plans, agreement))
            return audit.compute_checksums(folder, [name])

        return WrittenState(written | coordinator.run(_TASK, write_record), parts)

    def _snapshot(self, unchanged: list[str]) -> ObjectSnapshot:
        live, snapshot = self._live, ObjectSnapshot(self._live, with_pending_gradients=False)
        for name in *live.of_kind("weights", "object"), *live.of_kind("optimizer", "scheduler"):
            record = {"kind": live.kinds[name], "class": type(live.named[name]).__name__}
            if name in unchanged:
                snapshot.records[name] = record | {
                    "digest": self._objects.changes.last_digest(live.named[name])
                }
            else:
                try:
                    self._add(snapshot, name)
                except Exception as error:
                    # No reason to lose the checkpoint. Its resume is refused until the user allows it.
                    snapshot.records[name] = record | {"error": str(error)}
                    _log.error("The checkpoint lacks the state of %s. %s", name, error)
        for name in sorted({*found_state.unsaved_counters(live.named)} - self._objects.reported):
            self._objects.reported.add(name)
            _log.warning("No checkpoint has %s. If it changes, give its holder a state_dict.", name)
        owners = {found_state.owner_of(name) for name in snapshot.records}
        settings = {
            name: self._objects.names.settings_of(callback)
            for name, callback in self._callbacks.items()
            if name in owners
        }
        if settings:
            snapshot.records[CALLBACKS] = {
                "kind": "object",
                "class": "dict",
                "state": values.plain_node(settings),
            }
        shards.wait_until_readable({STATE_PART: snapshot.shards})
        return snapshot

    def _add(self, snapshot: ObjectSnapshot, name: str) -> None:
        trainer = self._trainer
        if name != OPTIMIZER:
            if name != DATA or self._live.state_of(name).node != values.plain_node({}):
                snapshot.add(name)
            return
        # The library's file has the state dict of its own scheduler, whatever that holds.
        is_other = optimizers.scheduler_of(trainer.optimizer) is not trainer.lr_scheduler
        snapshot.add_with_rates(name, () if trainer.args.ignore_save_lr_and_optim else self._kept, is_other)
        snapshot.records[name]["is_whole"] = self._is_whole
