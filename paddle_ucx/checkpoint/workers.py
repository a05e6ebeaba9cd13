"""Threads that an interrupt cannot leave behind or deadlock.

`concurrent.futures` will not do: Ctrl-C inside its `wait` can leave a lock held that its workers need.
"""

import threading
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")


class Workers:
    def __init__(self, name: str) -> None:
        self.stopped = False
        self.running = 0
        self._name = name
        self._lock = threading.Lock()
        self._at_work: set[threading.Thread] = set()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def add(self, work: Callable[[], None]) -> None:
        """`work` should return soon after `stopped` is set."""
        # A daemon, because an interrupt inside start() can strand it before it runs.
        threading.Thread(target=self._run, args=(work,), name=self._name, daemon=True).start()
        self.running += 1

    def wait(self, seconds: float | None = None) -> None:
        """Return when a thread ends or the time is up, and raise what the thread raised."""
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
            threads = list(self._at_work)
        for thread in threads:
            thread.join()

    def _run(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self.stopped:
                return
            self._at_work = {*filter(threading.Thread.is_alive, self._at_work), threading.current_thread()}
        try:
            work()
        except BaseException as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)


def run_all(tasks: Iterable[Callable[[], Result]], threads: int, name: str) -> list[Result]:
    """The results, in order. Tasks are made on the calling thread, and only a few ahead of the workers."""
    pending: SimpleQueue[tuple[int, Callable[[], Result]] | None] = SimpleQueue()
    finished: SimpleQueue[BaseException | None] = SimpleQueue()
    results: dict[int, Result] = {}

    def work() -> None:
        while (numbered := pending.get()) and not workers.stopped:
            try:
                results[numbered[0]] = numbered[1]()
            except BaseException as error:
                finished.put(error)
            else:
                finished.put(None)

    def wait_for_one() -> None:
        if error := finished.get():
            raise error

    workers, in_flight = Workers(name), 0
    try:
        for numbered in enumerate(tasks):
            pending.put(numbered)
            in_flight += 1
            if workers.running < threads:
                workers.add(work)
            if in_flight == 2 * threads:
                wait_for_one()
                in_flight -= 1
        for _ in range(in_flight):
            wait_for_one()
    finally:
        workers.stopped = True
        for _ in range(threads):
            pending.put(None)
        workers.close()
    return [results[number] for number in range(len(results))]
