"""Messages between all ranks, through the store that launch sets up.

Collectives will not do around disk work: gloo gives up after 30 seconds, and NCCL needs a card to be current.
"""

import json
import logging
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

from paddle.base import core

from paddle_ucx.backend import network, ranks

TIMEOUT_SECONDS = 3600.0

_log = logging.getLogger("paddle_ucx")
_LONGEST_PAUSE = 0.02
_WARNING_SECONDS = 120

_rounds = count(1)


def exchange(message: Any, combine: Callable[[list[Any]], Any], seconds: float) -> Any:
    """Rank 0 combines every rank's JSON message into the answer for all.

    Raises TimeoutError for a rank that does not come, and ConnectionError for one that has left.
    """
    size = ranks.world_size()
    if size == 1:
        return combine([message])
    store, number = _Store(seconds), next(_rounds)
    if ranks.rank():
        store.post(f"from/{ranks.rank()}", number, message)
        try:
            return store.collect("answer", number, 0)
        finally:
            with suppress(ConnectionError):
                store.post(f"read/{ranks.rank()}", number, None)
    try:
        answer = combine([message, *(store.collect(f"from/{rank}", number, rank) for rank in range(1, size))])
    except BaseException:
        store.post("answer", number, None, stamp=0)  # frees the others
        raise
    store.post("answer", number, answer)
    # The store lives in this process, which may exit next.
    for rank in range(1, size):
        store.wait(f"read/{rank}", number, rank)
    return answer


def true_on_all(holds: bool) -> bool:
    """Every rank must call this, once the ranks have a process group. Before that each decides alone."""
    return bool(exchange(holds, all, TIMEOUT_SECONDS)) if ranks.have_group() else holds


@cache
def connected_store() -> Any:
    store = core.create_or_get_global_tcp_store()
    network.send_without_delay(network.master()[1])
    return store


class _Store:
    """Keys cannot be deleted, so each round overwrites them. Reading one that is unset would block."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._store = connected_store()

    def post(self, key: str, number: int, value: Any, stamp: int | None = None) -> None:
        stamped = number if stamp is None else stamp, value
        # Hexadecimal, because the store takes only text.
        self._call("set", key, zlib.compress(json.dumps(stamped).encode(), 1).hex())
        self._call("add", f"{key}/round", number - self._call("add", f"{key}/round", 0))

    def collect(self, key: str, number: int, sender: int) -> Any:
        self.wait(key, number, sender)
        stamp, value = json.loads(zlib.decompress(bytes.fromhex(self._call("get", key).decode())))
        if stamp != number:
            raise ConnectionError(f"rank {sender} has given up on this call")
        return value

    def wait(self, key: str, number: int, sender: int) -> None:
        started, warned = time.monotonic(), False
        while self._call("add", f"{key}/round", 0) < number:
            waited = time.monotonic() - started
            if waited > self._seconds:
                raise TimeoutError(f"rank {sender} has not answered in {self._seconds:g} s")
            if waited > _WARNING_SECONDS and not warned:
                _log.warning("Waiting for rank %d. Every rank must make the same calls.", sender)
                warned = True
            time.sleep(min(_LONGEST_PAUSE, 1e-4 + waited / 10))

    def _call(self, method: str, key: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(f"paddle_ucx/{key}", *arguments)
        except (OSError, RuntimeError, ValueError) as error:
            raise ConnectionError("rank 0 has ended, or cannot be reached") from error
