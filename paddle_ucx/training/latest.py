"""`latest`: the checkpoint from which a job continues, and an error wherever that is in doubt."""

import logging
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.checkpoint import audit, filenames, history, manifest
from paddle_ucx.checkpoint.files import exists, is_folder, status_of
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.checkpoint.locate import STEP_FOLDER, PathLike, as_path, names_in
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.errors import (
    CheckpointError,
    OptimizerGoneError,
    RankLostError,
    RngError,
    UnavailableError,
    some_of,
)
from paddle_ucx.training import schedule
from paddle_ucx.training.unlisted import require_finished

_SEARCHES = 20
_log = logging.getLogger("paddle_ucx")


class Candidate(NamedTuple):
    """What the search needs of an `Entry`, in JSON's types, so that one rank can list for all."""

    name: str
    identity: str
    is_unfinished: bool
    is_abandoned: bool


def latest(output_dir: PathLike, *, checksums: bool = True) -> Path | None:
    """The newest complete `checkpoint-N` of the run that saved last. Each one that is skipped gets a warning.

    It is None only if nothing was ever committed there. If that cannot be told, or no checkpoint is usable,
    it raises CheckpointError.

    Args:
        checksums: Whether to read the checkpoint through. Without that a flipped bit shows only in `resume`.
    """
    parent = as_path(output_dir)
    return search(parent, lambda: candidates(parent), lambda folder: require_complete(folder, checksums))


def search(parent: Path, listed: Callable[[], list[Candidate]], check: Callable[[Path], None]) -> Path | None:
    """The first candidate that passes `check`. A running job may replace or delete one meanwhile."""
    before = listed()
    for _ in range(_SEARCHES):
        failures = []
        for candidate in before:
            if candidate.is_abandoned:
                continue
            try:
                check(parent / candidate.name)
            except RankLostError:
                raise
            except (CheckpointError, RngError) as error:
                if (now := listed()) and now != before:
                    before = now
                    break
                # To go back because this user or release cannot read it now would lose good work.
                if isinstance(error, UnavailableError):
                    raise
                _log.warning("Passing over %s. %s: %s.", parent / candidate.name, error.subject, error.cause)
                failures += [] if candidate.is_unfinished else [error]
            else:
                if abandoned := [other.name for other in before if other.is_abandoned]:
                    _log.warning("Passing over %s, of a run that was rolled back.", some_of(abandoned))
                return parent / candidate.name
        else:
            if not all(candidate.is_unfinished for candidate in before):
                raise _none_usable(parent, before, failures)
            return None
    raise UnavailableError(parent, "its checkpoints keep changing", "Stop the job that is saving there")


def candidates(parent: Path) -> list[Candidate]:
    """In the order in which to try them."""
    if not _is_there(parent):
        return []
    entries = history.entries(parent)
    if all(entry.is_unfinished for entry in entries):
        _refuse_other_names(parent, {entry.folder.name for entry in entries})
    _require_known_order(entries)
    return [
        Candidate(entry.folder.name, entry.identity, entry.is_unfinished, entry.is_abandoned)
        for entry in entries
    ]


def require_complete(folder: Path, checksums: bool, weights_only: bool = False) -> None:
    if status_of(folder) is None and exists(folder):
        raise _broken_link(folder)
    listing = manifest.read(folder)
    if listing is None:
        require_finished(folder, weights_only)
        return
    if not weights_only and not listing.lists_training_state:
        raise CheckpointError(folder, "it holds a model alone, from save_model", "Use an earlier checkpoint")
    names = needed_files(listing, weights_only)
    try:
        (audit.check if checksums else audit.check_sizes)(listing, names)
    except UnavailableError:
        raise
    except CheckpointError:
        gone = [name for name in names if not exists(folder / name)]
        if any(map(filenames.is_optimizer_state, gone)) and not any(map(filenames.is_model_state, gone)):
            raise OptimizerGoneError.of(folder, f"its files {some_of(gone)} are missing") from None
        raise


def needed_files(listing: Manifest, weights_only: bool) -> list[str]:
    names = audit.essential_files(listing)
    if not weights_only:
        return names
    # skip_save_model_weight leaves the weights only in the master weights' files.
    has_weights = any(filenames.is_model_state(name) and not name.endswith(".json") for name in names)
    return [
        name
        for name in names
        if filenames.is_model_state(name)
        or (not has_weights and filenames.has_tensors(name) and not name.startswith("optimizer"))
    ]


def _is_there(parent: Path) -> bool:
    """False only if the nearest folder above it can be examined, and lacks it."""
    for path in parent.absolute(), *parent.absolute().parents:
        if status := status_of(path):
            if not stat.S_ISDIR(status.st_mode):
                raise UnavailableError(path, "it is a file", "Name the folder that holds the checkpoints")
            return path == parent.absolute()
        if exists(path):
            raise _broken_link(path)
    return False


def _require_known_order(entries: list[Entry]) -> None:
    """One that cannot be read may be the first save after a rollback, unless it is plainly older."""
    if unread := [entry for entry in entries if entry.error]:
        readable = (entry for entry in entries if not entry.error and not entry.is_unfinished)
        newest = next((status_of(entry.folder) for entry in readable), None)
        for entry in unread:
            status = status_of(entry.folder)
            if entry.error and status and not (newest and status.st_mtime_ns <= newest.st_mtime_ns):
                raise entry.error


def _refuse_other_names(parent: Path, ordered: set[str]) -> None:
    if _is_checkpoint(parent):
        raise UnavailableError(
            parent,
            "it is itself a checkpoint, and holds none that is named checkpoint-N",
            "Resume from it by its path, or name the folder above it",
        )
    others = [
        name
        for name in names_in(parent)
        if name not in ordered and not name.startswith((".ucx-scratch.", "lost+found"))
        if is_folder(parent / name) and _is_checkpoint(parent / name, or_holds_any=True)
    ]
    if others:
        raise UnavailableError(
            parent,
            f"it holds checkpoints whose names give no order: {some_of(others)}",
            "Resume from one by its path, or name them checkpoint-N with N the step. "
            "To start anew, use another folder",
        )


def _is_checkpoint(folder: Path, or_holds_any: bool = False) -> bool:
    """Weights alone, as of a base model, are none unless `save` wrote them."""
    return manifest.has_training_state(folder) or any(
        name == schedule.SCHEDULER_FILE
        or name.endswith(".pdopt")
        or filenames.is_optimizer_state(name)
        or (or_holds_any and STEP_FOLDER.fullmatch(name))
        for name in names_in(folder)
    )


def _broken_link(path: Path) -> UnavailableError:
    return UnavailableError(
        path, f"it is a broken link to {str(path.readlink())!r}", "Mount that storage, or remove the link"
    )


def _none_usable(
    parent: Path, listed: list[Candidate], failures: list[CheckpointError | RngError]
) -> CheckpointError:
    cause, remedy = f"none of its checkpoints {some_of([other.name for other in listed])} is usable", ""
    if failures:
        cause += f". Of the newest, {failures[0].subject}: {failures[0].cause}"
        remedy = f"{failures[0].remedy}. "
    if abandoned := [other.name for other in listed if other.is_abandoned]:
        remedy += f"A rollback has abandoned {some_of(abandoned)}, from which you can resume by name. "
    return CheckpointError(parent, cause, f"{remedy}To start anew, move them out of it or use another folder")
