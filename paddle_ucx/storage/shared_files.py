"""Files that several processes write at once, each its own ranges."""

import ctypes
import os
import sys
from pathlib import Path

from paddle_ucx.storage.local import LocalWriter
from paddle_ucx.storage.registry import is_local

# Only these are known to keep every writer's pages. A bucket's mount uploads one writer's whole file.
_FILESYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "XFS",
    0x9123683E: "Btrfs",
    0xF2F52010: "F2FS",
    0x2FC12FC1: "ZFS",
    0x01021994: "tmpfs",
    0x794C7630: "overlayfs",
    0x6969: "NFS",
    0x0BD00BD0: "Lustre",
    0x47504653: "GPFS",
    0x00C36400: "CephFS",
}


def can_share(folder: Path) -> bool:
    """Whether processes may write one file in that folder, in ranges that share no page."""
    if sys.platform != "linux" or not is_local(folder):
        return False
    statfs = (ctypes.c_ulong * 32)()
    return not ctypes.CDLL(None).statfs(os.fsencode(folder), statfs) and statfs[0] in _FILESYSTEMS


class SharedWriter(LocalWriter):
    """Whichever writer comes first makes the file."""

    def __init__(self, path: Path, size: int) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            # Otherwise an NFS client would go on reporting the size that its own writes have reached.
            os.ftruncate(self._descriptor, size)
        except OSError:
            self.close()
            raise
