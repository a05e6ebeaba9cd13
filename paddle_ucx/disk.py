"""Paths, the errors of storage, and writes that survive a power cut."""

import errno
import os
import secrets
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value)) and "\0" not in str(value)


def is_damage(error: OSError) -> bool:
    """Other errors, such as a lost mount or no permission, say nothing about the file."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EIO, errno.EBADMSG)


def replace(path: Path, content: bytes, like: os.stat_result | None = None) -> None:
    """The file has its old content or the new, never a part."""
    replace_all({path: content}, like)


def replace_all(contents: Mapping[Path, bytes], like: os.stat_result | None = None) -> None:
    """None is replaced until all are written. They get the mode and, if allowed, the owner of `like`."""
    temporaries = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp") for path in contents}
    try:
        for path, temporary in temporaries.items():
            with temporary.open("xb") as file:
                if like:
                    for owner in (-1, like.st_gid), (like.st_uid, -1):
                        with suppress(OSError):
                            os.fchown(file.fileno(), *owner)
                    os.fchmod(file.fileno(), stat.S_IMODE(like.st_mode))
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
