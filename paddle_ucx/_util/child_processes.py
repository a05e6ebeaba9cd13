"""Child processes that outlive the SIGTERM of a preemption, so that their parent can still save.

launch signals a rank's process group, and Slurm every process, so the child itself has to ignore the signal.
It does so with an empty handler: a blocked or ignored SIGTERM would pass on to the programs that it starts.
A handler is not told who sent the signal. So the parent follows its own SIGTERM with a SIGURG, which other
processes ignore, and for which a thread of the child waits. That thread also notices the parent's death.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import popen_spawn_posix, resource_tracker
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx._util.signal_mask import signals_blocked

_SIGNALS = {signal.SIGTERM, signal.SIGURG}
_POLL_SECONDS = 0.2

_set_handler_from_any_thread = ctypes.CDLL(None).signal
_open_blocks: list[None] = []
_forking = threading.local()  # `mask` is the thread's signal mask before a fork that is covered
_end: Callable[[], None] | None = None  # how this process ends, if it is such a child


@contextmanager
def surviving_sigterm() -> Iterator[None]:
    """A child that is forked in the block, or spawned by multiprocessing, heeds only this process's SIGTERM.

    That holds for the child's life, unless it sets a handler of its own. It ends when this process dies.
    """
    _install()
    _open_blocks.append(None)
    try:
        yield
    finally:
        del _open_blocks[-1:]  # a forked child starts with none


@contextmanager
def handler_kept(end: Callable[[], None]) -> Iterator[None]:
    """In such a child, undo the handler that the block installs, and `end` the process as that would."""
    global _end
    with signals_blocked(_SIGNALS):
        yield
        if _end:
            _end = end
            _ignore_sigterm()


@cache
def _install() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
    patching.wrap(os, kill=_kill)
    patching.wrap(popen_spawn_posix.Popen, _launch=_spawn)


def _kill(kill: Callable[[int, int], None], pid: int, number: int, /) -> None:
    kill(pid, number)
    if number == signal.SIGTERM and pid > 0:
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGURG)


def _before_fork() -> None:
    """The child starts with the signals blocked, so that one which comes at once waits for the handler."""
    _forking.parent = os.getpid()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _open_blocks else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    global _end
    _open_blocks.clear()
    if getattr(_forking, "mask", None) is not None:
        _survive(_forking.parent)
    elif _end:
        _end = None
        if signal.getsignal(signal.SIGTERM) is _ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _spawn(launch: Callable[[Any], None], process: Any) -> None:
    if not _open_blocks:
        return launch(process)
    resource_tracker.ensure_running()  # its start would unblock SIGTERM
    with signals_blocked(_SIGNALS), patching.replaced(process, _ucx_survives=_SurvivesWhenUnpickled()):
        return launch(process)


class _SurvivesWhenUnpickled:
    """That comes after the imports of the script and the target. Paddle's would replace the handler."""

    def __reduce__(self) -> tuple[object, ...]:
        return _survive, (os.getpid(),)


def _survive(parent: int) -> None:
    """Runs in the child, with the signals blocked. SIGURG stays so, for the thread to receive it."""
    global _end
    _end = _die_of_sigterm
    _install()
    _ignore_sigterm()
    signal.set_wakeup_fd(-1)  # or the parent's event loop would take the child's signal for its own
    threading.Thread(target=_watch, args=(parent,), name="ucx-parent-watch", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _ignore_sigterm() -> None:
    signal.signal(signal.SIGTERM, _ignore)
    signal.siginterrupt(signal.SIGTERM, False)  # a read in a C library must not fail of it


def _ignore(number: int, frame: object) -> None:
    pass


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGURG}, _POLL_SECONDS)
        if received and received.si_pid == parent and signal.getsignal(signal.SIGTERM) is _ignore:
            break
    assert _end
    _end()


def _die_of_sigterm() -> None:
    _set_handler_from_any_thread(signal.SIGTERM, None)  # the default
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the main thread has just set a handler
