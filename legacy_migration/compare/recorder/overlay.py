"""A copy-on-write view of the filesystem, as in overlayfs, which needs privileges that containers lack.

What the job writes goes to an upper folder, under its absolute path. A whiteout hides a real path and all
below it. Both are on disk, so ranks and workers share the view.
"""

from __future__ import annotations

import errno
import hashlib
import os
import posix
import stat
from _io import FileIO
from contextlib import suppress
from typing import NamedTuple, Sequence

_MOST_LINKS = 40
SHARED_MEMORY = "/dev/shm"  # below /dev, but people keep checkpoints there


class Location(NamedTuple):
    """A path as the job sees it."""

    path: str  # absolute, without links
    upper: os.stat_result | None
    lower: os.stat_result | None  # the real file, unless it is hidden
    is_hidden: bool

    @property
    def status(self) -> os.stat_result | None:
        return self.upper or self.lower

    @property
    def is_folder(self) -> bool:
        return _is_folder(self.status)


class Overlay:
    """Its methods take absolute paths. It calls `posix`, since the functions of `os` lead here."""

    def __init__(self, folder: str, writable: Sequence[str]) -> None:
        self._upper, self._whiteouts = folder + "/written", folder + "/removed"
        self._writable = tuple(path.rstrip("/") + "/" for path in writable)
        os.makedirs(self._upper, exist_ok=True)
        os.makedirs(self._whiteouts, exist_ok=True)

    def as_the_job_sees(self, path: str) -> str:
        """For a path that the kernel has reported."""
        return (path[len(self._upper) :] or "/") if f"{path}/".startswith(self._upper + "/") else path

    def locate(self, path: str, follow: bool = True) -> Location:
        root = Location("", _lstat(self._upper), _lstat("/"), False)
        trail, names, links = [root], path.split("/")[::-1], 0
        while names:
            name, parent = names.pop(), trail[-1]
            if parent.status and not (parent.is_folder or stat.S_ISLNK(parent.status.st_mode)):
                raise _error(errno.ENOTDIR, path)
            if name == "..":
                if not parent.status:
                    raise _error(errno.ENOENT, path)
                del trail[max(1, len(trail) - 1) :]
            elif name not in ("", "."):
                found = self._child(parent, name)
                is_link = found.status and stat.S_ISLNK(found.status.st_mode) and (follow or bool(names))
                # The links of /proc to pipes and deleted files lead to no path.
                if not is_link or (
                    found.path.startswith("/proc/") and not _lstat(posix.readlink(found.path))
                ):
                    trail.append(found)
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = posix.readlink(self.to_read(found))
                names += target.split("/")[::-1]
                if target.startswith("/"):
                    del trail[1:]
        return trail[-1] if trail[-1].path else root._replace(path="/")

    def is_shadowed(self, location: Location) -> bool:
        """Whether the real file is not the one to read. Of a folder in both layers, it is."""
        return location.is_hidden or bool(
            location.upper and not (location.is_folder and _is_folder(location.lower))
        )

    def to_read(self, location: Location) -> str:
        return self._upper + location.path if self.is_shadowed(location) else location.path

    def to_write(self, location: Location, keep_content: bool = True) -> str:
        if self._is_direct(location):
            return location.path
        target = self._make_parents(location)
        if location.lower and not location.upper:
            _copy(location.path, target, location.lower, keep_content)
        return target

    def to_create(self, location: Location) -> str:
        if location.status:
            raise _error(errno.EEXIST, location.path)
        return self.to_write(location)

    def children(self, folder: Location) -> list[Location]:
        """In the real folder's order, on which a job's data may depend."""
        names = posix.listdir(folder.path) if _is_folder(folder.lower) else []
        names += sorted(posix.listdir(self._upper + folder.path)) if folder.upper else []
        parent = folder._replace(path=folder.path.rstrip("/"))
        return [child for name in dict.fromkeys(names) if (child := self._child(parent, name)).status]

    def remove(self, location: Location, is_folder: bool) -> None:
        self._require_replaceable(location, is_folder)
        remove = posix.rmdir if is_folder else posix.unlink
        if self._is_direct(location):
            return remove(location.path)
        target = self._make_parents(location)
        self._hide(location)
        if location.upper:
            remove(target)

    def rename(self, source: Location, target: Location) -> None:
        if not source.status:
            raise _error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if target.status:
            self._require_replaceable(target, source.is_folder)
        destination = target.path if self._is_direct(target) else self._make_parents(target)
        _move(self._copy_up_tree(source), destination)
        self._hide(source)
        self._hide(target)

    def _child(self, parent: Location, name: str) -> Location:
        path = f"{parent.path}/{name}"
        if not parent.upper:  # then nothing below it has been written or removed
            return Location(path, None, None if parent.is_hidden else _lstat(path), parent.is_hidden)
        is_hidden = parent.is_hidden or bool(_lstat(self._whiteout(path)))
        return Location(path, _lstat(self._upper + path), None if is_hidden else _lstat(path), is_hidden)

    def _is_direct(self, location: Location) -> bool:
        mode = location.status.st_mode if location.status else stat.S_IFREG
        is_device_or_pipe = stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        path = location.path + "/"
        is_shared_memory = path.startswith(SHARED_MEMORY + "/")
        folders = (folder for folder in self._writable if not (is_shared_memory and folder == "/dev/"))
        return (is_device_or_pipe and not location.upper) or path.startswith(tuple(folders))

    def _make_parents(self, location: Location) -> str:
        """Returns the path in the upper folder."""
        parent = self.locate(os.path.dirname(location.path))
        if not parent.is_folder:
            raise _error(errno.ENOTDIR if parent.status else errno.ENOENT, location.path)
        if not parent.upper:
            with suppress(FileExistsError):  # another rank was faster
                posix.mkdir(self._make_parents(parent))
        return self._upper + location.path

    def _copy_up_tree(self, location: Location) -> str:
        path = self.to_write(location)
        if location.is_folder and not self._is_direct(location):
            for child in self.children(self.locate(location.path)):
                self._copy_up_tree(child)
        return path

    def _require_replaceable(self, location: Location, is_folder: bool) -> None:
        if not location.status:
            raise _error(errno.ENOENT, location.path)
        if location.is_folder != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, location.path)
        if is_folder and self.children(location):
            raise _error(errno.ENOTEMPTY, location.path)

    def _hide(self, location: Location) -> None:
        if location.lower and not self._is_direct(location):
            FileIO(self._whiteout(location.path), "w").close()

    def _whiteout(self, path: str) -> str:
        return f"{self._whiteouts}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"


def _lstat(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except OSError:
        return None


def _is_folder(status: os.stat_result | None) -> bool:
    return bool(status and stat.S_ISDIR(status.st_mode))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _copy(source: str, target: str, status: os.stat_result, with_content: bool = True) -> None:
    """One entry. If another rank has copied it meanwhile, that copy stays."""
    with suppress(FileExistsError):
        if stat.S_ISDIR(status.st_mode):
            posix.mkdir(target)
        elif stat.S_ISLNK(status.st_mode):
            posix.symlink(posix.readlink(source), target)
        else:
            with FileIO(source) as original, FileIO(target, "x") as copy:
                while with_content and posix.sendfile(copy.fileno(), original.fileno(), None, 1 << 30):
                    pass
            posix.chmod(target, stat.S_IMODE(status.st_mode))
            posix.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _move(source: str, target: str) -> None:
    try:
        return posix.rename(source, target)
    except OSError as error:
        # The upper folder may be on another disk, and Landlock's first version lets nothing leave its folder.
        if error.errno != errno.EXDEV:
            raise
    status = posix.lstat(source)
    remove = posix.rmdir if _is_folder(status) else posix.unlink
    if _lstat(target):
        remove(target)
    _copy(source, target, status)
    for name in posix.listdir(source) if _is_folder(status) else ():
        _move(f"{source}/{name}", f"{target}/{name}")
    remove(source)
