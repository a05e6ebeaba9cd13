"""Agreeing on a step at which all ranks act, when only one of them knows of the reason.

Until there is a reason nothing is sent: a thread of each rank waits on a key of the store. A request sets
it. Every rank then tells the last point that it has passed, and passes no other until the answer has come.
The answer is the furthest of those points, and all ranks act at the one after it.
"""

import json
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from paddle_ucx.backend import ranks, store
from paddle_ucx.distributed.coordinator import current_coordinator

# A rank that has passed a point may wait in a collective for one that is held there, and not answer.
HOLD_SECONDS = 2.0

_GIVEN_UP = 1 << 32  # added to the count of the ranks that have answered
_CLOSED = "closed"
_CLOSING_SECONDS = 5.0

_Point = tuple[int, int]  # how many steps, and how many points within the last


class StepAgreement:
    """Making one is a collective call. `close` must follow.

    Args:
        on_agreed: Gets the reasons on another thread, as soon as another rank's are known.
    """

    def __init__(self, on_agreed: Callable[[set[str]], None]) -> None:
        self._on_agreed = on_agreed
        self._wanted: set[str] = set()
        self._agreed: list[tuple[_Point, set[str]]] = []
        self._step: int | None = None
        self._reached = self._passed = (0, 0)
        self._changed = threading.Condition()
        self._attempt, self._is_held, self._is_closed = 0, False, False
        self._store: store.Store | None = None  # None if there is nobody to agree with
        self._listener: threading.Thread | None = None
        if (coordinator := current_coordinator()).world_size > 1:
            self._name = coordinator.run_on_rank0("starting", lambda: secrets.token_hex(4))
            with ExitStack() as connection:
                self._store = coordinator.run("starting", lambda: connection.enter_context(store.temporary()))
                self._listener = threading.Thread(
                    target=self._listen,
                    args=(self._store, connection.pop_all()),
                    name="ucx-steps",
                    daemon=True,
                )
            self._listener.start()

    def request(self, reason: str) -> None:
        """Any thread may call it, and so may a signal handler."""
        self._wanted.add(reason)
        self._post("request", "")

    def reach(self, step: int) -> set[str]:
        """The reasons to act here. Every rank must come here as often within each step."""
        steps, points = self._reached
        point, self._step = ((steps, points + 1) if step == self._step else (steps + 1, 0)), step
        with self._changed:
            self._reached = point
            if self._store and (self._wanted or self._is_held):
                self._wait_for_answer()
            self._passed = point
            reasons = {reason for after, agreed in self._agreed if after < point for reason in agreed}
            self._agreed = [entry for entry in self._agreed if entry[0] >= point]
        while self._wanted and not self._store:
            reasons.add(self._wanted.pop())
        return reasons

    def close(self) -> None:
        """After this no other rank can agree either."""
        self._is_closed = True
        self._post("answer", _CLOSED)
        self._post("request", "")
        if self._listener:
            self._listener.join(_CLOSING_SECONDS)

    def _key(self, name: str, attempt: int) -> str:
        return f"steps/{self._name}/{attempt}/{name}"

    def _post(self, name: str, text: str) -> None:
        if connection := self._store:
            with suppress(ConnectionError):  # the listener notices it too
                connection.notify(self._key(name, self._attempt), text)

    def _wait_for_answer(self) -> None:
        attempt = self._attempt

        def is_answered() -> bool:
            return self._attempt != attempt or not self._store

        if not self._changed.wait_for(is_answered, HOLD_SECONDS + ranks.world_size() / 1000):
            self._changed.release()
            try:
                self._give_up(attempt)
            finally:
                self._changed.acquire()
            self._changed.wait_for(is_answered)

    def _give_up(self, attempt: int) -> None:
        """One count decides whether the last rank came first, or this. The ranks then try again."""
        try:
            with store.temporary() as connection, connection.watched():
                count = connection.add(self._key("count", attempt), _GIVEN_UP) - _GIVEN_UP
                if count < ranks.world_size():
                    connection.set(self._key("answer", attempt), "null")
        except ConnectionError:
            self._store = None

    def _listen(self, connection: store.Store, cleanup: ExitStack) -> None:
        with cleanup:
            with suppress(ConnectionError):  # the next call of all ranks reports it
                while not self._is_closed and (answer := self._next_answer(connection)) != _CLOSED:
                    self._take(json.loads(answer))
            with self._changed:
                self._store = None
                self._changed.notify_all()

    def _next_answer(self, connection: store.Store) -> str:
        attempt, size = self._attempt, ranks.world_size()
        connection.get(self._key("request", attempt))
        if self._is_closed:
            return _CLOSED
        with self._changed:
            self._is_held, offer = True, json.dumps((self._passed, sorted(self._wanted)))
        # Few offers differ, and only the first rank with each posts it.
        if connection.add(self._key(f"has/{offer}", attempt), 1) == 1:
            number = connection.add(self._key("offers", attempt), 1)
            connection.set(self._key(f"offer/{number}", attempt), offer)
        if connection.add(self._key("count", attempt), 1) == size:
            numbers = range(1, connection.add(self._key("offers", attempt), 0) + 1)
            offers = [json.loads(connection.get(self._key(f"offer/{number}", attempt))) for number in numbers]
            answer = (
                max(point for point, _ in offers),
                sorted({name for _, names in offers for name in names}),
            )
            connection.set(self._key("answer", attempt), json.dumps(answer))
        return connection.get(self._key("answer", attempt))

    def _take(self, answer: Any) -> None:
        reasons = set(answer[1]) if answer else set()
        self._on_agreed(reasons)
        with self._changed:
            if answer:
                self._agreed.append((tuple(answer[0]), reasons))
            self._wanted.difference_update(reasons)
            # A rank that is held goes on now, though its thread may wake only within the next attempt.
            self._attempt, self._is_held, self._passed = self._attempt + 1, False, self._reached
            self._changed.notify_all()
        if self._wanted:
            self._post("request", "")
