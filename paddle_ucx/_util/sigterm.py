"""A handler of SIGTERM that stands in front of a script's own."""

import _signal  # type: ignore[import-not-found]
import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx._util.child_processes import surviving_sigterm

_REPEATS_SECONDS = 60.0


class SigtermHandler:
    """It runs `action` at the signal. The script's handler runs when the block ends, since that may exit.

    Python runs a handler on the main thread, which may be waiting in C++ for a batch or for another rank.
    So `on_arrival` runs at once, on another thread.

    Attributes:
        own: The script's handler.
        has_ended_job: Whether to expect the signal after the block, even if this process has not had it.
        is_postponed: The same, for a script that goes on. If it soon installs another, that gets the signal.
    """

    def __init__(self, action: Callable[[], None], on_arrival: Callable[[], None]) -> None:
        self.has_ended_job = self.is_postponed = False
        self._action, self._on_arrival, self._process = action, on_arrival, os.getpid()
        self.own: Any = signal.SIG_DFL
        self._frames: list[FrameType | None] = []
        self._is_installed = False
        self._ignores_until = 0.0

    @staticmethod
    def is_any_installed() -> bool:
        handler = signal.getsignal(signal.SIGTERM)
        return isinstance(handler, SigtermHandler) and handler.is_active

    @contextmanager
    def installed(self) -> Iterator[None]:
        """On the main thread."""
        self._is_installed = True
        before = signal.signal(signal.SIGTERM, self)
        self.own = before.own if isinstance(before, SigtermHandler) else before or signal.SIG_DFL
        _restart_system_calls()
        try:
            with (
                surviving_sigterm(),
                patching.wrapped(_signal, signal=self._set_handler),
                _noting_arrival(self._on_arrival),
            ):
                if isinstance(before, SigtermHandler) and before.passes_signal_on:
                    self(signal.SIGTERM, None)
                yield
        finally:
            self._uninstall()

    def interrupt(self) -> None:
        """From another thread: have `action` run, even if the main thread waits for a lock or a pipe."""
        signal.siginterrupt(signal.SIGTERM, True)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_active:
            self._frames = self._frames or [frame]
            self._action()
        elif id(signal.getsignal(signal.SIGTERM)) == id(self) and time.monotonic() > self._ignores_until:
            signal.signal(signal.SIGTERM, self.own)
            signal.raise_signal(signal.SIGTERM)

    @property
    def is_active(self) -> bool:
        return self._is_installed and os.getpid() == self._process

    @property
    def passes_signal_on(self) -> bool:
        return self.is_postponed and os.getpid() == self._process and time.monotonic() < self._ignores_until

    def _set_handler(self, set_handler: Callable[[int, Any], Any], number: int, handler: Any) -> Any:
        """One that is set within the block, as by a callback, also runs after it."""
        if number != signal.SIGTERM or not self.is_active:
            return set_handler(number, handler)
        set_handler(number, self)  # it raises on other threads, as the caller expects
        _restart_system_calls()
        before, self.own = self.own, self.own if handler is self else handler
        return before

    def _uninstall(self) -> None:
        self._is_installed = False
        if (self._frames or self.has_ended_job or self.is_postponed) and not callable(self.own):
            # launch sends the signal three times, and to one rank after the other.
            self._ignores_until = time.monotonic() + _REPEATS_SECONDS
            atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
            return
        signal.signal(signal.SIGTERM, self.own)
        if self._frames:
            self.own(signal.SIGTERM, self._frames.pop())


def _restart_system_calls() -> None:
    """Paddle's store, through which it makes its groups, takes an interrupted read for a lost connection."""
    signal.siginterrupt(signal.SIGTERM, False)


@contextmanager
def _noting_arrival(on_arrival: Callable[[], None]) -> Iterator[None]:
    """Python writes each signal's number to one descriptor. An event loop that had it still gets them."""

    def read() -> None:
        while (number := os.read(reader, 1)) != b"\0":
            if before >= 0:
                with suppress(OSError):
                    os.write(before, number)
            if number[0] == signal.SIGTERM:
                on_arrival()

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer)
    (thread := threading.Thread(target=read, name="ucx-sigterm", daemon=True)).start()
    try:
        yield
    finally:
        current = signal.set_wakeup_fd(-1)
        with suppress(OSError, ValueError):  # its owner has closed it
            signal.set_wakeup_fd(before if current == writer else current)
        os.write(writer, b"\0")
        thread.join()
        os.close(reader)
        os.close(writer)
