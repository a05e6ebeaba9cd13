"""Checkpoint folders as the ranks see them."""

import os
import time
from pathlib import Path

from paddle_ucx.checkpoint.locate import PathLike, as_path

# A network filesystem may remember for a while that a name did not exist.
_PATIENCE_SECONDS = 5


def real(path: PathLike) -> Path:
    return Path(os.path.realpath(as_path(path)))


def appears(path: Path) -> bool:
    """Whether this rank sees what rank 0 has just made."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (path.parent.is_dir() and path.name in os.listdir(path.parent)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
