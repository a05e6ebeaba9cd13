"""Rounds of messages between all ranks, through the store that launch sets up.

Collectives will not do around disk work: gloo gives up after 30 seconds, and NCCL needs a current device.
"""

import logging
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from paddle_ucx.backend import liveness, ranks, store
from paddle_ucx.backend.liveness import Namespace

TIMEOUT_SECONDS = 3600.0

_log = logging.getLogger("paddle_ucx")
_LONGEST_PAUSE = 0.02
_LIVENESS_SECONDS = 1.0
_WARNING_SECONDS = 120
# How long rank 0 stays for ranks that have yet to read an answer, or to hear of a loss.
_READING_SECONDS = 10.0
_GIVEN_UP = "rank {} has given up on this call"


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

    def exchange(
        self, message: str, combine: Callable[[list[str]], str | list[str]], seconds: float | None
    ) -> str:
        """Rank 0 combines every rank's message into the answer for all.

        Raises TimeoutError for a rank that does not come, and ConnectionError for one that has ended.
        """
        number = next(self._rounds)
        if self._store is None:
            self._store = store.shared() if self._namespace == "main" else store.connect()
        current = _Round(self._store, self._namespace, number, seconds or TIMEOUT_SECONDS, self.cancelled)
        return current.follow(message) if ranks.rank() else current.lead(message, combine)


class _Round:
    """One exchange. The store cannot delete keys, so each round overwrites those of the last."""

    def __init__(
        self,
        connection: store.Store,
        namespace: Namespace,
        number: int,
        seconds: float,
        cancelled: threading.Event,
    ) -> None:
        self._store, self._namespace, self._number, self._seconds = connection, namespace, number, seconds
        self._liveness_checked, self._cancelled = time.monotonic(), cancelled

    def follow(self, message: str) -> str:
        with self._store.watched():
            self._post(f"from/{ranks.rank()}", message)
            try:
                return self._collect("answer", 0) or self._collect(f"answer/{ranks.rank()}", 0)
            finally:
                with suppress(ConnectionError):
                    self._post(f"read/{ranks.rank()}", "")

    def lead(self, message: str, combine: Callable[[list[str]], str | list[str]]) -> str:
        size = ranks.world_size()
        try:
            messages = [self._collect(f"from/{rank}", rank) for rank in range(1, size)]
        except BaseException as error:
            cause = str(error) if isinstance(error, ConnectionError | TimeoutError) else _GIVEN_UP.format(0)
            self._post("answer", cause, is_failure=True)
            self._wait_for_readers(_READING_SECONDS if isinstance(error, ConnectionError) else 1)
            raise
        try:
            answer = combine([message, *messages])
        except BaseException:
            self._post("answer", _GIVEN_UP.format(0), is_failure=True)
            raise
        if isinstance(answer, list):
            for rank in range(1, size):
                self._post(f"answer/{rank}", answer[rank])
            answer = ""
        self._post("answer", answer)
        self._wait_for_readers(_READING_SECONDS + size / 20)
        return answer

    def _post(self, name: str, text: str, is_failure: bool = False) -> None:
        key = f"{self._namespace}/{name}"
        # Hexadecimal, because the store takes only text.
        self._store.set(key, zlib.compress(f"{self._number} {is_failure:d} {text}".encode(), 1).hex())
        self._store.add(f"{key}/round", self._number - self._store.add(f"{key}/round", 0))

    def _is_posted(self, name: str) -> bool:
        return self._store.add(f"{self._namespace}/{name}/round", 0) >= self._number

    def _collect(self, name: str, sender: int) -> str:
        started, warned = time.monotonic(), False
        while not self._is_posted(name):
            waited = time.monotonic() - started
            if waited > self._seconds:
                raise TimeoutError(f"rank {self._awaited(sender)} has not answered in {self._seconds:g} s")
            if self._cancelled.is_set():
                raise TimeoutError(f"this rank is ending, and rank {self._awaited(sender)} has not answered")
            if waited > _WARNING_SECONDS and not warned:
                _log.warning(
                    "Waiting for rank %d. Every rank must make the same calls.", self._awaited(sender)
                )
                warned = True
            self._require_none_lost(sender)
            _pause(waited)
        posted = zlib.decompress(bytes.fromhex(self._store.get(f"{self._namespace}/{name}")))
        number, is_failure, text = posted.decode().split(" ", 2)
        if int(is_failure):
            raise ConnectionError(text)
        if int(number) != self._number:
            raise ConnectionError(_GIVEN_UP.format(sender))
        return text

    def _wait_for_readers(self, seconds: float) -> None:
        """The store lives in this process, which may exit next. A rank that has died never reads."""
        started = time.monotonic()
        for rank in range(1, ranks.world_size()):
            while not self._is_posted(f"read/{rank}"):
                if (waited := time.monotonic() - started) > seconds:
                    return
                _pause(waited)

    def _awaited(self, sender: int) -> int:
        """The rank at fault: rank 0 may itself be waiting for another."""
        if sender or not self._is_posted("awaited"):
            return sender
        rank = int(self._collect("awaited", 0))
        return 0 if self._is_posted(f"from/{rank}") else rank

    def _require_none_lost(self, sender: int) -> None:
        if time.monotonic() < self._liveness_checked + _LIVENESS_SECONDS:
            return
        self._liveness_checked = time.monotonic()
        if sender:
            self._post("awaited", str(sender))
        liveness.require_none_lost(self._store, self._namespace, self._number)


def _pause(waited: float) -> None:
    time.sleep(min(_LONGEST_PAUSE, 1e-4 + waited / 10))
