"""Storage that fails, and processes that are killed at a chosen write."""

import errno
import faulthandler
import io
import os
import resource
import signal
import sys
import traceback
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

from paddle_ucx.storage import failures, placements

READS = ["open", "preadv", "stat", "lstat"]

_WRITES = ["fsync", "link", "mkdir", "rename", "replace", "rmdir", "unlink"]


@contextmanager
def failing(call, below, code, times=None):
    """Make `os.<call>` fail at or below a path. Yields the failures that are left, if they are counted."""
    left = [code] * (times or 0)

    def faulty(real):
        def attempt(subject, *arguments, **named):
            path = os.readlink(f"/proc/self/fd/{subject}") if isinstance(subject, int) else subject
            if Path(os.fsdecode(path)).is_relative_to(below) and (times is None or (left and left.pop())):
                raise OSError(code, os.strerror(code))
            return real(subject, *arguments, **named)

        return attempt

    with (
        mock.patch.object(os, call, faulty(getattr(os, call))),
        mock.patch.object(io, "open", faulty(io.open) if call == "open" else io.open),
        mock.patch.object(failures, "RETRY_PAUSES", (0,) * len(failures.RETRY_PAUSES)),
    ):
        yield left


@contextmanager
def room_for(nbytes):
    """No file can grow beyond that size, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def without_exchange():
    """As on NFS, two folders cannot swap their names in one step."""
    return mock.patch.object(placements, "_exchange", return_value=False)


@contextmanager
def like_gcsfuse():
    """A folder with content cannot be renamed, and there are no hard links."""
    rename = os.rename

    def rename_file(source, target):
        if os.path.isdir(source) and os.listdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    with (
        without_exchange(),
        mock.patch.object(os, "rename", rename_file),
        mock.patch.object(os, "link", side_effect=OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))),
    ):
        yield


def in_child(action, kill_at=None):
    """Run it in a fork that gets SIGKILL at its `kill_at`th change to a disk. Returns whether it did."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), f"the child ended with {status}"
        return bool(status)
    changes = count(1)

    def fatal(real):
        def attempt(*arguments, **named):
            if next(changes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **named)

        return attempt

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)  # shows where it hangs
        signal.alarm(120)
        for name in _WRITES:
            setattr(os, name, fatal(getattr(os, name)))
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
