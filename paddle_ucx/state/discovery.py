"""The first step of a resume: finding the checkpoint. Wherever that is in doubt, it is an error."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, filenames, history, manifest
from paddle_ucx.checkpoint.formats import detect
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import Coordinator
from paddle_ucx.errors import (
    CheckpointError,
    ModelOnlyError,
    OptimizerGoneError,
    RankLostError,
    RngError,
    UnavailableError,
    some_of,
)
from paddle_ucx.state import upstream_validation, verification
from paddle_ucx.storage import PathLike, lookup
from paddle_ucx.storage.names import PREPARED_PREFIX, STEP_FOLDER

_TASK = "finding a checkpoint"
_MAX_SEARCHES = 20
_log = logging.getLogger("paddle_ucx")

Failure = CheckpointError | RngError
Check = Callable[[Manifest, list[str], bool], None]  # of these files' sizes, and if asked their checksums


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is, and what the search has already learned about it."""

    path: Path  # as the user knows it
    folder: Path  # where its committed files are
    manifest: Manifest | None = None
    verified: frozenset[str] = frozenset()  # the files whose checksums have been checked
    needs_rng: bool = False  # whether damaged RNG state is an error even with a seed


class _Candidate(NamedTuple):
    """The fields of an `Entry` that rank 0 sends to the others."""

    name: str
    identity: str
    is_unfinished: bool
    is_abandoned: bool

    @classmethod
    def of(cls, entry: Entry) -> "_Candidate":
        return cls(entry.folder.name, entry.identity, entry.is_unfinished, entry.is_abandoned)


def path_of(path: PathLike | Location) -> Path:
    if path is None:
        raise UnavailableError(
            "path", "it is None", "ucx.latest gives None if there is nothing to resume from"
        )
    return path.path if isinstance(path, Location) else storage.as_path(path)


def find(path: PathLike) -> Location:
    """The checkpoint at a path, or what the path held before an interrupted save over it."""
    named = path_of(path)
    folder = detect.find(named)
    if not storage.is_folder(folder):
        raise UnavailableError(folder, "it is a file", "Name the checkpoint's folder")
    return Location(named, folder)


def find_latest(
    output_dir: Path,
    coordinator: Coordinator,
    *,
    checksums: bool = True,
    weights_only: bool = False,
    on_skip: Callable[[Path, Failure], None] | None = None,
    check: Check | None = None,
) -> Location | None:
    """A collective call. Rank 0 lists the checkpoints, and each rank verifies some of the files.

    `on_skip` takes the place of the warnings, and `check` that of the coordinator's ranks.
    """
    disks = None
    if coordinator.world_size > 1:
        from paddle_ucx import nodes  # here, since it imports Paddle

        disks = nodes.disks_holding(output_dir, lambda: nodes.checkpoints_in(output_dir))

    def list_candidates() -> list[_Candidate]:
        if disks:
            entries = nodes.entries(disks, output_dir)
            if all(entry.is_unfinished for entry in entries):
                names = {entry.folder.name for entry in entries}
                disks.run_on_leaders(
                    _TASK, lambda: _refuse_other_names(output_dir, names) if _exists(output_dir) else None
                )
            return list(map(_Candidate.of, entries))
        listed = coordinator.run_on_rank0(_TASK, lambda: _candidates(output_dir))
        return [_Candidate(*fields) for fields in listed]

    def examine(path: Path) -> Location:
        needed = partial(needed_files, weights_only=weights_only)
        if disks and (held := nodes.locate(disks, path, needed, checksums)):
            return Location(path, path, held.manifest)
        with storage.cached_listings(path):
            return verify(path, coordinator, checksums, weights_only, check)

    candidates = list_candidates()
    for _ in range(_MAX_SEARCHES):
        failures = []
        for candidate in (candidate for candidate in candidates if not candidate.is_abandoned):
            path = output_dir / candidate.name
            try:
                location = examine(path)
            except RankLostError:
                raise
            except (CheckpointError, RngError) as error:
                # A running job may have replaced or deleted it meanwhile.
                if (relisted := list_candidates()) and relisted != candidates:
                    candidates = relisted
                    break
                # To go back because this user or release cannot read it now would lose good work.
                if isinstance(error, UnavailableError):
                    raise
                (on_skip or _warn_of_skip)(path, error)
                failures += [] if candidate.is_unfinished else [error]
            else:
                abandoned = [other.name for other in candidates if other.is_abandoned]
                if abandoned and not on_skip:
                    _log.warning("Skipping %s, of a run that was rolled back.", some_of(abandoned))
                return location
        else:
            if not all(candidate.is_unfinished for candidate in candidates):
                raise _none_usable(output_dir, candidates, failures)
            return None
    raise UnavailableError(output_dir, "its checkpoints keep changing", "Stop the job that is saving there")


def verify_files(listed: Manifest | None, names: Iterable[str], coordinator: Coordinator) -> None:
    """A collective call, in which each rank checks the checksums of some of the files."""
    if listed:
        verification.check_on_ranks(listed, names, True, coordinator)


def require_complete(path: Path, weights_only: bool = False, needs_rng: bool = True) -> Location:
    """Check that each file is there at its size. Without a manifest, `needs_rng` can excuse the RNG files."""
    with storage.cached_listings(path):
        location = _require_committed(path, weights_only, needs_rng)
        names = needed_files(location.manifest, weights_only)
        try:
            if location.manifest:
                audit.check_sizes(location.manifest, names)
        except UnavailableError:
            raise
        except CheckpointError:
            _explain_missing(location, names)
            raise
    return location


def needed_files(listed: Manifest | None, weights_only: bool = False) -> list[str]:
    """The files of a manifest that a resume needs, or that a load of the weights does."""
    names = audit.essential_files(listed) if listed else []
    if not weights_only:
        return names
    # Under skip_save_model_weight, the weights are only in the master weights' files.
    has_weights = any(filenames.is_model_state(name) and not name.endswith(".json") for name in names)
    return [
        name
        for name in names
        if filenames.is_model_state(name)
        or (not has_weights and filenames.has_tensors(name) and not name.startswith("optimizer"))
    ]


def verify(
    path: Path,
    coordinator: Coordinator,
    checksums: bool,
    weights_only: bool = False,
    check: Check | None = None,
) -> Location:
    """A collective call, which raises unless the checkpoint is complete."""
    location = coordinator.run(
        _TASK, lambda: _with_manifest(path) if coordinator.rank else _require_committed(path, weights_only)
    )
    names = needed_files(location.manifest, weights_only)
    check = check or partial(verification.check_on_ranks, coordinator=coordinator)
    try:
        if location.manifest:
            check(location.manifest, names, checksums)
    except (UnavailableError, RankLostError):
        raise
    except CheckpointError:
        coordinator.run_on_rank0(_TASK, lambda: _explain_missing(location, names))
        raise
    return Location(path, location.folder, location.manifest, frozenset(names if checksums else ()))


def _require_committed(path: Path, weights_only: bool, needs_rng: bool = True) -> Location:
    if storage.status(path) is None and storage.exists(path):
        raise _broken_link(path)
    location = _with_manifest(path)
    if location.manifest is None:
        with storage.cached_listings(path):
            upstream_validation.require_finished(location.folder, weights_only, needs_rng)
    elif not weights_only and not location.manifest.lists_training_state:
        cause = "it holds a model alone, from save_model"
        raise ModelOnlyError(location.folder, cause, "Use an earlier checkpoint")
    return location


def _explain_missing(location: Location, names: list[str]) -> None:
    """Raises if files are absent for another reason than damage."""
    gone = verification.missing_among(folder := location.folder, names)
    manifest.require_on_this_node(location.manifest, gone)
    if any(map(filenames.is_optimizer_state, gone)) and not any(map(filenames.is_model_state, gone)):
        raise OptimizerGoneError.of(folder, f"its files {some_of(gone)} are missing") from None


def _warn_of_skip(path: Path, error: Failure) -> None:
    _log.warning("Skipping %s. %s: %s.", path, error.subject, error.cause)


def _with_manifest(path: Path) -> Location:
    folder = lookup.checked_files_folder(path)
    return Location(path, folder, manifest.read(folder))


def _candidates(output_dir: Path) -> list[_Candidate]:
    """In the order in which to try them."""
    if not _exists(output_dir):
        return []
    with storage.cached_listings(output_dir):
        entries = history.entries(output_dir)
        if all(entry.is_unfinished for entry in entries):
            _refuse_other_names(output_dir, {entry.folder.name for entry in entries})
        _require_known_order(entries)
    return list(map(_Candidate.of, entries))


def _exists(output_dir: Path) -> bool:
    """False only if the nearest folder above it can be examined, and lacks it."""
    # A policy may forbid listing a URL's parents, and a missing bucket is an error anyway.
    parents = () if storage.is_url(output_dir) else output_dir.absolute().parents
    for path in output_dir.absolute(), *parents:
        if status := storage.status(path):
            if status.kind != "folder":
                raise UnavailableError(path, "it is a file", "Name the folder that holds the checkpoints")
            return path == output_dir.absolute()
        if storage.exists(path):
            raise _broken_link(path)
    return False


def _require_known_order(entries: list[Entry]) -> None:
    """An unreadable checkpoint may be the first save after a rollback, unless it is older than the newest."""
    if unreadable := [entry for entry in entries if entry.error]:
        readable = (entry for entry in entries if not entry.error and not entry.is_unfinished)
        newest = next((storage.status(entry.folder) for entry in readable), None)
        for entry in unreadable:
            status = storage.status(entry.folder)
            is_older = status and newest and status.modified_ns <= newest.modified_ns
            # An object store's folders have no times.
            if entry.error and (storage.is_url(entry.folder) or (status and not is_older)):
                raise entry.error


def _refuse_other_names(output_dir: Path, ordered: set[str]) -> None:
    if _is_checkpoint(output_dir):
        raise UnavailableError(
            output_dir,
            "it is itself a checkpoint, and holds none that is named checkpoint-N",
            "Resume from it by its path, or name the folder above it",
        )
    others = [
        name
        for name in storage.names_in(output_dir)
        if name not in ordered and not name.startswith((".ucx-scratch.", PREPARED_PREFIX, "lost+found"))
        if storage.is_folder(output_dir / name) and _is_checkpoint(output_dir / name, or_holds_any=True)
    ]
    if others:
        raise UnavailableError(
            output_dir,
            f"it holds checkpoints whose names give no order: {some_of(others)}",
            "Resume from one by its path, or name them checkpoint-N with N the step. "
            "To start anew, use another folder",
        )


def _is_checkpoint(path: Path, or_holds_any: bool = False) -> bool:
    """Weights alone, such as a base model, do not count unless `save` wrote them."""
    folder = storage.files_folder(path)
    return manifest.has_training_state(folder) or any(
        name == filenames.SCHEDULER
        or name.endswith(".pdopt")
        or filenames.is_optimizer_state(name)
        or (or_holds_any and STEP_FOLDER.fullmatch(name))
        for name in storage.names_in(folder)
    )


def _broken_link(path: Path) -> UnavailableError:
    cause = f"it is a broken link to {storage.link_target(path)!r}"
    return UnavailableError(path, cause, "Mount that storage, or remove the link")


def _none_usable(output_dir: Path, candidates: list[_Candidate], failures: list[Failure]) -> CheckpointError:
    cause, remedy = f"none of its checkpoints {some_of([other.name for other in candidates])} is usable", ""
    if failures:
        cause += f". Of the newest, {failures[0].subject}: {failures[0].cause}"
        remedy = f"{failures[0].remedy}. "
    if abandoned := [other.name for other in candidates if other.is_abandoned]:
        remedy += f"A rollback has abandoned {some_of(abandoned)}, from which you can resume by name. "
    remedy += "To start anew, move them out of it or use another folder"
    return CheckpointError(output_dir, cause, remedy)
