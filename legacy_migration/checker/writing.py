"""Giving a file new content, so that it keeps its owner, mode, ACL and links, and a kill loses nothing."""

import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO, NamedTuple

from legacy_migration.checker.parsers.text import SourceError
from paddle_ucx.storage import sync_folder

_TEMPORARY = re.compile(r"\.legacy-migration-[0-9a-f]{16}\.(tmp|journal)")


class _Journal(NamedTuple):
    """The record that undoes a write in place that was cut off."""

    name: bytes
    old: bytes
    new: bytes

    def packed(self) -> bytes:
        return b"%b\0%d\0%b%b" % (self.name, len(self.old), self.old, self.new)

    @classmethod
    def unpacked(cls, content: bytes) -> "_Journal":
        name, size, contents = content.split(b"\0", 2)
        return cls(name, contents[: int(size)], contents[int(size) :])

    def is_half_written(self, current: bytes) -> bool:
        """False for a file that someone has edited since."""
        if current in (self.old, self.new) or len(self.new) != len(current) < len(self.old):
            return False
        positions = zip_longest(current, self.old, _padded(self.new, len(self.old)))
        return all(byte in (None, new, old or 0) for byte, old, new in positions)


def require_writable(path: Path) -> None:
    """The mode counts too, since root may write anything."""
    if not path.stat().st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
        raise SourceError("it is read-only")


def rewrite(path: Path, old: bytes, new: bytes) -> None:
    """Give a real path new content, atomically if a new file can be made with the same attributes."""
    with _locked(path.parent), path.open("r+b") as file:
        if (current := file.read()) == new:  # through another of its hard links
            return
        if current != old:
            raise SourceError("it has changed since it was read")
        if os.fstat(file.fileno()).st_nlink > 1 or not _replace(path, new):
            _write_in_place(path, old, new)


def is_temporary(path: Path) -> bool:
    return bool(_TEMPORARY.fullmatch(path.name))


def recover(folder: Path) -> None:
    """Delete what a killed run has left there, after undoing a write that it had not finished."""
    if not any(_temporaries(folder)):
        return
    with _locked(folder):
        for path in _temporaries(folder):
            if path.suffix == ".journal":
                _roll_back(path)
            else:
                path.unlink()


def _temporaries(folder: Path) -> Iterator[Path]:
    return filter(is_temporary, folder.glob(".legacy-migration-*"))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """pre-commit starts several runs at once, and none may take another's file for a leftover."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _staged(folder: Path, content: bytes) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file that only this user can read."""
    path = folder / f".legacy-migration-{secrets.token_hex(8)}.tmp"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            yield path, file
    finally:
        path.unlink(missing_ok=True)


def _replace(path: Path, content: bytes) -> bool:
    with _staged(path.parent, content) as (temporary, file):
        try:
            _copy_attributes(path, file.fileno())
        except OSError:  # as for another user's file in a shared folder
            return False
        os.fsync(file.fileno())
        temporary.replace(path)
    sync_folder(path.parent)
    return True


def _copy_attributes(original: Path, descriptor: int) -> None:
    """The mode comes last: before that it would open the copy to the wrong group, or to the folder's ACL."""
    status, names = original.stat(), os.listxattr(original)
    os.fchown(descriptor, status.st_uid, status.st_gid)
    for name in set(os.listxattr(descriptor)).difference(names):
        os.removexattr(descriptor, name)
    for name in names:
        os.setxattr(descriptor, name, os.getxattr(original, name))
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _write_in_place(path: Path, old: bytes, new: bytes) -> None:
    with _staged(path.parent, _Journal(os.fsencode(path.name), old, new).packed()) as (temporary, file):
        os.fsync(file.fileno())
        journal = temporary.replace(temporary.with_suffix(".journal"))
    try:
        sync_folder(path.parent)
        _overwrite(path, new)
    finally:
        _roll_back(journal)


def _overwrite(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:
        status = os.fstat(file.fileno())
        file.write(_padded(content, status.st_size))
        file.truncate(len(content))
        if os.fstat(file.fileno()).st_mode != status.st_mode:  # a write clears set-user-ID
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
        os.fsync(file.fileno())


def _padded(content: bytes, size: int) -> bytes:
    """Until the file is cut to its new length, it ends in empty lines and not in a piece of the old text."""
    return content.ljust(size, b"\n")


def _roll_back(path: Path) -> None:
    """The journal stays only if its file is still half written."""
    with suppress(FileNotFoundError, ValueError):  # the file is gone, or this is no journal
        journal = _Journal.unpacked(path.read_bytes())
        target = path.with_name(os.fsdecode(journal.name))
        status = target.lstat()
        is_trusted = stat.S_ISREG(status.st_mode) and path.lstat().st_uid in (os.geteuid(), status.st_uid)
        if is_trusted and journal.is_half_written(target.read_bytes()):
            _overwrite(target, journal.old)
    path.unlink()
