"""`latest`: telling whole checkpoints from torn and damaged ones."""

import logging
import os
from pathlib import Path

from paddle_ucx.checkpoint import audit, commit, manifest
from paddle_ucx.checkpoint.locate import STEP_FOLDER, PathLike, as_path, names_in
from paddle_ucx.errors import CheckpointError, RngError, UnavailableError
from paddle_ucx.training.unlisted import require_finished

_log = logging.getLogger("paddle_ucx")


def latest(output_dir: PathLike, *, checksums: bool = True) -> Path | None:
    """The whole `checkpoint-N` with the highest N, or None. Each one that is passed over gets a warning.

    Args:
        checksums: Whether to read the checkpoint through. Without that a flipped bit shows only in `resume`.
    """
    for folder in candidates(output_dir):
        try:
            require_whole(folder, checksums)
        except (CheckpointError, RngError) as error:
            pass_over(folder, error)
        else:
            return folder
    return None


def candidates(output_dir: PathLike) -> list[Path]:
    """The newest first. The previous content of a checkpoint follows it, if a save over it was cut short."""
    parent = as_path(output_dir)
    if not os.path.lexists(parent):
        return []
    if parent.is_file():
        raise UnavailableError(parent, "it is a file", "Name the folder that holds the checkpoints")
    steps = {
        name: (int(found[1]), found[0] == name)
        for name in names_in(parent)
        if (found := STEP_FOLDER.fullmatch(name.removeprefix(commit.PREVIOUS_PREFIX)))
    }
    return [parent / name for name in sorted(steps, key=steps.__getitem__, reverse=True)]


def require_whole(folder: Path, checksums: bool) -> None:
    listing = manifest.read(folder)
    if listing is None:
        require_finished(folder)
    elif checksums:
        audit.check(listing, listing.files)
    else:
        audit.check_sizes(listing, listing.files)


def pass_over(folder: Path, error: CheckpointError | RngError) -> None:
    # To go back to an older one because this user or release cannot read it would lose good work.
    if isinstance(error, UnavailableError):
        raise error
    _log.warning("Passing over %s. %s: %s.", folder, error.subject, error.cause)
