"""`save`: describe the state, plan who writes what, write, and commit."""

import logging
import pickle
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util.jsontext import checksum
from paddle_ucx.backend import adapters, ranks
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.formats import native
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.load import gc_paused
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import REPLICAS_DIFFER, SHARDS_DO_NOT_FIT, UNKNOWN_SPLIT
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only, current_coordinator, require_same
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.rng import directory
from paddle_ucx.state import describe_job, lr_scheduler, pretrained, statefile, tensor_files, training_state
from paddle_ucx.state.adapter_files import AdapterFiles
from paddle_ucx.state.pretrained import Conversion
from paddle_ucx.state.replicas import Plans, SavePlanner
from paddle_ucx.state.tensor_files import TensorFile
from paddle_ucx.state.training_state import TrainingState
from paddle_ucx.storage import PathLike

_TASK = "save"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class _Layout:
    """Who writes what, in which form, and the files that this makes for this rank."""

    plans: Plans
    conversion: Conversion | None
    files: dict[str, TensorFile]


@dataclass(frozen=True)
class _Staging:
    """A save that has begun: the folder that the ranks write in, and what they have agreed on."""

    folder: Path
    pending: Rank0Only[PendingCheckpoint]
    task: str
    same_extra: bool


def save(
    path: PathLike,
    model: Any,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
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
        extra: JSON's types, such as the step and the position in the data. `resume` returns it.
        scaler: A GradScaler.
        slices: This rank's `Slice` of each tensor-parallel weight that its model or layer does not declare.
        threads: A fixed number of threads.
        overwrite: Whether to replace weights in that folder that this package did not save.
    """

    def describe() -> tuple[Path, Path, TrainingState]:
        streaming_threads(threads)
        named = storage.as_path(path)
        return (
            named,
            storage.real_path(named),
            training_state.describe(model, optimizer, extra, scaler, slices),
        )

    with current_coordinator() as coordinator, ExitStack() as cleanup:
        with gc_paused():
            named, folder, state = coordinator.run(_TASK, describe)
            job = describe_job.gather(coordinator, state.job)
            planner = SavePlanner(coordinator, state.parts)
            layout = _layout(coordinator, state, planner.expected_plans())
        staging = _begin(coordinator, named, folder, state, overwrite, cleanup)
        layout, written = _write_tensors(coordinator, staging, state, planner, layout, threads)

        def commit(by_rank: list[dict[str, Checksums]]) -> None:
            _write_shared_files(staging.folder, state, layout)
            parts = _tables(layout.plans)
            staging.pending.value.commit(
                checksums.merged(by_rank), job._asdict() if job else None, parts=parts
            )

        coordinator.reduce(
            staging.task, lambda: written | _write_rank_files(staging, state, layout.plans), commit
        )


def _begin(
    coordinator: Coordinator,
    path: Path,
    folder: Path,
    state: TrainingState,
    overwrite: bool,
    cleanup: ExitStack,
) -> _Staging:
    """`folder` is the real path."""

    def begin(calls: list[tuple[str, list[str], str]]) -> tuple[str, bool, Rank0Only[PendingCheckpoint]]:
        require_same("path", [name for name, _, _ in calls])
        require_same("the parts to save", [parts for _, parts, _ in calls])
        pending = cleanup.enter_context(closing(PendingCheckpoint(path)))
        # Hosts may mount the folder in different places.
        name = pending.stage(overwrite).relative_to(folder.parent).as_posix()
        return name, len({digest for _, _, digest in calls}) == 1, Rank0Only(pending)

    def require_visible() -> None:
        if not storage.wait_until_visible(folder.parent / name):
            raise CheckpointError(
                folder, "the ranks do not see the same folder", "Save to storage that all hosts share"
            )

    name, same_extra, pending = coordinator.reduce(
        _TASK, lambda: (folder.name, list(state.parts), checksum(state.rank_state.extra)), begin
    )
    staging = _Staging(folder.parent / name, pending, f"saving {folder.name}", same_extra)
    coordinator.run(staging.task, require_visible)
    return staging


def _layout(coordinator: Coordinator, state: TrainingState, plans: Plans) -> _Layout:
    memories = {key: shard.memory for key, shard in state.parts["model"].items()}
    conversion = pretrained.conversion_of(
        coordinator, _plain_model(state), memories, plans.local["model"].index
    )
    return _Layout(
        plans, conversion, tensor_files.planned_files(ranks.rank(), state.parts, plans, conversion)
    )


def _plain_model(state: TrainingState) -> Any:
    """None if a plain from_pretrained would drop its adapter in silence. Without config.json that raises."""
    return None if adapters.needs_adapter_loader(state.model) else state.model


def _write_tensors(
    coordinator: Coordinator,
    staging: _Staging,
    state: TrainingState,
    planner: SavePlanner,
    expected: _Layout,
    threads: int | None,
) -> tuple[_Layout, dict[str, Checksums]]:
    """Returns the layout that was written, which is another if replicas turn out to differ."""

    def write(files: Mapping[str, TensorFile]) -> dict[str, Checksums]:
        written = tensor_files.write(staging.folder, files, state.parts, threads, planner.digests.read)
        planner.digest_rest()
        return written

    def remove(names: list[str]) -> None:
        for name in names:
            storage.delete(staging.folder / name)

    written = coordinator.run(staging.task, lambda: write(expected.files))
    if (plans := planner.corrected_plans()) is None:
        return expected, written
    layout = _layout(coordinator, state, plans)
    kept = {name: written[name] for name, file in expected.files.items() if layout.files.get(name) == file}
    # On all ranks before any writes again, since a file's name may pass to another rank.
    coordinator.run(staging.task, lambda: remove([name for name in written if name not in kept]))
    missing = {name: file for name, file in layout.files.items() if name not in kept}
    return layout, kept | coordinator.run(staging.task, lambda: write(missing))


def _write_rank_files(staging: _Staging, state: TrainingState, plans: Plans) -> dict[str, Checksums]:
    if state.tuning.adapter is not None and ranks.is_first_replica():
        AdapterFiles(state.tuning.adapter).write_weights(staging.folder)
    rank_state = replace(
        state.rank_state,
        same_extra=staging.same_extra,
        sharded_parts=[part for part, plan in plans.local.items() if plan.index is None],
        rank_files={part: plan.rank_files for part, plan in plans.local.items()},
        differing=[key for plan in plans.local.values() for key in plan.differing],
    )
    name = statefile.file_name(ranks.rank())
    statefile.write(staging.folder / name, rank_state)
    rng_file = directory.add_to_checkpoint(staging.folder, state.rng_state)
    return audit.compute_checksums(staging.folder, [name, rng_file.name])


def _write_shared_files(staging: Path, state: TrainingState, layout: _Layout) -> None:
    """What the libraries' loaders look for beside the tensors."""
    contents = tensor_files.indexes(layout.plans, layout.conversion)
    if (schedule := state.rank_state.schedule) and "state" in schedule:
        contents[lr_scheduler.SCHEDULER_FILE] = pickle.dumps(schedule["state"], protocol=4)
    for name, content in contents.items():
        storage.write_file(staging / name, content)
    pretrained.write_config(staging, _plain_model(state), layout.conversion)
    if state.tuning.adapter is not None:
        AdapterFiles(state.tuning.adapter).finish(staging)


def _tables(plans: Plans) -> dict[str, Any]:
    """The manifest's `parts`."""
    sharded = {part: plan for part, plan in plans.overall.items() if plans.local[part].index is None}
    for reason in UNKNOWN_SPLIT, REPLICAS_DIFFER, SHARDS_DO_NOT_FIT:
        if keys := [key for plan in sharded.values() for key, why in plan.per_rank.items() if why == reason]:
            _warn_once(some_of(keys), reason)
    return {part: native.table_of(part, plan.tensors, plan.per_rank) for part, plan in sharded.items()}


@cache
def _warn_once(keys: str, reason: str) -> None:
    remedy = "Check what makes them drift" if reason == REPLICAS_DIFFER else "Declare them with slices="
    _log.warning("%s can resume only at this parallel layout, since %s. %s.", keys, reason, remedy)
