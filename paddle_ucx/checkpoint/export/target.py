"""The folder that an export writes, and what must not be lost there."""

from collections.abc import Iterable
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.export.source import Source
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.names import STEP_FOLDER

_OWN_FOLDER = "Export to a folder of its own"


def require_replaceable(target: Path, source: Source, files_read: Iterable[Path]) -> None:
    """These are refused even with `overwrite`. The commit refuses foreign weights without it."""
    real, source_folder = _real(target), _real(source.folder)
    if source_folder.is_relative_to(real) or any(_real(path).is_relative_to(real) for path in files_read):
        raise CheckpointError(target, "it holds the source, which the export would replace", _OWN_FOLDER)
    if STEP_FOLDER.fullmatch(target.name) and _real(target.parent) == _real(source.path.absolute().parent):
        raise CheckpointError(
            target, "it would look like a checkpoint of the source's run", "Give it another name"
        )
    if not storage.is_folder(real):
        return
    folder = storage.files_folder(real)
    names = storage.names_in(folder)
    if manifest.has_training_state(folder) or {filenames.SCHEDULER, *filenames.TRAINER_STATES} & {*names}:
        raise CheckpointError(target, "it holds the state of a training run", _OWN_FOLDER)
    if any(map(STEP_FOLDER.fullmatch, names)):
        raise CheckpointError(target, "it is a folder of checkpoints", _OWN_FOLDER)
    if real.is_relative_to(source_folder) and not manifest.is_ours(real):
        prefix = real.relative_to(source_folder).as_posix()
        if any(filenames.is_state(f"{prefix}/{name}") for name in audit.files_in(real)):
            raise CheckpointError(target, "it is a part of the source", _OWN_FOLDER)


def _real(path: Path) -> Path:
    return storage.real_path(path.absolute())
