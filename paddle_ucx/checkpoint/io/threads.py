"""How many threads read and write."""

import os
from math import ceil
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.errors import CheckpointError

THREADS_VARIABLE = "LOAD_STATE_DICT_THREAD_NUM"
MAX_THREADS = 256

_LOCAL_RANKS_VARIABLES = ("PADDLE_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# Beyond this, copies from the page cache only compete for memory bandwidth.
_MAX_BUSY_THREADS = 16
_MAX_WAITING_THREADS = 32
_WAITING_THREADS_PER_HOST = 128
_BUSY_ENOUGH = 0.6


class ThreadCount(NamedTuple):
    """A range of thread counts: one per core for cached files, and up to `limit` for slow storage."""

    start: int
    limit: int

    def adjusted(self, running: int, busy_cores: float) -> int:
        """The count that would keep the cores busy, when `running` threads kept `busy_cores` busy."""
        if busy_cores >= _BUSY_ENOUGH * self.start:
            return running
        return min(self.limit, ceil(running * self.start / max(busy_cores, 0.01)))


def thread_count(requested: int | None) -> ThreadCount:
    if requested is not None:
        return _fixed(requested, "threads")
    if setting := os.environ.get(THREADS_VARIABLE, "").strip():
        # To PaddleNLP 0 means "no threads".
        return _fixed(max(1, int(setting)) if setting.isdecimal() else setting, THREADS_VARIABLE)
    return adaptive_thread_count()


def streaming_threads(requested: int | None) -> int:
    """For writing or checking entire files: enough that some compute while others wait for the storage."""
    count = adaptive_thread_count() if requested is None else _fixed(requested, "threads")
    return min(count.limit, 2 * count.start)


def adaptive_thread_count() -> ThreadCount:
    ranks = _ranks_on_host()
    # A rank that is pinned to some cores has its part of them already.
    cores = min(_usable_cores(), int(min(os.cpu_count() or 1, container_cores()) // ranks))
    start = max(1, min(cores, _MAX_BUSY_THREADS))
    return ThreadCount(start, max(start, min(_MAX_WAITING_THREADS, _WAITING_THREADS_PER_HOST // ranks)))


def _fixed(count: object, source: str) -> ThreadCount:
    if isinstance(count, Integral) and not isinstance(count, bool) and 1 <= int(count) <= MAX_THREADS:
        return ThreadCount(int(count), int(count))
    raise CheckpointError(
        source, f"{count!r} is not a number of threads", f"Give 1 to {MAX_THREADS}, or leave it unset"
    )


def _ranks_on_host() -> int:
    settings = (os.environ.get(variable, "") for variable in _LOCAL_RANKS_VARIABLES)
    return next((max(1, int(setting)) for setting in settings if setting.isdecimal()), 1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The CPU quota under cgroup v2 or v1; infinite without one."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return quota / period
    return float("inf")
