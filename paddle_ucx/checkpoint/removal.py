"""Deleting a folder so that no half of it is ever read, and nothing outside it is touched."""

import logging
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

PREVIOUS_PREFIX = ".ucx-previous."
SCRATCH = re.compile(r"\.ucx-scratch\.[0-9a-f]{8}\.(.*)", re.DOTALL)

_log = logging.getLogger("paddle_ucx")


def scratch_for(folder: Path) -> Path:
    """A new hidden name beside it, which no reader looks at. It ends with the checkpoint's own."""
    name = match[1] if (match := SCRATCH.fullmatch(folder.name)) else folder.name
    return folder.parent / f".ucx-scratch.{secrets.token_hex(4)}.{name.removeprefix(PREVIOUS_PREFIX)}"


def first_mount(folder: Path) -> Path | None:
    """A mount point at or below the folder. `os.path.ismount` misses a bind mount of the same filesystem."""
    real = Path(os.path.realpath(folder))
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), line.split(b" ")[4])
        if (mount := Path(os.fsdecode(point))).is_relative_to(real):
            return mount
    return None


def discard(folder: Path) -> None:
    """It is renamed first. What cannot be deleted gets a warning, and the next save tries again."""
    if not os.path.lexists(folder):
        return
    if mount := first_mount(folder):
        _log.warning("%s is not deleted: %s is a mount point.", folder, mount)
        return
    try:
        folder = folder.rename(scratch_for(folder))
        for parent, inner, _ in os.walk(folder):
            for path in (Path(parent, name) for name in inner):
                if not path.is_symlink() and path.stat().st_mode & 0o700 != 0o700:
                    with suppress(PermissionError):
                        path.chmod(0o700)
        shutil.rmtree(folder)
    except OSError as error:
        _log.warning("%s could not be deleted (%s).", folder, error)
