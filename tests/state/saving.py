"""Holding a background save at a chosen moment."""

import threading
from contextlib import contextmanager
from unittest import mock

from paddle_ucx import storage
from paddle_ucx.checkpoint.io import snapshot


@contextmanager
def held_at(owner, name):
    """Within the block, the save's thread waits before each such call."""
    released, real = threading.Event(), getattr(owner, name)

    def wait(*arguments, **named):
        if threading.current_thread().name == "ucx-save":
            assert released.wait(60)
        return real(*arguments, **named)

    with mock.patch.object(owner, name, wait):
        try:
            yield
        finally:
            released.set()


def writing_held():
    return held_at(storage, "create")


def copying_held():
    return held_at(snapshot.Snapshot, "complete")


def small_tensors_overlapped():
    return mock.patch.object(snapshot, "OVERLAPPED_BYTES", 1)


def buffered_bytes():
    buffers = snapshot.buffers
    spare = [buffer for kind in buffers._spare.values() for buffer in kind]
    return sum(map(len, spare + [buffer for _, buffer in buffers._taken]))
