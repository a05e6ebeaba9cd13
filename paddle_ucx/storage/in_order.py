"""Writing ranges that come in any order to storage that takes bytes only in order."""

import errno
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from paddle_ucx.storage.base import Buffer

_SPOOL_BYTES = 32 << 20
_PATIENCE_SECONDS = 0.5


class InOrderWriter(ABC):
    """A `FileWriter` in which a thread with a later range waits for its turn.

    If the ranges before it do not come, it leaves its own in memory or a temporary file, and goes on.
    """

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._offset = 0  # of the next byte to pass on
        self._failure: OSError | None = None
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._early: dict[int, list[tuple[int, int]]] = {}  # by offset, positions and sizes in the spool

    def write(self, buffers: Sequence[Buffer], offset: int) -> None:
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]  # type: ignore[arg-type]
        with self._turn:
            seen = -1
            while seen != self._offset < offset and not self._failure:
                seen = self._offset
                self._turn.wait(_PATIENCE_SECONDS)
            if self._failure:
                raise self._failure
            try:
                if offset == self._offset:
                    self._pass_on(views)
                elif views:
                    self._early[offset] = [
                        (self._spool.seek(0, 2), self._spool.write(view)) for view in views
                    ]
            except OSError as error:
                self._failure = error
                raise
            finally:
                if self._offset > offset or self._failure:
                    self._turn.notify_all()

    def finish(self) -> None:
        if self._failure:
            raise self._failure
        if self._early:
            raise OSError(errno.EINVAL, f"the bytes from {self._offset:,} were never written")
        self._complete()

    def close(self) -> None:
        self._spool.close()

    @abstractmethod
    def _append(self, view: memoryview) -> None: ...

    @abstractmethod
    def _complete(self) -> None: ...

    def _pass_on(self, views: list[memoryview]) -> None:
        for view in views:
            self._offset += len(view)
            self._append(view)
        while self._offset in self._early:
            for position, size in self._early.pop(self._offset):
                self._spool.seek(position)
                self._offset += size
                self._append(memoryview(self._spool.read(size)))
            if not self._early:
                self._spool.close()
                self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
