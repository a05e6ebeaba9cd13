"""Storage that fails, and processes that are killed at a chosen write."""

import io
import os
import signal
import traceback
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

from paddle_ucx import disk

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
        mock.patch.object(disk, "RETRY_PAUSES", (0,) * len(disk.RETRY_PAUSES)),
    ):
        yield left


def in_child(action, kill_at=None):
    """Run it in a forked process, which gets SIGKILL at its `kill_at`th change to a disk. Whether it did."""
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
        signal.alarm(120)
        for name in _WRITES:
            setattr(os, name, fatal(getattr(os, name)))
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
