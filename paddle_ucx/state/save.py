"""`save`: describe the state, plan who writes what, write, and commit."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx.backend import adapters, optimizers, ranks
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.checkpoint import audit, geometry
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.load import gc_paused
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only, current_coordinator, require_same
from paddle_ucx.errors import CheckpointError
from paddle_ucx.rng import directory
from paddle_ucx.state import (
    describe_job,
    lr_scheduler,
    merging,
    pretrained,
    statefile,
    tensor_files,
    training_state,
)
from paddle_ucx.state.adapter_files import AdapterFiles
from paddle_ucx.state.objects import State
from paddle_ucx.state.part_writer import Layout, PartWriter
from paddle_ucx.state.pretrained import Conversion
from paddle_ucx.state.replicas import Plans
from paddle_ucx.state.statefile import RankState
from paddle_ucx.state.training_state import TrainingState
from paddle_ucx.storage import PathLike

_TASK = "save"


@dataclass(frozen=True)
class _Staging:
    """A save that has begun: the folder that the ranks write in, and what they have agreed on."""

    folder: Path
    pending: Rank0Only[PendingCheckpoint]
    task: str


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
) -> None:
    """Write a checkpoint, all or nothing. Under launch every rank must call this, with one shared folder.

    Args:
        path: The checkpoint's folder. A checkpoint that is there stays complete until the new one is.
        model: A Layer or a dict of tensors.
        optimizer: Its state, master weights and LR schedule are saved too.
        extra: JSON's types, arrays and tensors, such as the step. `resume` returns it.
        state: Other objects by name, each with `state_dict`, and `set_state_dict` or `load_state_dict`.
        scaler: A GradScaler.
        slices: This rank's `Slice` of each tensor-parallel weight that its model or layer does not declare.
        threads: A fixed number of threads.
        overwrite: Whether to replace weights in that folder that this package did not save.
    """

    def describe() -> tuple[Path, Path, TrainingState]:
        streaming_threads(threads)
        named = storage.as_path(path)
        with geometry.declared_experts(model, slices) as of_tensors:
            described = training_state.describe(model, optimizer, extra, state, scaler, of_tensors)
        return named, storage.real_path(named), described

    with current_coordinator() as coordinator, ExitStack() as cleanup:
        with gc_paused():
            coordinator.run(_TASK, lambda: optimizers.finish_step(optimizer), has_collectives=True)
            named, folder, described = coordinator.run(_TASK, describe)
            job = describe_job.gather(coordinator, described.job)
            agreement = merging.compare(coordinator, described.rank_state.objects)
            writer = PartWriter(coordinator, described.parts, partial(_conversion, coordinator, described))
        staging = _begin(coordinator, named, folder, described, overwrite, cleanup)
        written = writer.write(staging.task, staging.folder, threads)

        def write_rank_files() -> dict[str, Checksums]:
            rank_state = described.rank_state.completed(writer.layout.plans.local, agreement)
            return written | _write_rank_files(staging.folder, described, rank_state)

        def commit(by_rank: list[dict[str, Checksums]]) -> None:
            _write_shared_files(staging.folder, described, writer.layout)
            staging.pending.value.commit(
                checksums.merged(by_rank), job._asdict() if job else None, parts=writer.tables()
            )

        coordinator.reduce(staging.task, write_rank_files, commit)


def _begin(
    coordinator: Coordinator,
    path: Path,
    folder: Path,
    state: TrainingState,
    overwrite: bool,
    cleanup: ExitStack,
) -> _Staging:
    """`folder` is the real path."""

    def begin(calls: list[tuple[str, list[str]]]) -> tuple[str, Rank0Only[PendingCheckpoint]]:
        require_same("path", [name for name, _ in calls])
        require_same("the parts to save", [parts for _, parts in calls])
        pending = cleanup.enter_context(closing(PendingCheckpoint(path)))
        # Hosts may mount the folder in different places.
        name = pending.stage(overwrite).relative_to(folder.parent).as_posix()
        return name, Rank0Only(pending)

    def require_visible() -> None:
        if not storage.wait_until_visible(folder.parent / name):
            raise CheckpointError(
                folder, "the ranks do not see the same folder", "Save to storage that all hosts share"
            )

    name, pending = coordinator.reduce(_TASK, lambda: (folder.name, list(state.parts)), begin)
    staging = _Staging(folder.parent / name, pending, f"saving {folder.name}")
    coordinator.run(staging.task, require_visible)
    return staging


def _conversion(coordinator: Coordinator, state: TrainingState, plans: Plans) -> Conversion | None:
    memories = {key: shard.memory for key, shard in state.parts["model"].items()}
    return pretrained.conversion_of(coordinator, _plain_model(state), memories, plans.local["model"].index)


def _plain_model(state: TrainingState) -> Any:
    """None if a plain from_pretrained would drop its adapter in silence. Without config.json that raises."""
    return None if adapters.needs_adapter_loader(state.model) else state.model


def _write_rank_files(folder: Path, state: TrainingState, rank_state: RankState) -> dict[str, Checksums]:
    if state.tuning.adapter is not None and ranks.is_first_replica():
        AdapterFiles(state.tuning.adapter).write_weights(folder)
    name = statefile.file_name(ranks.rank())
    statefile.write(folder / name, rank_state)
    rng_file = directory.add_to_checkpoint(folder, state.rng_state)
    return audit.compute_checksums(folder, [name, rng_file.name])


def _write_shared_files(staging: Path, state: TrainingState, layout: Layout) -> None:
    """What the libraries' loaders look for beside the tensors."""
    contents = tensor_files.indexes(layout.plans, layout.conversion)
    if state.scheduler_file:
        contents[lr_scheduler.SCHEDULER_FILE] = state.scheduler_file
    for name, content in contents.items():
        storage.write_file(staging / name, content)
    pretrained.write_config(staging, _plain_model(state), layout.conversion)
    if state.tuning.adapter is not None:
        AdapterFiles(state.tuning.adapter).finish(staging)
