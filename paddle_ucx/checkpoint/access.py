"""Who may read and change a checkpoint. A save over one keeps what its user has set."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paddle_ucx.errors import CheckpointError

_DEFAULT_ACL = "system.posix_acl_default"
_ACLS = ("system.posix_acl_access", _DEFAULT_ACL, "system.nfs4_acl")


def make_private_folder(folder: Path, like: Path) -> None:
    """Only its owner can enter it, and its files get the group and the ACL that they would get in `like`."""
    folder.mkdir(0o700)
    wanted = like.stat()
    _set_group(folder, like, wanted.st_gid)
    _copy_acl(like, folder, _DEFAULT_ACL)
    if (mode := folder.stat().st_mode) & stat.S_ISGID != wanted.st_mode & stat.S_ISGID:
        folder.chmod(stat.S_IMODE(mode) ^ stat.S_ISGID)


def copy(source: Path, target: Path) -> None:
    """Only what differs is set, since some mounts refuse every change."""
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


def first_protected(folder: Path, names: Iterable[str], whole: bool = True) -> Path | None:
    """The folder or a named file if it is read-only, which binds root too, or what we cannot empty.

    Unless the `whole` folder is to go, only the former count.
    """
    for path in folder, *(folder / name for name in names):
        if not path.lstat().st_mode & 0o222:
            return path
    for inner, _, _ in os.walk(folder) if whole else ():
        may_change_mode = inner != str(folder) and os.stat(inner).st_uid == os.geteuid()
        if not may_change_mode and not os.access(inner, os.W_OK, effective_ids=True):
            return Path(inner)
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
