"""Python's file functions, led through the overlay. Neither run then changes a file, or sees the other's."""

from __future__ import annotations

import _io
import io
import os
import posix
import stat
import sys
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any, Iterator

from . import confinement, hooks
from .hooks import Function
from .overlay import Location, Overlay
from .settings import Settings

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_overlay: Overlay


def redirect(settings: Settings) -> None:
    global _overlay
    _overlay = Overlay(os.path.realpath(settings.files_folder), confinement.writable_folders(settings))
    wrappers: dict[Function, Function] = {
        io.open: _open,
        os.open: _open_descriptor,
        **dict.fromkeys([os.stat, os.access, os.chdir, os.statvfs, os.listxattr, os.getxattr], _read),
        **dict.fromkeys([os.lstat, os.readlink], partial(_read, follow=False)),
        **dict.fromkeys([os.chmod, os.chown, os.utime, os.truncate, os.setxattr], _change),
        **dict.fromkeys([os.mkdir, os.mkfifo], _create),
        **dict.fromkeys([os.remove, os.unlink, os.rmdir], _remove),
        **dict.fromkeys([os.rename, os.replace], _rename),
        os.listdir: _listdir,
        os.scandir: _scandir,
        os.link: _link,
        os.symlink: _symlink,
        os.getcwd: lambda getcwd: _overlay.as_the_job_sees(getcwd()),
    }
    # A partial, like a built-in function, becomes no method in a class. Before 3.11 pathlib needs that.
    replacements: dict[Function, Function] = {
        original: update_wrapper(partial(wrapper, original), original)
        for original, wrapper in wrappers.items()
    }
    for supporting in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        supporting.update([replacements[original] for original in supporting if original in replacements])
    modules = [module for module in sys.modules.values() if module not in (posix, _io)]
    hooks.rebind([*modules, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)], replacements)


def path_to_read(path: Any) -> str:
    """For native code, which must be given the real path."""
    return _overlay.to_read(_locate(path))


def path_to_write(path: Any) -> str:
    """For native code that writes a whole file. Paddle's makes the folders too."""
    location = _locate(path)
    os.makedirs(os.path.dirname(location.path), exist_ok=True)
    return _overlay.to_write(location, keep_content=False)


def _locate(path: Any, dir_fd: int | None = None, follow: bool = True) -> Location:
    if isinstance(path, int):
        path, dir_fd = ".", path
    if not (name := os.fsdecode(path)):
        posix.stat(name)  # for its error
    if not name.startswith("/"):
        folder = posix.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}")
        name = f"{_overlay.as_the_job_sees(folder)}/{name}"
    return _overlay.locate(name, follow)


def _like(path: Any, name: str) -> Any:
    return name if isinstance(path, int) or isinstance(os.fspath(path), str) else os.fsencode(name)


def _open(open_file: Function, /, file: Any, *arguments: Any, **named: Any) -> Any:
    """With an opener the file keeps the name that the job gave."""
    if len(arguments) < 7 and not named.get("opener"):
        named["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    return open_file(file, *arguments, **named)


def _open_descriptor(
    open_descriptor: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> Any:
    if not flags & _WRITING:
        return _read(open_descriptor, path, flags, mode, dir_fd=dir_fd, follow=not flags & os.O_NOFOLLOW)
    location = _locate(path, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return open_descriptor(_overlay.to_create(location), flags, mode)
    return open_descriptor(_overlay.to_write(location, keep_content=not flags & os.O_TRUNC), flags, mode)


def _read(function: Function, /, path: Any = None, *arguments: Any, follow: bool = True, **named: Any) -> Any:
    if isinstance(path, (str, bytes, os.PathLike)) and os.fspath(path):
        location = _locate(path, named.get("dir_fd"), follow and named.get("follow_symlinks", True))
        # Even a real file may be reached through a folder or a link that only the overlay has.
        path = _like(path, _overlay.to_read(location) + "/" * os.fsdecode(path).endswith("/"))
    return function(path, *arguments, **named)


def _change(function: Function, /, path: Any, *arguments: Any, **named: Any) -> Any:
    if not isinstance(path, int):
        path = _overlay.to_write(_locate(path, named.get("dir_fd"), named.get("follow_symlinks", True)))
    return function(path, *arguments, **named)


def _create(
    function: Function, /, path: Any, *arguments: Any, dir_fd: int | None = None, **named: Any
) -> None:
    function(_overlay.to_create(_locate(path, dir_fd, follow=False)), *arguments, **named)


def _remove(function: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
    _overlay.remove(_locate(path, dir_fd, follow=False), is_folder=function is posix.rmdir)


def _rename(
    _: Function, /, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> None:
    _overlay.rename(_locate(src, src_dir_fd, follow=False), _locate(dst, dst_dir_fd, follow=False))


def _link(
    link: Function,
    /,
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    """To a copy, or a write through the link would change the real file."""
    source = _overlay.to_write(_locate(src, src_dir_fd, follow_symlinks))
    link(source, _overlay.to_create(_locate(dst, dst_dir_fd, follow=False)))


def _symlink(
    symlink: Function, /, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
) -> None:
    symlink(src, _overlay.to_create(_locate(dst, dir_fd, follow=False)))


def _listdir(listdir: Function, /, path: Any = None) -> Any:
    folder = _locate(path := "." if path is None else path)
    if not (folder.upper and folder.is_folder):
        return listdir(_like(path, _overlay.to_read(folder)))
    return [_like(path, os.path.basename(child.path)) for child in _overlay.children(folder)]


def _scandir(scandir: Function, /, path: Any = None) -> Any:
    folder = _locate(path := "." if path is None else path)
    if not folder.upper and not folder.is_hidden:
        with suppress(FileNotFoundError):  # the way to it may be only in the overlay
            return scandir(path)
    return _Entries(_Entry(path, folder, name) for name in os.listdir(path))


class _Entry:
    """An `os.DirEntry`, of which Python code can make none."""

    def __init__(self, given: Any, folder: Location, name: Any) -> None:
        self.name, self._absolute = name, os.path.join(folder.path, os.fsdecode(name))
        self.path = name if isinstance(given, int) else os.path.join(given, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_IFLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: int, follow: bool) -> bool:
        status = _overlay.locate(self._absolute, follow).status
        return bool(status and stat.S_IFMT(status.st_mode) == kind)


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close
