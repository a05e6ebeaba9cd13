"""Saving a rank's shards, and loading all ranks' shards as global tensors."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.checkpoint_files import (
    MANIFEST,
    OPTIMIZER,
    PARAMETERS,
    CheckpointFiles,
    FileName,
    RankFiles,
)
from legacy_migration.runtime.checkpoint_format import (
    NO_SAVE_ID,
    USE_ANOTHER_COPY,
    DistAttr,
    Manifest,
    Placement,
    RankState,
    read_arrays,
)
from legacy_migration.runtime.warning import warn
from paddle_ucx.backend.protocols import Array
from paddle_ucx.checkpoint.metadata import covers
from paddle_ucx.errors import CheckpointError, some_of

_SAME_NUMBERING = "Build the layers in the saving job's order, under paddle.utils.unique_name.guard()"
# While other ranks finish a save. Together they outlast NFS's cache of a folder, which is up to 60 s old.
_PAUSES = tuple(0.1 * 2**doubling for doubling in range(10))
_GATHER_FILES = "Put all ranks' files in one folder, with any hidden .ucx-replaced.* files"


class Shard(NamedTuple):
    """What one rank has saved of a variable."""

    array: Array
    placement: Placement


class Checkpoint(NamedTuple):
    """A loaded save, by variable name."""

    tensors: dict[str, Array]  # global
    shards: dict[str, list[Array]]  # in the order of the ranks
    dist_attrs: dict[str, DistAttr]
    replicas: int  # 1 if the files do not say
    world_size: int | None  # None unless the files of all ranks are there, as they were saved
    own_shards: dict[str, Shard]  # of the loading rank
    progress: dict[int, str]  # by rank


class LastSave(NamedTuple):
    """The latest save that this rank has made."""

    rank: int
    save_id: str


def save_id_of(job_id: int, training_runs: int, loads: int) -> str:
    """Equal on ranks that save the same state, without a message between them. A job's ids sort by age."""
    return f"{job_id:016x}-{training_runs:012d}-{loads:04d}"


def save(
    path: str | os.PathLike[str],
    state: RankState,
    *,
    save_id: str,
    rank: int,
    world_size: int,
    stage_ranks: Iterable[int],
    parameter_names: Mapping[str, str],
    replicas: int = 1,
    progress: str | None = None,
) -> None:
    """`stage_ranks` has the lowest rank of each mesh. `parameter_names` are Paddle's, by the model's keys."""
    stages = set(stage_ranks)

    def holders(names: Iterable[str]) -> list[int]:
        placements = {state.placements[name] for name in names if name in state.placements}
        return sorted(stages.union(*map(Placement.first_holders, placements)))

    dist_attrs = {name: placement.dist_attr() for name, placement in state.placements.items()}
    manifest = Manifest(
        save_id,
        holders(state.placements),
        holders(state.parameters),
        {} if rank else parameter_names,
        dist_attrs,
        world_size,
        replicas,
        progress,
    )
    try:
        CheckpointFiles(path).commit(rank, world_size, state, manifest)
    except CheckpointError as error:
        raise MigrationError(error.subject, error.cause, error.remedy) from error


def load(
    path: str | os.PathLike[str],
    *,
    with_optimizer: bool = True,
    strict: bool = True,
    parameter_names: Mapping[str, str] | None = None,
    last_save: LastSave | None = None,
    own_rank: int = 0,
) -> Checkpoint:
    """The newest complete save. Without `strict`, also a save that some ranks never took part in."""
    try:
        files, save_id = _wait_for_save(path, with_optimizer, strict, last_save)
        ranks = _files_of_save(files, save_id)
        shards, is_edited = _read_shards(
            files, ranks, (PARAMETERS, OPTIMIZER) if with_optimizer else (PARAMETERS,)
        )
    except CheckpointError as error:
        raise MigrationError(error.subject, error.cause, error.remedy) from error
    if parameter_names:
        _check_names(files.prefix, shards.keys(), ranks[0].manifest.parameter_names, parameter_names)
    if any(rank.is_backup for rank in ranks):
        warn(f"The last save to {files.prefix} is incomplete, so the one before it is loaded.")
    dist_attrs: dict[str, DistAttr] = {}
    for rank in ranks:
        for name, dist_attr in rank.manifest.dist_attrs.items():
            dist_attrs.setdefault(name, dist_attr)
    first, manifests = ranks[0].manifest, {rank.rank: rank.manifest for rank in ranks}
    own_attrs = manifests[own_rank].dist_attrs if own_rank in manifests else {}
    return Checkpoint(
        {name: _merge(name, by_rank, dist_attrs.get(name)) for name, by_rank in shards.items()},
        {name: list(by_rank.values()) for name, by_rank in shards.items()},
        dist_attrs,
        first.replicas or 1,
        first.world_size if first.world_size == len(ranks) and not is_edited else None,
        {
            name: Shard(by_rank[own_rank], Placement.of(own_attrs[name]))
            for name, by_rank in shards.items()
            if own_rank in by_rank and name in own_attrs
        },
        {rank: manifest.progress for rank, manifest in manifests.items() if manifest.progress},
    )


def _wait_for_save(
    path: str | os.PathLike[str], with_optimizer: bool, strict: bool, last_save: LastSave | None
) -> tuple[CheckpointFiles, str]:
    """Scripts load right after a save. The faster ranks must not get the previous save, or an error."""
    pauses = iter(_PAUSES)
    while True:
        files = CheckpointFiles(path, with_optimizer)
        current = last_save and files.current(last_save.rank)
        if not (last_save and current and _is_same_job(current.manifest.save_id, last_save.save_id)):
            return files, _select_save(files, strict)
        pause = next(pauses, None)
        try:
            # A save that lacks some stages may only be slow, so `strict` counts only at the last try.
            save_id = _select_save(files, strict or pause is not None)
            _require_not_older(files.prefix, save_id, current.manifest.save_id)
            return files, save_id
        except MigrationError:
            if pause is None:
                raise
        time.sleep(pause)


def _select_save(files: CheckpointFiles, strict: bool) -> str:
    for save_id in files.save_ids():
        if files.first_missing_rank(save_id) is None:
            return save_id
    if not (newest := files.current(0)):
        remedy = (
            f"{_GATHER_FILES}, or load an earlier save" if files.names() else "Give the path that `save` got"
        )
        raise MigrationError(files.path(FileName(0, MANIFEST)), "there is no such file", remedy)
    save_id = newest.manifest.save_id
    missing = files.first_missing_rank(save_id) or 0
    if not strict and not files.current(missing):
        return save_id
    problem = "are from another save" if files.current(missing) else "are missing"
    cause = f"the checkpoint is incomplete: rank {missing}'s files {problem}"
    raise MigrationError(files.prefix, cause, f"{_GATHER_FILES}, or load an earlier save")


def _is_same_job(save_id: str, other_id: str) -> bool:
    return save_id.partition("-")[0] == other_id.partition("-")[0]


def _require_not_older(prefix: Path, save_id: str, last_id: str) -> None:
    if not _is_same_job(save_id, last_id) or save_id < last_id:
        raise MigrationError(
            prefix,
            "other ranks have not finished the save that this rank has just made",
            "Call `save` on all ranks, and paddle.distributed.barrier() before `load`",
        )


def _files_of_save(files: CheckpointFiles, save_id: str) -> list[RankFiles]:
    listed = files.names()
    ranks = sorted({name.rank for name in listed})
    members = {rank: member for rank in ranks if (member := files.find(rank, save_id))}
    if save_id == NO_SAVE_ID:
        # These manifests do not say which ranks are required, so each rank must be accounted for.
        uncommitted = [
            name.rank
            for name in listed
            if name == FileName(name.rank, PARAMETERS)
            and name.rank not in members
            and not files.current(name.rank)
            and read_arrays(files.path(name)).save_id is None
        ]
        for rank in [*uncommitted, *sorted(set(range(max(members))) - members.keys())]:
            raise MigrationError(files.path(FileName(rank, MANIFEST)), "there is no such file", _GATHER_FILES)
    return list(members.values())


def _read_shards(
    files: CheckpointFiles, ranks: list[RankFiles], kinds: Collection[str]
) -> tuple[dict[str, dict[int, Array]], bool]:
    """Each variable's by rank, and whether other code has written one of the files."""
    is_edited = False
    shards: dict[str, dict[int, Array]] = defaultdict(dict)
    first_file_of_save: dict[str, Path] = {}
    for rank in ranks:
        for kind in kinds:
            arrays, save_id = read_arrays(path := files.data_path(rank, kind))
            is_edited |= save_id is None
            if save_id:
                first_file_of_save.setdefault(save_id, path)
            if len(first_file_of_save) > 1:
                cause = f"it is from another save than {next(iter(first_file_of_save.values())).name}"
                remedy = USE_ANOTHER_COPY + ", or pass load_optimizer=False" * (kind == OPTIMIZER)
                raise MigrationError(path, cause, remedy)
            for name, array in arrays.items():
                shards[name][rank.rank] = array
    return shards, is_edited


def _check_names(
    prefix: Path, stored: Collection[str], saved_names: Mapping[str, str], names: Mapping[str, str]
) -> None:
    """Paddle numbers layers as they are built, and those numbers decide which weight goes where."""
    if not any(name in stored for name in names.values()):
        cause = f"it has none of the model's parameters {some_of(list(names.values()))}"
        raise MigrationError(prefix, f"{cause}, but {some_of(list(stored))}", _SAME_NUMBERING)
    if saved_names.keys() != names.keys():
        return  # in a model of another structure, an equal key need not mean the same layer
    if misplaced := [key for key, name in names.items() if name in stored and name != saved_names[key]]:
        cause = f"its layers were built in another order, so {some_of(misplaced)} would get others' weights"
        raise MigrationError(prefix, cause, _SAME_NUMBERING)


def _merge(name: str, shards: Mapping[int, Array], dist_attr: DistAttr | None) -> Array:
    first = next(iter(shards.values()))
    if dist_attr is None or not (placement := Placement.of(dist_attr)).is_sharded:
        return first
    shape, mesh_ranks = placement.global_shape(first.shape), set(placement.ranks)
    by_box = {placement.box(shape, rank): shard for rank, shard in shards.items() if rank in mesh_ranks}
    if not covers(shape, by_box) or any(box.shape != shard.shape for box, shard in by_box.items()):
        cause = f"it is sharded over ranks {list(placement.ranks)}, and {sorted(shards)} do not cover it"
        raise MigrationError(name, cause, _GATHER_FILES)
    tensor = np.empty(shape, first.dtype)
    for box, shard in by_box.items():
        tensor[box.slices] = shard
    return tensor
