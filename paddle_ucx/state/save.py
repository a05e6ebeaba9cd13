"""`save`: describe the state, plan who writes what, write, and commit."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import nodes, storage
from paddle_ucx.backend import adapters, optimizers, ranks
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.io import checksums, finite
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.snapshot import Snapshot, buffers
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.load import gc_paused
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import Role
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator, require_same
from paddle_ucx.errors import CheckpointError
from paddle_ucx.rng import directory
from paddle_ucx.state import (
    describe_job,
    in_flight,
    lr_scheduler,
    merging,
    pretrained,
    stability,
    state_dict,
    statefile,
    training_state,
)
from paddle_ucx.state.adapter_files import AdapterFiles
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.objects import State
from paddle_ucx.state.part_writer import PartWriter
from paddle_ucx.state.pretrained import ConfigFiles
from paddle_ucx.state.training_state import TrainingState
from paddle_ucx.storage import PathLike

NO_ROOM = "A host has no room for a snapshot, so training waits for the save of %s."

_ManifestFields = tuple[dict[str, Any] | None, bool | None, dict[str, Any]]

_TASK = "save"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class SaveOptions:
    """How a checkpoint is written."""

    threads: int | None = None
    overwrite: bool = False
    background: bool = False
    overlap: bool = False
    files: Mapping[str, bytes] = field(default_factory=dict)  # that rank 0 adds
    # A collective call after the commit. For it, the manifest says whether the trained tensors are finite.
    rotate: Callable[[], None] | None = None


def save(
    path: PathLike,
    model: Any,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    state: State | None = None,
    scaler: Any = None,
    slices: Mapping[str, Slice] | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    background: bool = False,
) -> Future[None] | None:
    """Write a checkpoint, all or nothing. Under launch every rank must call this.

    Args:
        path: A folder or a URL. A checkpoint that is there stays complete until the new one is.
        model: A Layer or a dict of tensors.
        optimizer: Its state, master weights and LR schedule are saved too.
        extra: JSON's types, arrays and tensors, such as the step. `resume` returns it.
        state: Other objects by name, each with `state_dict`, and `set_state_dict` or `load_state_dict`.
        scaler: A GradScaler.
        slices: This rank's `Slice` of each tensor-parallel weight that its model or layer does not declare.
        threads: A fixed number of threads.
        overwrite: Whether to replace weights in that folder that this package did not save.
        background: Whether to return a `Future` once the state is copied, and write while training continues.
    """
    describe = partial(training_state.describe, model, optimizer, extra, state, scaler, slices)
    done = start(path, optimizer, describe, SaveOptions(threads, overwrite, background))
    return done if background else None


def start(
    path: PathLike, optimizer: Optimizer | None, describe: Callable[[], TrainingState], options: SaveOptions
) -> Future[None]:
    """A collective call. The future is done already unless the save goes on in the background."""

    def wait_for_last() -> bool | None:
        in_flight.wait()
        return optimizers.gathers_in_forward(optimizer) or None  # None costs no message

    def describe_all() -> tuple[Path, TrainingState]:
        streaming_threads(options.threads)
        return storage.as_path(path), describe()

    with current_coordinator() as coordinator, ExitStack() as cleanup:
        is_step_open = coordinator.reduce(_TASK, wait_for_last, lambda by_rank: any(by_rank) or None)
        with gc_paused():
            if is_step_open:
                coordinator.run(_TASK, lambda: optimizers.finish_step(optimizer), has_collectives=True)
            named, described = coordinator.run(_TASK, describe_all)
            save = _Save(named, described, options, cleanup)
            snapshot = save.take_snapshot(cleanup) if options.background else None
        if snapshot:
            done = in_flight.start(partial(save.write, lambda: save.is_finite(snapshot)), cleanup)
            snapshot.wait_if_unguarded()
            return done
        save.write(lambda: describe_job.is_finite(state_dict.all_weights(described.model), optimizer))
    (done := Future[None]()).set_result(None)
    return done


class _Save:
    """A save that has begun. Each method but `is_finite` is a collective call."""

    def __init__(self, path: Path, state: TrainingState, options: SaveOptions, cleanup: ExitStack) -> None:
        self._path, self._state, self._options = path, state, options
        self._begin(cleanup)
        self._adapter, self._config = current_coordinator().run(self._task, self._describe_files)
        shared_folder = self._staging if self._disks.is_shared else None
        self._writer = PartWriter(state.parts, _plain_model(state), shared_folder)

    def take_snapshot(self, cleanup: ExitStack) -> Snapshot | None:
        """None if a host has no room for it."""
        state, options, adapter = self._state, self._options, self._adapter
        is_stable = stability.of_parts(state.model, state.parts)
        with ExitStack() as failed:
            failed.callback(buffers.drop_spare)
            snapshot = failed.enter_context(closing(Snapshot(options.overlap, options.threads)))
            if not self._writer.add_to(snapshot, is_stable):
                _log.warning(NO_ROOM, self._path)
                return None
            if adapter:
                current_coordinator().run(self._task, lambda: adapter.add_to(snapshot, self._staging))
            failed.pop_all()
        return cleanup.enter_context(closing(snapshot))

    def write(self, is_finite: Callable[[], bool]) -> None:
        coordinator, state, options = current_coordinator(), self._state, self._options
        written = self._writer.write(self._task, self._staging, options.threads)
        job = describe_job.gather(coordinator, state.job)
        agreement = merging.compare(coordinator, state.rank_state.objects)

        def write_rank_files() -> tuple[dict[str, Checksums], bool]:
            if self._adapter and ranks.is_first_replica():
                self._adapter.write_weights(self._staging)
            name = statefile.file_name(coordinator.rank)
            rank_state = state.rank_state.completed(self._writer.layout.plans.local, agreement)
            statefile.write(self._staging / name, rank_state)
            rng_file = directory.add_to_checkpoint(self._staging, state.rng_state)
            sums = audit.compute_checksums(self._staging, [name, rng_file.name])
            return written | sums, options.rotate is None or is_finite()

        def commit(by_rank: list[tuple[dict[str, Checksums], bool]]) -> None:
            self._write_shared_files()
            fields = self._manifest_fields(job, [is_finite for _, is_finite in by_rank])
            assert self._pending is not None
            self._pending.commit(checksums.merged(sums for sums, _ in by_rank), *fields)

        if self._disks.is_shared:
            coordinator.reduce(self._task, write_rank_files, commit)
        else:
            self._commit_on_nodes(job, *coordinator.run(self._task, write_rank_files))
        if options.rotate:
            if self._pending:
                self._pending.close()
            options.rotate()

    def is_finite(self, snapshot: Snapshot) -> bool:
        files, parts = self._writer.layout.files.values(), self._state.parts
        shards = [parts[own.file.part][key] for own in files for key in own.keys]
        trained = [shard.memory for shard in shards if shard.request.role != Role.FROZEN]
        return finite.are_finite(map(snapshot.of, filter(snapshot.has, trained)))

    def _commit_on_nodes(
        self, job: JobDescription | None, sums: dict[str, Checksums], is_finite: bool
    ) -> None:
        def describe(are_finite: list[bool]) -> Rank0Only[_ManifestFields]:
            self._write_shared_files()
            return Rank0Only(self._manifest_fields(job, are_finite))

        if adapter := self._adapter:  # rank 0 joins them
            nodes.collect(self._disks, self._staging, lambda: adapter.parts_in(self._staging))
        fields = current_coordinator().reduce(self._task, lambda: is_finite, describe).get() or ()
        nodes.commit(self._disks, self._pending, sums, *fields)

    def _manifest_fields(self, job: JobDescription | None, are_finite: list[bool]) -> _ManifestFields:
        return (
            job._asdict() if job else None,
            all(are_finite) if self._options.rotate else None,
            self._writer.tables(),
        )

    def _begin(self, cleanup: ExitStack) -> None:
        folder = storage.real_path(self._path)
        self._disks = disks = nodes.disks_of(folder.parent)
        self._pending: PendingCheckpoint | None = None  # on the leader of each disk
        nodes.connect(disks)

        def begin() -> tuple[str, list[str], bool, str | None]:
            name = None
            if disks.is_leader:
                self._pending = cleanup.enter_context(closing(PendingCheckpoint(self._path)))
                # Hosts may mount the folder in different places.
                name = self._pending.stage(self._options.overwrite).relative_to(folder.parent).as_posix()
            return folder.name, list(self._state.parts), bool(self._options.background), name

        def agree(calls: list[tuple[str, list[str], bool, str | None]]) -> list[str | None]:
            require_same("path", [call[0] for call in calls])
            require_same("the parts to save", [call[1] for call in calls])
            require_same("background", [call[2] for call in calls])
            return [calls[disks.leaders[node]][3] for node in disks.node_of_rank]

        name = current_coordinator().scatter(_TASK, begin, agree)
        self._staging, self._task = folder.parent / str(name), f"saving {folder.name}"

    def _describe_files(self) -> tuple[AdapterFiles | None, ConfigFiles | None]:
        if not storage.wait_until_visible(self._staging):
            raise CheckpointError(
                self._path, "the ranks do not see the same folder", "Save to storage that all hosts share"
            )
        adapter = self._state.tuning.adapter
        return (
            None if adapter is None else AdapterFiles(adapter),
            None if ranks.rank() else pretrained.config_files(_plain_model(self._state)),
        )

    def _write_shared_files(self) -> None:
        """What the libraries' loaders look for beside the tensors."""
        layout = self._writer.layout
        contents = self._writer.indexes() | dict(self._options.files)
        if self._state.scheduler_file:
            contents[lr_scheduler.SCHEDULER_FILE] = self._state.scheduler_file
        for name, content in contents.items():
            storage.write_file(self._staging / name, content)
        if self._config:
            self._config.write(self._staging, layout.conversion)
        if self._adapter:
            self._adapter.finish(self._staging)


def _plain_model(state: TrainingState) -> Any:
    """None if a plain from_pretrained would drop its adapter in silence. Without config.json that raises."""
    return None if adapters.needs_adapter_loader(state.model) else state.model
