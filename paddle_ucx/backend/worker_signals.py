"""The workers of every DataLoader survive a preemption's SIGTERM. Their death would raise in the rank."""

import atexit
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from paddle.base import core
from paddle.io.dataloader.dataloader_iter import _DataLoaderIterMultiProcess

from paddle_ucx._util import child_processes, patching

_iterators: WeakSet[Any] = WeakSet()


def protect() -> None:
    patching.wrap(_DataLoaderIterMultiProcess, _init_workers=_start_workers)
    patching.wrap(core, _set_process_signal_handler=_set_handlers)
    atexit.register(_shut_down_workers)
    os.register_at_fork(after_in_child=_iterators.clear)


def _start_workers(start: Any) -> None:
    _iterators.add(start.__self__)
    with child_processes.surviving_sigterm():
        start()


def _shut_down_workers() -> None:
    """An iterator that SystemExit has left half made would do so in `__del__`.

    That starts a thread, for which Python waits forever once it is finalizing.
    """
    for iterator in list(_iterators):
        iterator._try_shutdown_all(timeout=1)


def _set_handlers(set_handlers: Callable[[], None]) -> None:
    with child_processes.handler_kept(end=_end_worker):
        set_handlers()


def _end_worker() -> None:
    """As Paddle's handler does for the parent's SIGTERM. Any other status would raise in the parent."""
    core._cleanup_mmap_fds()
    os._exit(0)
