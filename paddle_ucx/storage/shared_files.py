"""Files that several processes write at once, each its own ranges."""

import os
from pathlib import Path

from paddle_ucx.storage import mounts
from paddle_ucx.storage.local import LocalWriter
from paddle_ucx.storage.registry import is_local

# Only these are known to keep every writer's pages. A bucket's mount uploads one writer's whole file.
_FILESYSTEMS = {"ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"}
_FILESYSTEMS |= {"nfs", "nfs4", "lustre", "gpfs", "ceph"}


def can_share(folder: Path) -> bool:
    """Whether processes may write one file in that folder, in ranges that share no page."""
    return is_local(folder) and mounts.mount_of(folder)[0] in _FILESYSTEMS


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
