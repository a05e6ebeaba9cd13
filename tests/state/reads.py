"""Counting the bytes that the ranks read from a storage."""

from contextlib import contextmanager
from unittest import mock

from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.storage.local import LocalStorage
from tests.storage.proxy import _Handler


class Reads:
    """The bytes that each rank has read from a storage."""

    own = 0

    def by_rank(self):
        return current_coordinator().all_gather("test", self.own)


@contextmanager
def counting():
    reads, open_file, counts = Reads(), LocalStorage.open, []

    class Counted:
        def __init__(self, reader):
            self._reader = reader

        def __getattr__(self, name):
            return getattr(self._reader, name)

        def read_into(self, buffers, offset):
            counts.append(count := self._reader.read_into(buffers, offset))
            return count

    with mock.patch.object(LocalStorage, "open", lambda *arguments: Counted(open_file(*arguments))):
        yield reads
    reads.own = sum(counts)


@contextmanager
def downloads():
    """The bodies of all replies that the proxy has passed on, with listings and errors."""
    reads, reply, counts = Reads(), _Handler._reply, []

    def counted(handler, status, headers, content):
        counts.append(len(content))
        reply(handler, status, headers, content)

    with mock.patch.object(_Handler, "_reply", counted):
        yield reads
    reads.own = sum(counts)
