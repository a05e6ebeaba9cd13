"""Messages between all ranks, through the store that launch sets up.

Collectives will not do around disk work: gloo gives up after 30 seconds, and NCCL needs a card to be current.
"""

import json
import logging
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from paddle_ucx.backend import ranks, store
from paddle_ucx.backend.liveness import LOST, WAITING

TIMEOUT_SECONDS = 3600.0

_log = logging.getLogger("paddle_ucx")
_LONGEST_PAUSE = 0.02
_ASKING_SECONDS = 1.0
_WARNING_SECONDS = 120
# How long rank 0 stays for ranks that have yet to read an answer, or to hear of a loss.
_READING_SECONDS = 10.0
_GIVEN_UP = "rank 0 has given up on this call"

_rounds = count(1)


def exchange(message: Any, combine: Callable[[list[Any]], Any], seconds: float) -> Any:
    """Rank 0 combines every rank's JSON message into the answer for all.

    Raises TimeoutError for a rank that does not come, and ConnectionError for one that has ended.
    """
    size = ranks.world_size()
    if size == 1:
        return combine([message])
    current = _Round(next(_rounds), seconds)
    if ranks.rank():
        with store.shared().watched():
            current.post(f"from/{ranks.rank()}", message)
            try:
                return current.collect("answer", 0)
            finally:
                with suppress(ConnectionError):
                    current.post(f"read/{ranks.rank()}", None)
    try:
        messages = [current.collect(f"from/{rank}", rank) for rank in range(1, size)]
    except BaseException as error:
        is_news = isinstance(error, ConnectionError | TimeoutError)
        current.post("answer", str(error) if is_news else _GIVEN_UP, is_failure=True)
        current.wait_for_readers(_READING_SECONDS if isinstance(error, ConnectionError) else 1)
        raise
    try:
        answer = combine([message, *messages])
    except BaseException:
        current.post("answer", _GIVEN_UP, is_failure=True)
        raise
    current.post("answer", answer)
    current.wait_for_readers(_READING_SECONDS + size / 20)
    return answer


def true_on_all(holds: bool) -> bool:
    """Every rank must call this, once the ranks have a process group. Before that each decides alone."""
    return bool(exchange(holds, all, TIMEOUT_SECONDS)) if ranks.have_group() else holds


class _Round:
    """Keys cannot be deleted, so each round overwrites them. Reading one that is unset would block."""

    def __init__(self, number: int, seconds: float) -> None:
        self._number, self._seconds, self._call = number, seconds, store.shared().call
        self._asked = time.monotonic()

    def post(self, key: str, value: Any, is_failure: bool = False) -> None:
        stamped = self._number, is_failure, value
        # Hexadecimal, because the store takes only text.
        self._call("set", key, zlib.compress(json.dumps(stamped).encode(), 1).hex())
        self._call("add", f"{key}/round", self._number - self._call("add", f"{key}/round", 0))

    def collect(self, key: str, sender: int) -> Any:
        started, warned = time.monotonic(), False
        while not self._is_posted(key):
            waited = time.monotonic() - started
            if waited > self._seconds:
                raise TimeoutError(f"rank {self._awaited(sender)} has not answered in {self._seconds:g} s")
            if waited > _WARNING_SECONDS and not warned:
                _log.warning(
                    "Waiting for rank %d. Every rank must make the same calls.", self._awaited(sender)
                )
                warned = True
            self._require_none_lost(sender)
            _pause(waited)
        text = zlib.decompress(bytes.fromhex(self._call("get", key).decode()))
        number, is_failure, value = json.loads(text)
        if number != self._number or is_failure:
            raise ConnectionError(value if is_failure else f"rank {sender} has given up on this call")
        return value

    def wait_for_readers(self, seconds: float) -> None:
        """The store lives in this process, which may exit next. A rank that has died never reads."""
        started = time.monotonic()
        for rank in range(1, ranks.world_size()):
            while not self._is_posted(f"read/{rank}"):
                if (waited := time.monotonic() - started) > seconds:
                    return
                _pause(waited)

    def _is_posted(self, key: str) -> bool:
        return bool(self._call("add", f"{key}/round", 0) >= self._number)

    def _awaited(self, sender: int) -> int:
        """Rank 0 may itself be waiting for another."""
        if sender or not self._is_posted("awaited"):
            return sender
        rank: int = self.collect("awaited", 0)
        return 0 if self._is_posted(f"from/{rank}") else rank

    def _require_none_lost(self, sender: int) -> None:
        if time.monotonic() < self._asked + _ASKING_SECONDS:
            return
        self._asked = time.monotonic()
        if sender:
            self.post("awaited", sender)
        self._call("set", f"{WAITING}/round", str(self._number))
        self._call("add", WAITING, 1)
        if self._call("add", LOST, 0):
            raise ConnectionError(self._call("get", f"{LOST}/cause").decode())


def _pause(waited: float) -> None:
    time.sleep(min(_LONGEST_PAUSE, 1e-4 + waited / 10))
