"""A pool of threads that an interrupt cannot leave behind or deadlock.

`concurrent.futures` will not do: Ctrl-C inside its `wait` can leave a lock held that its workers need.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")


class Workers:
    """A pool that starts a thread whenever work would otherwise wait, up to a `limit`. It must be closed."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self.stopped = False
        self.running = 0  # added, and not yet waited for
        self._name, self._limit, self._started = name, limit, 0
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._pending: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def add(self, work: Callable[[], object]) -> None:
        """`work` should return soon after `stopped` is set."""
        self._pending.put(work)
        self.running += 1
        if self._started < min(self.running, self._limit or self.running):
            # A daemon, because an interrupt inside start() can strand it before it runs.
            threading.Thread(target=self._run, name=self._name, daemon=True).start()
            self._started += 1

    def wait(self, seconds: float | None = None) -> None:
        """Return when one piece of work has ended or the time is up, and raise what the work raised."""
        try:
            error = self._outcomes.get(timeout=seconds)
        except Empty:
            return
        self.running -= 1
        if error:
            raise error

    def close(self) -> None:
        """After this no work is in progress, and none begins."""
        with self._lock:
            self.stopped = True
        self._pending.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        with self._lock:
            if self.stopped:
                return
            self._threads.append(threading.current_thread())
        while (work := self._pending.get()) and not self.stopped:
            try:
                work()
                del work  # with the buffers that it holds
            except BaseException as error:
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)
        self._pending.put(None)  # wakes the next thread


def run_all(
    tasks: Iterable[Callable[[], Result]], threads: int, name: str, ahead: int | None = None
) -> list[Result]:
    """The results, in order. Tasks are made on the calling thread, and at most `ahead` are unfinished."""
    results: dict[int, Result] = {}

    def run(number: int, task: Callable[[], Result]) -> None:
        results[number] = task()

    with closing(Workers(name, threads)) as workers:
        for number, task in enumerate(tasks):
            workers.add(partial(run, number, task))
            if workers.running == (ahead or 2 * threads):
                workers.wait()
        while workers.running:
            workers.wait()
    return [results[number] for number in range(len(results))]
