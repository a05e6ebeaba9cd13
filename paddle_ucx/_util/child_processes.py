"""Child processes that outlive the SIGTERM of a preemption, so that their parent can still save.

launch signals a rank's process group, and Slurm every process, so the child itself has to ignore the signal.
It does so with an empty handler: a blocked or ignored SIGTERM would pass on to the programs that it starts.
A handler is not told who sent the signal. So the parent follows its own SIGTERM with a SIGURG, which other
processes ignore, and for which a thread of the child waits. That thread also notices the parent's death.
It needs the GIL, which a long call into C may keep. So its name tells the parent that the child is meant to
end, and the parent kills one that has not reacted in time.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import popen_spawn_posix, resource_tracker
from pathlib import Path
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx._util.signal_mask import signals_blocked

_SIGNALS = {signal.SIGTERM, signal.SIGURG}
_POLL_SECONDS, _REACTION_SECONDS = 0.2, 1.0
# The names of the child's thread. Linux keeps 15 characters.
_ENDS_AT_SIGTERM, _LEAVES_SIGTERM = b"ucx-ends-child", b"ucx-watch"

_set_handler_from_any_thread = ctypes.CDLL(None).signal
_open_blocks: list[None] = []
_forking = threading.local()  # `mask` is the thread's signal mask before a fork that is covered
_end: Callable[[], None] | None = None  # how this process ends, if it is such a child
_watcher: int | None = None  # the native id of its thread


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
    patching.wrap(_signal, signal=_set_handler)
    patching.wrap(popen_spawn_posix.Popen, _launch=_spawn)


def _kill(kill: Callable[[int, int], None], pid: int, number: int, /) -> None:
    kill(pid, number)
    if number == signal.SIGTERM and pid > 0:
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGURG)
            deadline = time.monotonic() + _REACTION_SECONDS
            while _has_yet_to_react(pid):
                if time.monotonic() > deadline:
                    return kill(pid, signal.SIGKILL)
                time.sleep(0.001)


def _has_yet_to_react(pid: int) -> bool:
    """Whether it is such a child of this process, has no handler of its own, and has not ended."""
    folder, names = Path(f"/proc/{pid}"), []
    with suppress(OSError):  # it has ended
        if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
            for thread in (folder / "task").iterdir():
                with suppress(OSError):
                    names.append((thread / "comm").read_bytes().strip())
    return _ENDS_AT_SIGTERM in names


def _set_handler(set_handler: Callable[[int, Any], Any], number: int, handler: Any, /) -> Any:
    before = set_handler(number, handler)
    if number == signal.SIGTERM:
        _name_watcher(ends_child=handler is _ignore)
    return before


def _name_watcher(ends_child: bool) -> None:
    if _watcher:
        name = _ENDS_AT_SIGTERM if ends_child else _LEAVES_SIGTERM
        with suppress(OSError):  # /proc may be read-only
            Path(f"/proc/self/task/{_watcher}/comm").write_bytes(name)


def _before_fork() -> None:
    """The child starts with the signals blocked, so that one which comes at once waits for the handler."""
    _forking.parent = os.getpid()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _open_blocks else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    global _end, _watcher
    _watcher = None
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
    is_watching = threading.Event()
    threading.Thread(target=_watch, args=(parent, is_watching), name="ucx-parent-watch", daemon=True).start()
    is_watching.wait()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _ignore_sigterm() -> None:
    signal.signal(signal.SIGTERM, _ignore)
    signal.siginterrupt(signal.SIGTERM, False)  # a read in a C library must not fail of it


def _ignore(number: int, frame: object) -> None:
    pass


def _watch(parent: int, is_watching: threading.Event) -> None:
    """The child starts only after the first look, since a signal may have come before the name was there."""
    global _watcher
    _watcher = threading.get_native_id()
    _name_watcher(ends_child=True)
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGURG}, _POLL_SECONDS if is_watching.is_set() else 0)
        if received and received.si_pid == parent and signal.getsignal(signal.SIGTERM) is _ignore:
            break
        is_watching.set()
    assert _end
    _end()


def _die_of_sigterm() -> None:
    _set_handler_from_any_thread(signal.SIGTERM, None)  # the default
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the main thread has just set a handler
