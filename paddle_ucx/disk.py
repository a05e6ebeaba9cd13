"""Paths, the errors of storage, and writes that survive a power cut."""

import errno
import os
import re
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

NO_URL = "URLs are not supported", "Name a folder on a disk, or on a mount of that storage"
RETRY_PAUSES = (0.05, 0.2, 0.75, 2.0)

# Linux takes a lease from its holder after 45 s.
_LEASE_SECONDS = 60
# With one slash too, since that is what Path makes of two.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:/")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value)) and "\0" not in str(value)


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fsdecode(path)))


def is_damage(error: OSError) -> bool:
    """Other errors, such as EIO, a lost mount or no permission, say nothing about the file."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)


def retried(action: Callable[[], Result]) -> Result:
    """Try again after the errors that a network filesystem gives for a moment."""
    pauses, lease_ends = iter(RETRY_PAUSES), time.monotonic() + _LEASE_SECONDS
    while True:
        try:
            return action()
        except OSError as error:
            if is_damage(error) or error.errno in (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG):
                raise
            is_leased = error.errno == errno.EAGAIN and time.monotonic() < lease_ends
            if (pause := 0.05 if is_leased else next(pauses, None)) is None:
                raise
            time.sleep(pause)


def status(path: Path, follow_links: bool = True) -> os.stat_result | None:
    """None only if there is no such file. `os.path.exists` says the same of one that it cannot reach."""
    try:
        return retried(lambda: os.stat(path) if follow_links else os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def replace(path: Path, content: bytes) -> None:
    """The file has its old content or the new, never a part."""
    replace_all({path: content})


def replace_all(contents: Mapping[Path, bytes]) -> None:
    """None is replaced until all are written."""
    temporaries = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp") for path in contents}
    try:
        for path, temporary in temporaries.items():
            with temporary.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in temporaries.items():
            temporary.replace(path)
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)
    for folder in {path.parent for path in contents}:
        sync_folder(folder)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    try:
        sync(folder)
    except OSError as error:
        # Other errors come from network filesystems that cannot sync a folder.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
