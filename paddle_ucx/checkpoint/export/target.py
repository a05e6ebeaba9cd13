"""The folder that an export writes, and what must not be lost there."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.export.source import Source, describes_model
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.storage.names import STEP_FOLDER

_OWN_FOLDER = "Export to a folder of its own"
_log = logging.getLogger("paddle_ucx")


def require_replaceable(target: Path, source: Source, files_read: Iterable[Path], overwrite: bool) -> None:
    """No checkpoint is replaced, even with `overwrite`. The commit refuses foreign weights without it."""
    real, source_folder = _real(target), _real(source.folder)
    if source_folder.is_relative_to(real) or any(_real(path).is_relative_to(real) for path in files_read):
        raise CheckpointError(target, "it holds the source, which the export would replace", _OWN_FOLDER)
    if STEP_FOLDER.fullmatch(target.name) and _real(target.parent) in map(_real, source.near[1:]):
        raise CheckpointError(
            target, "it would look like a checkpoint of the source's run", "Give it another name"
        )
    if _is_part(real, source_folder):
        raise CheckpointError(target, f"it is a part of the checkpoint {real.parent}", _OWN_FOLDER)
    if not storage.is_folder(real):
        return
    folder = storage.files_folder(real)
    if _has_training_state(folder):
        raise CheckpointError(target, "it holds the state of a training run", _OWN_FOLDER)
    if any(map(STEP_FOLDER.fullmatch, storage.names_in(folder))):
        raise CheckpointError(target, "it is a folder of checkpoints", _OWN_FOLDER)
    if not overwrite and _has_trained_model(folder):
        raise CheckpointError(
            target,
            "it holds a model that a trainer saved",
            "Export to another folder, or pass overwrite=True to delete that model",
        )


def warn_of_leftovers(folder: Path, written: Collection[str]) -> None:
    """They may have been edited, so they are not deleted. But a library reads them with the new weights."""
    names = storage.names_in(folder) if storage.can_list(folder) else ()
    if leftovers := [name for name in names if describes_model(name) and name not in written]:
        _log.warning(
            "%s still has %s from before this export. Delete them if they belong to another model.",
            folder,
            some_of(leftovers, len(leftovers)),
        )


def _is_part(folder: Path, source_folder: Path) -> bool:
    """Such as `optimizer_state`, which a resume of the checkpoint around it would open."""
    parent = folder.parent
    if not storage.is_folder(parent) or not (parent == source_folder or _has_training_state(parent)):
        return False
    names = audit.files_in(folder) if storage.is_folder(folder) else ()
    return any(filenames.is_state(f"{folder.name}/{name}") for name in ("", *names))


def _has_training_state(folder: Path) -> bool:
    names = filenames.SCHEDULER, *filenames.TRAINER_STATES
    return manifest.has_training_state(folder) or any(storage.exists(folder / name) for name in names)


def _has_trained_model(folder: Path) -> bool:
    """An export's manifest describes no job."""
    with suppress(CheckpointError):  # the commit decides about a folder whose manifest is damaged
        committed = manifest.read(folder)
        return bool(committed and committed.job)
    return False


def _real(path: Path) -> Path:
    return storage.real_path(path.absolute())
