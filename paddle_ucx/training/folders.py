"""Checkpoint folders as the ranks see them."""

import os
import time
from pathlib import Path

from paddle_ucx.checkpoint.files import is_folder
from paddle_ucx.checkpoint.locate import PathLike, as_path, names_in

# A network filesystem may remember for a while that a name did not exist.
_PATIENCE_SECONDS = 5


def real(path: PathLike) -> Path:
    return Path(os.path.realpath(as_path(path)))


def appears(path: Path) -> bool:
    """Whether this rank sees what rank 0 has just made."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (is_folder(path.parent) and path.name in names_in(path.parent)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
