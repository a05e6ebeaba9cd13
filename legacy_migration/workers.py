"""One function over many files, on all cores: Python's parser holds the interpreter's lock."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEMS_PER_WORKER = 100  # for fewer it does not pay to start one
_MAX_WORKERS, _CHUNK = 8, 8
_function: Callable[[Any], Any]  # in a worker


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    count = min(cores, _MAX_WORKERS, len(items) // ITEMS_PER_WORKER)
    with _rare_collections():
        if count > 1:
            # A container may allow no semaphores, or too few processes.
            with suppress(OSError, NotImplementedError, BrokenProcessPool):
                pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (function,))
                try:
                    return list(pool.map(_call, items, chunksize=_CHUNK))
                finally:
                    pool.shutdown(cancel_futures=True)
        return list(map(function, items))


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it


def _call(item: object) -> Any:
    return _function(item)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Syntax trees would set the collector off all the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
