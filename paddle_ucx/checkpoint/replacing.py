"""Which files of a folder belong to the checkpoint that a save replaces, and which it must not delete."""

from collections.abc import Collection
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.formats.part_names import is_part_file
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.storage.names import UNFINISHED


class OldFiles:
    """The files of a folder that is about to be replaced: the `OldContent` that a transaction asks for."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        """Weights that this package did not commit are refused. With `overwrite` they count as old state."""
        self._overwrite = overwrite or storage.exists(folder / UNFINISHED)
        self._is_ours = manifest.is_ours(folder)
        self._committed = _committed_files(folder)
        self.files: Collection[str] = audit.files_in(folder)
        self.protectable: Collection[str] = list(filter(filenames.is_state, self.files))
        self.weights = next(filter(self.is_state, filter(filenames.has_tensors, self.files)), None)
        if foreign := self._foreign_weights():
            raise CheckpointError(
                folder,
                f"it holds weights that paddle-ucx did not save: {some_of(foreign)}",
                "Save to another folder, or pass overwrite=True to delete them",
            )

    def is_state(self, name: str) -> bool:
        is_committed = name in (self._committed or ())
        if filenames.is_model_config(name):  # with other weights, a library would read those wrongly
            return is_committed or (self._overwrite and any(map(filenames.has_tensors, self.files)))
        if is_committed:
            return not filenames.is_editable(name)
        if self._overwrite:
            return filenames.is_state(name) or filenames.has_tensors(name)
        return self._is_ours and filenames.is_state(name)

    def _foreign_weights(self) -> list[str]:
        if self._overwrite:
            return []
        if self._committed is not None:
            # Tensors under a name that no loader opens are no part of the checkpoint, and stay.
            added = (name for name in self.files if name not in self._committed)
            return list(filter(filenames.is_tensor_state, added))
        if not self._is_ours:
            return list(filter(filenames.has_tensors, self.files))
        # The manifest is damaged, so only the names tell. A trainer may have saved in any format.
        if manifest.TRAINER_MARK in self.files:
            return []
        others = (name for name in self.files if not is_part_file(Path(name).name))
        return list(filter(filenames.is_tensor_state, others))


def _committed_files(folder: Path) -> Collection[str] | None:
    try:
        committed = manifest.read(folder)
    except UnavailableError:
        raise
    except CheckpointError:
        return None  # a job that has gone back past a damaged checkpoint saves that step again
    return committed.files if committed else None
