"""The one save that is in flight: its thread, its `Future`, and its failure, which must reach the script."""

import atexit
import logging
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor  # noqa: F401  (so that its exit hook follows ours)
from contextlib import ExitStack, suppress
from itertools import count

from paddle_ucx.backend import store
from paddle_ucx.distributed.coordinator import SAVE_THREAD, current_coordinator

# How long a rank that has failed alone waits for the save, unless twice the last save's time is more.
PATIENCE_SECONDS = 60.0

_log = logging.getLogger("paddle_ucx")
_numbers = count()


class _Save(Future[None]):
    """A future that knows whether its failure has been raised."""

    thread: threading.Thread

    def __init__(self) -> None:
        super().__init__()
        self.number, self.is_reported = next(_numbers), False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        self.is_reported = True
        return super().result()


_last: _Save | None = None
_last_seconds = 0.0
_has_lost_files = False


def start(work: Callable[[], object], cleanup: ExitStack) -> Future[None]:
    """Run the rest of a save, and then `cleanup`, which it takes over. Call `wait` before a save begins."""
    global _last
    future = _Save()
    future.set_running_or_notify_cancel()

    def run(cleanup: ExitStack) -> None:
        global _last_seconds
        began = time.monotonic()
        try:
            with cleanup, current_coordinator() as coordinator:
                coordinator.cancelled.clear()
                work()
        except BaseException as error:
            _log.error("A background save has failed, which the next call will raise. %s", error)
            future.set_exception(error)
        else:
            _last_seconds = time.monotonic() - began
            future.set_result(None)

    cleanup.push(taken := cleanup.pop_all())  # in case the thread does not start
    # Not a daemon, so that Python waits for it at its exit.
    future.thread = threading.Thread(target=run, args=(taken,), name=SAVE_THREAD, daemon=False)
    future.thread.start()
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


def wait_after(error: BaseException) -> None:
    """As `succeeds`, for a rank that is ending with this error.

    Unless all are, another may wait for it in `item()`, which keeps the GIL from that rank's save.
    Only this rank's exit frees it, so the save is given up in the end.
    """
    future, size = _last, current_coordinator().world_size
    if future and size > 1 and not futures.wait([future], 1).done:
        _log.error("This rank is ending with %r, and waits for the save in flight.", error)
        have_all_ended, key = False, f"save/{future.number}/ending"
        with suppress(ConnectionError), store.temporary() as connection, connection.watched():
            connection.add(key, 1)
        futures.wait([future], max(PATIENCE_SECONDS, 2 * _last_seconds))
        with suppress(ConnectionError), store.temporary() as connection, connection.watched():
            have_all_ended = connection.add(key, 0) >= size
        if not (have_all_ended or future.done()):
            current_coordinator(future.thread).cancelled.set()
    succeeds()


def fail_at_exit() -> None:
    """For an atexit handler that could not save. Python ignores what those raise."""
    global _has_lost_files
    _has_lost_files = True


def _before_threads_are_joined() -> None:
    if uncaught := getattr(sys, "last_value", None):
        wait_after(uncaught)
    succeeds()  # while thread pools still take work
    if multiprocessing.parent_process():  # which may end this one without atexit
        _exit_if_failed()


def _exit_if_failed() -> None:
    if _last and _last.done() and not _last.is_reported and (error := _last.exception()):
        traceback.print_exception(error)
    elif not _has_lost_files:
        return
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


class _ExitStatus:
    """An object that fails the process for a failed last save. It is deleted after atexit's last handler."""

    def __del__(self) -> None:
        _exit_if_failed()


def _forget_in_child() -> None:
    global _last
    _last = None


threading._register_atexit(_before_threads_are_joined)  # type: ignore[attr-defined]  # noqa: SLF001
atexit.register(id, _ExitStatus())
os.register_at_fork(after_in_child=_forget_in_child)
