"""The kernel's table of mounts."""

import os
import re
from pathlib import Path

_BUCKET_PROGRAMS = "blobfuse2? bosfs cosfs gcsfuse geesefs goofys mountpoint-s3 obsfs ossfs2? rclone s3fs"
_BUCKET = re.compile(rf"(fuse\.)?({_BUCKET_PROGRAMS.replace(' ', '|')})")
_NETWORK_TYPES = (
    "9p afs beegfs ceph cifs fuse gfs2 glusterfs gpfs lustre nfs4? ocfs2 panfs smb3 virtiofs wekafs"
)
_NETWORKED = re.compile(rf"{_NETWORK_TYPES.replace(' ', '|')}|fuse\.(?!fuse-overlayfs).*")


def table() -> dict[Path, tuple[str, str]]:
    """The filesystem's type and its source, by mount point."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields, _, rest = line.partition(b" - ")
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), fields.split(b" ")[4])
        kind, source = os.fsdecode(rest).split(" ")[:2]
        mounts[Path(os.fsdecode(point))] = kind, source
    return mounts


def is_networked(path: Path) -> bool:
    return bool(_NETWORKED.fullmatch(mount_of(path)[0]))


def is_bucket(path: Path) -> bool:
    """Such a mount may seem to rename a folder, but copies and deletes its objects one by one."""
    kind, source = mount_of(path)
    return bool(_BUCKET.fullmatch(source if kind == "fuse" else kind))


def mount_of(path: Path) -> tuple[str, str]:
    mounts, real = table(), Path(os.path.realpath(path))
    return next((mounts[point] for point in (real, *real.parents) if point in mounts), ("", ""))
