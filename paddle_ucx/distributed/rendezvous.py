"""Rounds of messages between all ranks, through the store that launch sets up.

Collectives will not do around disk work: gloo gives up after 30 seconds, and NCCL needs a current device.

A rank with no message makes three calls: it counts itself in, waits for the round to be over, and counts
itself out, which tells it whether there is an answer to read.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from paddle_ucx.backend import ranks, store, wire
from paddle_ucx.distributed import monitor, rounds, texts
from paddle_ucx.distributed.arrivals import Arrivals, Survey
from paddle_ucx.distributed.rounds import Namespace, Round, Status

TIMEOUT_SECONDS = 3600.0

_log = logging.getLogger("paddle_ucx")
_SLOW_SECONDS = 1.0
_WARNING_SECONDS = 120
# How long rank 0 stays for ranks that have yet to read an answer, or to hear of a loss.
_READING_SECONDS = 10.0
_GIVEN_UP = "rank {} has given up on this call"

# From every rank's message, and whether all are at the same step: one answer, or one for each rank.
Combine = Callable[[list[str], bool], str | list[str]]


class Rendezvous:
    """One namespace of the store, with its own connection and its own count of rounds.

    Attributes:
        cancelled: While it is set, a round waits for no rank. Any thread may set it.
    """

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._rounds = count(1)
        self._store: store.Store | None = None
        self.cancelled = threading.Event()

    @property
    def rank(self) -> int:
        return ranks.rank()

    @property
    def world_size(self) -> int:
        return ranks.world_size()

    def exchange(self, step: str, message: str, combine: Combine, seconds: float | None) -> str:
        """Rank 0 combines every rank's message into the answer. Empty messages and answers are not sent.

        Raises TimeoutError for a rank that does not come, and ConnectionError for one that has ended.
        """
        current = Round(self._namespace, next(self._rounds))
        if self._store is None:
            self._store = store.shared() if self._namespace == "main" else store.connect()
            if not self.rank:
                monitor.start()
        exchange = _Exchange(self._store, current, step, seconds or TIMEOUT_SECONDS, self.cancelled)
        return exchange.follow(message) if self.rank else exchange.lead(message, combine)


class _Exchange:
    """One rank's part in one round."""

    def __init__(
        self, connection: store.Store, current: Round, step: str, seconds: float, cancelled: threading.Event
    ) -> None:
        self._store, self._round, self._seconds, self._cancelled = connection, current, seconds, cancelled
        self._rank, self._size = ranks.rank(), ranks.world_size()
        self._arrivals = Arrivals(connection, current, self._size, step)

    def follow(self, message: str) -> str:
        current = self._round
        sending = texts.writing(current.message_from(self._rank), current.number, message) if message else []
        with self._store.watched():
            try:
                if self._arrivals.arrive(self._rank, sending):
                    self._store.call(wire.put(current.all_arrived))
                self._wait(current.over)
            except BaseException:
                with suppress(ConnectionError):
                    self._count_out(Status.WOKEN + Status.DONE)
                raise
            status = self._count_out(Status.WOKEN)
            if rounds.is_empty(status):
                return ""
            try:
                return self._read_answer(status)
            finally:
                with suppress(ConnectionError):
                    self._count_out(Status.DONE)

    def lead(self, message: str, combine: Combine) -> str:
        current = self._round
        try:
            survey = self._wait_for_all()
            answer = combine(self._with_messages(message, survey.senders), survey.is_one_step)
            if isinstance(answer, list):
                kind, own = Status.OWN_ANSWERS, answer[0]
                addressed = [(current.answer_to(rank), answer[rank]) for rank in range(1, self._size)]
            else:
                kind, own = Status.ONE_ANSWER if answer else Status.NO_ANSWER, answer
                addressed = [(current.answer_to(0), answer)] if answer else []
            texts.write_all(self._store, current.number, addressed)
        except BaseException as error:
            if not Status.FAILED.of(self._store.add(current.status, 0)):
                is_told = isinstance(error, ConnectionError | TimeoutError)
                current.fail(self._store, str(error) if is_told else _GIVEN_UP.format(0))
            self._finish(0, _READING_SECONDS if isinstance(error, ConnectionError) else 1)
            raise
        self._finish(kind, _READING_SECONDS + self._size / 20)
        return own

    def _wait_for_all(self) -> Survey:
        if not self._arrivals.arrive(0, []):
            self._wait(self._round.all_arrived)
        self._raise_failure(self._store.add(self._round.status, 0))
        if (survey := self._arrivals.survey()).missing:
            raise ConnectionError(f"rank {survey.missing[0]} is at another call")
        return survey

    def _with_messages(self, own: str, senders: list[int]) -> list[str]:
        messages, keys = [own] + [""] * (self._size - 1), list(map(self._round.message_from, senders))
        for rank, message in zip(senders, texts.read_all(self._store, self._round.number, keys), strict=True):
            if message is None:
                raise ConnectionError(_GIVEN_UP.format(rank))
            messages[rank] = message
        return messages

    def _finish(self, kind: int, seconds: float) -> None:
        """Stay for the readers: the store lives in this process, which may exit next."""
        current = self._round
        status, _ = self._store.call(wire.add(current.status, kind + Status.STAYING), wire.put(current.over))
        if Status.SLOW.of(status):
            monitor.alert(self._store)
        if rounds.readers(status) < self._size - 1:
            self._store.wait(current.all_read, seconds)

    def _count_out(self, fields: int) -> int:
        status = self._store.add(self._round.status, fields)
        if Status.STAYING.of(status) and rounds.readers(status) >= self._size - 1:
            with suppress(ConnectionError):
                self._store.call(wire.put(self._round.all_read))
        return status

    def _read_answer(self, status: int) -> str:
        self._raise_failure(status)
        key = self._round.answer_to(self._rank if Status.OWN_ANSWERS.of(status) else 0)
        answer = texts.read(self._store, self._round.number, key) if rounds.is_over(status) else None
        if answer is None:
            raise ConnectionError(_GIVEN_UP.format(0))
        return answer

    def _raise_failure(self, status: int) -> None:
        if Status.FAILED.of(status):
            raise ConnectionError(self._store.call(wire.get(self._round.cause))[0].decode())

    def _wait(self, key: str) -> None:
        started = time.monotonic()

        def is_set_after(seconds: float) -> bool:
            left = started + min(seconds, self._seconds) - time.monotonic()
            if self._store.wait(key, left, self._cancelled):
                return True
            if self._cancelled.is_set():
                awaited = self._arrivals.first_missing()
                raise TimeoutError(f"this rank is ending, and rank {awaited} has not answered")
            if seconds >= self._seconds:
                awaited = self._arrivals.first_missing()
                raise TimeoutError(f"rank {awaited} has not answered in {self._seconds:g} s")
            return False

        if is_set_after(_SLOW_SECONDS):
            return
        status = self._store.add(self._round.status, Status.SLOW)
        # Two ranks tell the monitor, since one might be the rank that dies.
        if Status.SLOW.of(status) <= 2 and not rounds.is_over(status):
            monitor.watch(self._store, self._round)
        if is_set_after(_WARNING_SECONDS):
            return
        if not (awaited := self._arrivals.first_missing()) and not self._rank:
            return  # the last rank was interrupted before it said so
        _log.warning("Waiting for rank %d. Every rank must make the same calls.", awaited)
        is_set_after(self._seconds)
