"""Checkpoint folders as the ranks see them."""

import os
import time
from pathlib import Path

from paddle_ucx.checkpoint.locate import PathLike
from paddle_ucx.errors import UnavailableError

# A network filesystem may remember for a while that a name did not exist.
_PATIENCE_SECONDS = 5


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise UnavailableError("path", f"{path!r} is not a path", "Name a folder")
    return Path(os.path.expanduser(path))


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
