"""Work that is done once for whichever processes of a job ask for it. None waits for another to come.

They claim its tasks from a counter in a store, and then block until the last task is done.
"""

import json
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from paddle_ucx.errors import CheckpointError, UnavailableError

Task = Callable[[], int | None]
_P = ParamSpec("_P")
_R = TypeVar("_R")

# A task takes a few seconds. After this long its process is taken for dead, and another repeats it.
TASK_SECONDS = 30.0
_FRESH_SECONDS = 600

# The runs whose outcome this process has had. To ask again is to want a new one.
_used: set[str] = set()


class Board(Protocol):
    """Counters and texts that the processes share. The calls raise OSError if it is lost."""

    def add(self, key: str, amount: int) -> int: ...
    def set(self, key: str, text: str) -> None: ...
    def get(self, key: str, seconds: float) -> str | None:
        """Blocks until the key is set. None if that takes too long."""


class BoardLost(Exception):
    """The processes can no longer reach each other, so each must work alone."""


class _Outcome(NamedTuple):
    """How a run of all tasks has ended."""

    started: int  # in seconds, by the clock of its first process
    total: int = 0
    damage: Sequence[str] | None = None  # the parts of a CheckpointError
    failed_task: int | None = None  # for a reason that may be its process's alone


def once(board: Board, key: str, tasks: Sequence[Task], *, may_reuse: bool) -> int:
    """The sum of what the tasks return. Callers with the same key must have the same tasks.

    A caller joins the run that is under way. With `may_reuse`, it also takes one that has just ended.
    """
    oldest = time.time() - _FRESH_SECONDS
    while tasks:
        number = _call(board.add, f"{key}/ended", 0)
        run = f"{key}/{number - 1}"
        outcome = _ended(board, run) if may_reuse and run not in _used else None
        if not outcome or outcome.failed_task is not None or outcome.started < oldest:
            run = f"{key}/{number}"
            outcome = _join(board, key, run, tasks, may_reuse)
        _used.add(run)
        if outcome.started < oldest:  # its first process has died long ago, or has another clock
            oldest = 0
        elif outcome.damage:
            raise CheckpointError(*outcome.damage)
        elif outcome.failed_task is not None:
            tasks[outcome.failed_task]()  # in an outage each gets its own error at once
        else:
            return outcome.total
    return 0


def _ended(board: Board, run: str) -> _Outcome | None:
    text = _call(board.get, f"{run}/outcome", TASK_SECONDS) if _call(board.add, f"{run}/ends", 0) else None
    return _Outcome(*json.loads(text)) if text else None


def _join(board: Board, key: str, run: str, tasks: Sequence[Task], keeps_done: bool) -> _Outcome:
    def add(name: str, amount: int = 0) -> int:
        return _call(board.add, f"{run}/{name}", amount)

    def end(outcome: _Outcome) -> _Outcome:
        # In this order, so that a later caller never joins a run that has its outcome.
        add("ends", 1)
        _call(board.add, f"{key}/ended", 1)
        _call(board.set, f"{run}/outcome", json.dumps(outcome))
        return outcome

    attempts = count()
    while True:
        attempt = next(attempts)
        while (number := add(f"{attempt}/claimed", 1) - 1) < len(tasks):
            if attempt == number == 0:
                add("started", int(time.time()))
            if not (attempt and keeps_done and add(f"done/{number}")):
                try:
                    result = tasks[number]() or 0
                except BaseException as error:
                    add(f"{attempt}/claimed", len(tasks))
                    end(_failure(error, number, add("started") or int(time.time())))
                    raise
                add(f"{attempt}/total", result)
                add(f"done/{number}", 1)
            if add(f"{attempt}/finished", 1) == len(tasks):
                return end(_Outcome(add("started") or int(time.time()), add(f"{attempt}/total")))
        if text := _call(board.get, f"{run}/outcome", TASK_SECONDS):
            return _Outcome(*json.loads(text))


def _failure(error: BaseException, task: int, started: int) -> _Outcome:
    if isinstance(error, CheckpointError) and not isinstance(error, UnavailableError):
        return _Outcome(started, damage=(error.subject, error.cause, error.remedy))
    return _Outcome(started, failed_task=task)


def _call(method: Callable[_P, _R], *arguments: _P.args, **named: _P.kwargs) -> _R:
    try:
        return method(*arguments, **named)
    except OSError as error:
        raise BoardLost from error
