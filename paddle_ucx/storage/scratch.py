"""Folders under TMPDIR for a library's own code, which reads and writes only the operating system's files."""

import hashlib
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from paddle_ucx.errors import CheckpointError

# For each working folder of this process, the URL or the mount that it stands for.
_origins: dict[Path, Path] = {}


def folder(name: str) -> Path:
    """It is the same for all of this user's processes on a host. It may not exist yet."""
    root = Path(os.path.realpath(tempfile.gettempdir()), f"paddle-ucx-{os.geteuid()}")
    root.mkdir(0o700, exist_ok=True)
    status = root.lstat()
    # The libraries unpickle what they find there.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise CheckpointError(root, "another user could write there", "Delete it, or set TMPDIR")
    return root / name


def remove(path: Path) -> None:
    """Several processes may do so at once."""
    shutil.rmtree(path, ignore_errors=True)


def working_folder(origin: Path) -> Path:
    """Where a trainer writes what is meant for `origin`."""
    path = folder(f"output-{hashlib.sha256(os.fsencode(origin)).hexdigest()[:16]}")
    path.mkdir(exist_ok=True)
    _origins[path] = origin
    return path


def origin_of(path: Path) -> Path:
    """What a path in a working folder stands for. Any other comes back as it is."""
    for working, origin in _origins.items():
        if path.is_relative_to(working):
            return origin / path.relative_to(working)
    return path


def remove_misread_url(url: Path, directory: str) -> bool:
    """Delete the empty folders that `os.makedirs(url)` has made there. Returns whether all are gone."""
    top = Path(directory, url.parts[0])
    for path, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(path)
    return not os.path.lexists(os.path.join(directory, url))
