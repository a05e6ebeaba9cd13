"""Two shortcuts through Linux's memory management. Where one is unavailable, loading is only slower."""

import ctypes
import fcntl
import mmap
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from paddle_ucx.storage.base import ByteArray

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
# Only there does a lease hold off every writer: ext4, XFS, Btrfs, F2FS, tmpfs and overlayfs.
_LOCAL_FILESYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x01021994, 0x794C7630}

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Filling new memory is mostly page faults, and huge pages need 512 times fewer."""
    if sys.platform == "linux" and nbytes >= 2 * _HUGE_PAGE:
        lead = -address % mmap.PAGESIZE
        _libc.madvise(address + lead, nbytes - lead, _MADV_HUGEPAGE)


@contextmanager
def mapped(fd: int, offset: int, size: int) -> Iterator["ByteArray | None"]:
    """A range of a file as it lies in the page cache, or None where mapping it is not safe.

    Touching a mapping kills the process if the file has shrunk or the disk fails. So a lease keeps
    writers out, and a range that is not entirely in the cache is left to calls that can report an error.
    """
    if not _take_lease(fd):
        yield None
        return
    try:
        yield _map(fd, offset, size)
    finally:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _take_lease(fd: int) -> bool:
    statfs = (ctypes.c_ulong * 32)()
    if sys.platform != "linux" or _libc.fstatfs(fd, statfs) or statfs[0] not in _LOCAL_FILESYSTEMS:
        return False
    try:
        # A waiting writer is announced by a signal. SIGIO, the default, would end the process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _map(fd: int, offset: int, size: int) -> "ByteArray | None":
    import numpy as np  # here, so that the checker and `doctor` start without it

    lead = offset % _HUGE_PAGE
    try:
        window = np.frombuffer(
            mmap.mmap(fd, lead + size, prot=mmap.PROT_READ, offset=offset - lead), np.uint8
        )
    except (OSError, ValueError):
        return None
    first_page = lead - lead % mmap.PAGESIZE
    length = lead + size - first_page
    cached = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    if _libc.mincore(window.ctypes.data + first_page, length, cached) or 0 in cached.raw:
        return None
    return window[lead:]
