"""The workers of every DataLoader survive a preemption's SIGTERM. Their death would raise in the rank."""

import os
from collections.abc import Callable

from paddle.base import core
from paddle.io.dataloader.dataloader_iter import _DataLoaderIterMultiProcess

from paddle_ucx._util import child_processes, patching


def protect() -> None:
    patching.wrap(_DataLoaderIterMultiProcess, _init_workers=_start_workers)
    patching.wrap(core, _set_process_signal_handler=_set_handlers)


def _start_workers(start: Callable[[], None]) -> None:
    with child_processes.surviving_sigterm():
        start()


def _set_handlers(set_handlers: Callable[[], None]) -> None:
    with child_processes.handler_kept(end=_end_worker):
        set_handlers()


def _end_worker() -> None:
    """As Paddle's handler does for the parent's SIGTERM. Any other status would raise in the parent."""
    core._cleanup_mmap_fds()
    os._exit(0)
