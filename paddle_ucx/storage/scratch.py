"""Folders under TMPDIR for a library's own code, which reads and writes only the operating system's files."""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    path = folder(f"output-{_digest(origin)}")
    path.mkdir(exist_ok=True)
    _origins[path] = origin
    return path


def origin_of(path: Path) -> Path:
    """What a path in a working folder stands for. Any other comes back as it is."""
    for working, origin in _origins.items():
        if path.is_relative_to(working):
            return origin / path.relative_to(working)
    return path


class Users:
    """This host's processes that use a working folder. One that is killed ceases to count."""

    def __init__(self, working: Path) -> None:
        self._working, self._presence = working, -1

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """With other processes and threads. The other methods need this."""
        with open(self._working.with_suffix(".turn"), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked worker may have the file open too

    def join(self) -> bool:
        """Returns whether this process is the first."""
        self._presence = os.open(self._working.with_suffix(".users"), os.O_RDWR | os.O_CREAT, 0o600)
        is_first = self._is_alone()
        fcntl.flock(self._presence, fcntl.LOCK_SH)
        return is_first

    def leave(self) -> bool:
        """Returns whether this process is the last."""
        is_last = self._is_alone()
        fcntl.flock(self._presence, fcntl.LOCK_UN)
        return is_last

    def _is_alone(self) -> bool:
        try:
            fcntl.flock(self._presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


class MisreadUrl:
    """`./s3:/bucket/key`, where code that takes a URL for a path writes.

    Attributes:
        link: Leads there. The folder's own path would be taken for the URL.
    """

    def __init__(self, url: Path) -> None:
        self._top, target = os.path.join(os.getcwd(), url.parts[0]), os.path.join(os.getcwd(), *url.parts)
        self.link = folder(f"misread-{_digest(target)}")
        with suppress(FileExistsError):
            self.link.symlink_to(target)

    def remove_empty_folders(self) -> None:
        for path, _, _ in os.walk(self._top, topdown=False):
            with suppress(OSError):
                os.rmdir(path)


def _digest(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
