"""The one save that is in flight: its thread, its `Future`, and its failure, which must reach the script."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

from paddle_ucx.distributed.coordinator import SAVE_THREAD, current_coordinator

_log = logging.getLogger("paddle_ucx")


class _Save(Future[None]):
    """A future that knows whether its failure has been raised."""

    is_reported = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        self.is_reported = True
        return super().result()


_last: _Save | None = None


def start(work: Callable[[], object], cleanup: ExitStack) -> Future[None]:
    """Run the rest of a save, and then `cleanup`, which it takes over. Call `wait` before a save begins."""
    global _last
    future = _Save()
    future.set_running_or_notify_cancel()

    def run(cleanup: ExitStack) -> None:
        try:
            with cleanup, current_coordinator():
                work()
        except BaseException as error:
            _log.error("A background save has failed, which the next call will raise. %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    cleanup.push(taken := cleanup.pop_all())  # in case the thread does not start
    # Not a daemon, so that Python waits for it at its exit.
    threading.Thread(target=run, args=(taken,), name=SAVE_THREAD, daemon=False).start()
    cleanup.pop_all()
    _last = future
    return future


def wait() -> None:
    """For the save in flight. Raises its failure, unless that has been raised before."""
    global _last
    if future := _last:
        future.exception()
        _last = None
        if not future.is_reported:
            future.result()


def on_failure(action: Callable[[], None]) -> None:
    """Run it, on any thread, if the save in flight fails."""
    if _last:
        _last.add_done_callback(lambda future: action() if future.exception() else None)


def is_idle() -> bool:
    return _last is None


def succeeds() -> bool:
    """Waits for the save in flight, and leaves its failure to `wait`."""
    future = _last
    return future is None or future.exception() is None


class _ExitStatus:
    """An object that fails the process for a failed last save. It is deleted after atexit's last handler."""

    def __del__(self) -> None:
        if _last and _last.done() and not _last.is_reported and (error := _last.exception()):
            traceback.print_exception(error)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def _forget_in_child() -> None:
    global _last
    _last = None


atexit.register(id, _ExitStatus())
os.register_at_fork(after_in_child=_forget_in_child)
