"""Owners, modes and ACLs, which only a filesystem has. A save over a checkpoint keeps them."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.registry import is_local

_DEFAULT_ACL = "system.posix_acl_default"
_ACLS = ("system.posix_acl_access", _DEFAULT_ACL, "system.nfs4_acl")


def make_private_folder(folder: Path, like: Path) -> None:
    """Only its owner can enter the new folder. Its files get the group and default ACL of `like`."""
    folder.mkdir(0o700)
    wanted = like.stat()
    _set_group(folder, like, wanted.st_gid)
    _copy_acl(like, folder, _DEFAULT_ACL)
    if (mode := folder.stat().st_mode) & stat.S_ISGID != wanted.st_mode & stat.S_ISGID:
        folder.chmod(stat.S_IMODE(mode) ^ stat.S_ISGID)


def copy(source: Path, target: Path) -> None:
    """Give the target the source's access. Only what differs is set: some mounts refuse every change."""
    if not is_local(target):
        return
    wanted = source.stat()
    _set_group(target, source, wanted.st_gid)
    for name in _ACLS:
        _copy_acl(source, target, name)
    present = target.stat()
    if stat.S_IMODE(present.st_mode) != stat.S_IMODE(wanted.st_mode):
        target.chmod(stat.S_IMODE(wanted.st_mode))
    if present.st_uid != wanted.st_uid:
        with suppress(PermissionError):  # only root can give a file away
            os.chown(target, wanted.st_uid, -1)


def require_writable(folder: Path, names: Iterable[str], recursive: bool) -> None:
    if protected := first_protected(folder, names, recursive):
        raise CheckpointError(
            protected, "it is write-protected", "Save to another folder, or make it writable (chmod u+w)"
        )


def first_protected(folder: Path, names: Iterable[str], recursive: bool = True) -> Path | None:
    """The folder or a named file whose mode is read-only, which stops root too.

    With `recursive`, also a subfolder that this user could not empty.
    """
    if not is_local(folder):
        return None
    for path in folder, *(folder / name for name in names):
        if not path.lstat().st_mode & 0o222:
            return path
    for subfolder, _, _ in os.walk(folder) if recursive else ():
        may_change_mode = subfolder != str(folder) and os.stat(subfolder).st_uid == os.geteuid()
        if not may_change_mode and not os.access(subfolder, os.W_OK, effective_ids=True):
            return Path(subfolder)
    return None


def _set_group(target: Path, source: Path, group: int) -> None:
    if target.stat().st_gid != group:
        try:
            os.chown(target, -1, group)
        except PermissionError:
            raise CheckpointError(
                source,
                f"it belongs to the group {group}, which this user cannot give to its replacement",
                "Save to another folder, or change its group",
            ) from None


def _copy_acl(source: Path, target: Path, name: str) -> None:
    if (wanted := _acl(source, name)) != _acl(target, name):
        if wanted is None:
            os.removexattr(target, name)
        else:
            os.setxattr(target, name, wanted)


def _acl(path: Path, name: str) -> bytes | None:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP, errno.ENOSYS):
            return None
        raise
