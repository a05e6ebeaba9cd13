"""Where a fetcher's tasks run: on a thread of this process, or in Paddle's workers."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from paddle_ucx.backend import loaders, places
from paddle_ucx.backend.loaders import Loader, Outcome
from paddle_ucx.backend.worker_pool import WorkerPool
from paddle_ucx.data.attribute_watch import AttributeWatch
from paddle_ucx.data.fetcher import Fetcher, Task
from paddle_ucx.rng.private import WaitForTurn

_Run = Callable[[Task, WaitForTurn | None], Outcome]

_JOIN_SECONDS = 5
_HURRY_SECONDS, _HURRIES = 150e-6, 16


class Reader(Protocol):
    """A queue of tasks whose outcomes come in their order. It must be closed."""

    def submit(self, task: Task, worker: int) -> None: ...

    def result(self) -> Outcome:
        """Of the oldest task, with its batch as tensors."""

    def wait(self) -> None:
        """Until no task runs in this process."""
        return

    def close(self) -> None: ...


class ThreadReader(Reader):
    """A reader that runs tasks ahead on a thread while that is safe, and otherwise when they are asked for.

    Args:
        may_run_ahead: Asked after each task that has not run ahead, if the fetcher agrees.
    """

    def __init__(self, fetcher: Fetcher, loader: Loader, may_run_ahead: Callable[[], bool]) -> None:
        self._fetcher, self._may_run_ahead = fetcher, may_run_ahead
        self._run = partial(_run_to_tensors, fetcher, places.device_of(loader.places[0]))
        self._tasks: deque[Task] = deque()
        self._sent = 0  # the first tasks, which the thread has
        self._thread: _Thread | None = None
        self._runs_ahead = False
        self._answered, self._hurries = 0.0, 0  # when, and how often in a row the next request came at once
        self._uses_thread = loader.use_buffer_reader and fetcher.may_use_thread
        # A stream cannot repeat a task. It must also stay on one thread, as a database cursor must.
        self._is_stream = loaders.is_iterable(loader)
        self._opening: list[Task] | None = []  # a stream's tasks, until it has given a sample
        self._watch = AttributeWatch([] if self._is_stream else [loader.dataset, loader.collate_fn])

    def submit(self, task: Task, worker: int) -> None:
        self._tasks.append(task)

    def result(self) -> Outcome:
        if self._runs_ahead and self._watch.has_changed():
            self._give_up_thread()
        self._hurries = self._hurries + 1 if time.perf_counter() - self._answered < _HURRY_SECONDS else 0
        try:
            return self._result()
        finally:
            self._answered = time.perf_counter()

    def _result(self) -> Outcome:
        if self._runs_ahead:
            # A loop with no work of its own gains no overlap, and pays for each change of thread.
            is_hurried = self._hurries > _HURRIES
            if not (is_hurried and self._sent):
                self._send(together=is_hurried)
            self._sent -= 1
            try:
                outcome = self._started_thread().result()
            except Exception:
                if self._is_stream:
                    raise
                self._give_up_thread()  # the dataset may hold something that only this thread can use
            else:
                self._tasks.popleft()
                return outcome
        outcome = self._run_now(self._tasks.popleft())
        if self._tasks and self._uses_thread and self._fetcher.may_run_ahead and self._may_run_ahead():
            self._runs_ahead = True
            self._send()
        return outcome

    def wait(self) -> None:
        if self._thread:
            self._thread.wait()

    def drop_tasks(self) -> list[Any]:
        """Returns the reports of those that have run."""
        reports = [self._started_thread().result()[1] for _ in range(self._sent)]
        self._tasks.clear()
        self._sent = 0
        return reports

    def close(self) -> None:
        self._tasks.clear()
        self._end_thread()

    def _run_now(self, task: Task) -> Outcome:
        if self._is_stream and self._uses_thread:
            try:
                self._started_thread().submit([task])
                outcome = self._started_thread().result()
            except Exception:
                if self._opening is None:
                    raise
                self._give_up_thread()
                for earlier in self._opening:
                    self._run(earlier, None)
            else:
                self._opening = None if self._opening is None or outcome[1] else [*self._opening, task]
                return outcome
        with self._watch.ignoring_changes():
            return self._run(task, None)

    def _give_up_thread(self) -> None:
        self.wait()
        self._end_thread()
        self._uses_thread = False

    def _send(self, together: bool = False) -> None:
        tasks, self._sent = list(self._tasks)[self._sent :], len(self._tasks)
        for group in [tasks] if together else [[task] for task in tasks]:
            self._started_thread().submit(group)

    def _started_thread(self) -> "_Thread":
        if self._thread is None:
            self._thread = _Thread(self._run)
            self._stop_thread = weakref.finalize(self, self._thread.stop)
        return self._thread

    def _end_thread(self) -> None:
        if self._thread:
            self._stop_thread()
        self._thread, self._sent, self._runs_ahead = None, 0, False


class WorkerReader(Reader):
    """A reader with worker processes."""

    def __init__(self, fetcher: Fetcher, loader: Loader, workers: int) -> None:
        self._pool = WorkerPool(loader, workers, fetcher.run_in_worker)
        self._close = weakref.finalize(self, self._pool.close)

    def submit(self, task: Task, worker: int) -> None:
        self._pool.submit(task, worker)

    def result(self) -> Outcome:
        return self._pool.result()

    def close(self) -> None:
        self._close()


def _run_to_tensors(fetcher: Fetcher, device: str, task: Task, wait_for_turn: WaitForTurn | None) -> Outcome:
    """At once, since a collator may fill the same array again."""
    batch, report = fetcher.run(task, wait_for_turn)
    return batch if batch is None else loaders.as_tensors(batch, device), report


class _Thread:
    """The thread of a `ThreadReader`."""

    def __init__(self, run: _Run) -> None:
        self._tasks: SimpleQueue[list[Task] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[list[Outcome | BaseException]] = SimpleQueue()
        self._received: deque[Outcome | BaseException] = deque()
        self._submitted = self._awaited = 0  # counts of groups of tasks
        self._turn, self._is_stopped = threading.Condition(), False
        self._thread = threading.Thread(
            target=self._work, args=(run, loaders.thread_setup()), name="ucx-data", daemon=True
        )
        self._thread.start()

    def submit(self, tasks: list[Task]) -> None:
        """Their outcomes come together."""
        self._submitted += 1
        self._tasks.put(tasks)

    def result(self) -> Outcome:
        if not self._received:
            self._receive()
        outcome = self._received.popleft()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def wait(self) -> None:
        while self._awaited < self._submitted:
            self._receive()

    def stop(self) -> None:
        with self._turn:
            self._is_stopped = True
            self._turn.notify()
        self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)  # a stream may be waiting for data that never comes

    def _receive(self) -> None:
        with self._turn:
            self._awaited += 1
            self._turn.notify()
        self._received += self._outcomes.get()

    def _wait_for_turn(self, number: int) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._awaited >= number or self._is_stopped)
        if self._is_stopped:
            raise GeneratorExit

    def _work(self, run: _Run, setup: Callable[[], None]) -> None:
        setup()
        for number, tasks in enumerate(iter(self._tasks.get, None), 1):
            outcomes: list[Outcome | BaseException] = []
            for task in tasks:
                if self._is_stopped:
                    return
                try:
                    outcomes.append(run(task, partial(self._wait_for_turn, number)))
                except BaseException as error:
                    outcomes.append(error)
            self._outcomes.put(outcomes)
