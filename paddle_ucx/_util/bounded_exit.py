"""An exit after SIGTERM that does not wait for ever for a script's threads and child processes.

Python joins both when it exits. The code that would have stopped them is what SystemExit has skipped.
"""

import atexit
import dis
import inspect
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

GRACE_SECONDS = 5.0  # for threads and children to end by themselves
_UNWINDING_SECONDS = 60.0  # a script that exits later has gone on to other work
_TERMINATE_SECONDS = 2.0


def expect(status: int, finish: Callable[[], object]) -> None:
    """On the main thread, while SystemExit unwinds it. At the exit `finish` runs first, without a limit."""
    script, process, expires = _outermost_frame(), os.getpid(), time.monotonic() + _UNWINDING_SECONDS

    def at_exit() -> None:
        if os.getpid() == process and time.monotonic() < expires and not _has_returned(script):
            finish()
            _limit_waiting(status)

    # The functions of `atexit` run only after the threads have been joined.
    threading._register_atexit(at_exit)  # type: ignore[attr-defined]  # noqa: SLF001


def _outermost_frame() -> FrameType:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][-1]


def _has_returned(frame: FrameType) -> bool:
    """If so, the script has caught the SystemExit and run to its end."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _limit_waiting(status: int) -> None:
    def leave_threads(number: int, frame: object) -> None:
        try:
            atexit._run_exitfuncs()  # noqa: SLF001
            for stream in sys.stdout, sys.stderr:
                with suppress(OSError, ValueError):
                    stream.flush()
        finally:
            os._exit(status)

    signal.signal(signal.SIGALRM, leave_threads)
    signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # the first to run, once the threads have ended
    # It runs just before multiprocessing joins the children.
    multiprocessing.util.Finalize(None, _end_children, [time.monotonic() + GRACE_SECONDS], exitpriority=0)


def _end_children(deadline: float) -> None:
    children = [child for child in multiprocessing.active_children() if not child.daemon]
    for end in "terminate", "kill":
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
        for child in children:
            getattr(child, end)()
        deadline = time.monotonic() + _TERMINATE_SECONDS
