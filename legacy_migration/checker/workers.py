"""One function over many files, in processes, since Python's parser holds the interpreter's lock."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEMS_PER_WORKER = 100  # for fewer it does not pay to start one
_MAX_WORKERS = 8
_function: Callable[[Any], Any]  # a worker inherits it, so that its caches last from one chunk to the next


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    count = min(cores, _MAX_WORKERS, len(items) // ITEMS_PER_WORKER)
    with ExitStack() as stack:
        # This pair makes what is left an old generation, which the collector does not search at once.
        stack.callback(gc.unfreeze)
        stack.callback(gc.freeze)
        if count > 1:
            # A container may allow no semaphores, or too few processes.
            with suppress(OSError, NotImplementedError, BrokenExecutor):
                pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (function,))
                stack.callback(pool.shutdown, cancel_futures=True)
                return list(pool.map(_call, items, chunksize=16))
        return list(map(function, items))


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it


def _call(item: object) -> Any:
    return _function(item)
