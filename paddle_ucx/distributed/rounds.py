"""Where a round lies in the store, and how it ends.

The store cannot delete keys, and a wait blocks only on a key that has never been set. So a round takes up to
three new keys, which are short and empty, to wake those who wait. All its other keys are used again.
"""

import enum
from typing import Literal, NamedTuple, get_args

from paddle_ucx.backend import wire
from paddle_ucx.backend.store import Store

# One for each coordinator. The monitor must know them all: a rank may wait in one that rank 0 has yet to use.
Namespace = Literal["main", "background", "save"]
NAMESPACES: tuple[Namespace, ...] = get_args(Namespace)

# Counts are used again after so many rounds, and reset halfway: a rank that gives up may run ahead or behind.
_CYCLE = 64
_COUNT_BITS = 18


class Status(enum.IntEnum):
    """The fields of a round's status, which is one count. Each is named by its lowest bit."""

    WOKEN = 1  # ranks that have seen the status
    DONE = 1 << _COUNT_BITS  # ranks that have read the text that goes with it
    SLOW = 1 << 2 * _COUNT_BITS  # ranks that have waited for a while
    NO_ANSWER = 1 << 3 * _COUNT_BITS  # the round is over, with an empty answer
    ONE_ANSWER = NO_ANSWER << 1
    OWN_ANSWERS = NO_ANSWER << 2
    STAYING = NO_ANSWER << 3  # rank 0 waits for the readers
    FAILED = NO_ANSWER << 4

    def of(self, status: int) -> int:
        is_flag = Status.NO_ANSWER <= self < Status.FAILED
        return status // self % (2 if is_flag else 1 << _COUNT_BITS)


def is_over(status: int) -> bool:
    return status >= Status.NO_ANSWER


def is_empty(status: int) -> bool:
    """Whether it is over, and there is no text to read."""
    return bool(Status.NO_ANSWER.of(status)) and not Status.FAILED.of(status)


def readers(status: int) -> int:
    """How many ranks no longer need the store for a round that is over."""
    return (Status.WOKEN if is_empty(status) else Status.DONE).of(status)


class Round(NamedTuple):
    """The keys of one round. They are short, since every rank sends them."""

    namespace: Namespace
    number: int

    @property
    def all_arrived(self) -> str:
        return self._new_key("a")

    @property
    def over(self) -> str:
        return self._new_key("o")

    @property
    def all_read(self) -> str:
        return self._new_key("r")

    @property
    def status(self) -> str:
        return self.reused("")

    @property
    def cause(self) -> str:
        return self.reused("cause")

    @property
    def to_reset(self) -> "Round":
        return Round(self.namespace, self.number + _CYCLE // 2)

    def reused(self, name: str) -> str:
        return f"{NAMESPACES.index(self.namespace)}c{self.number % _CYCLE:x}.{name}"

    def message_from(self, rank: int) -> str:
        return f"{NAMESPACES.index(self.namespace)}f{rank:x}"

    def answer_to(self, rank: int) -> str:
        """That of rank 0, which needs none, is the answer for all."""
        return f"{NAMESPACES.index(self.namespace)}t{rank:x}"

    def fail(self, store: Store, cause: str, ended: int = 0) -> None:
        """Wake all who wait. Ranks that have `ended` count as readers."""
        store.call(
            wire.put(self.cause, cause.encode()),
            wire.add(self.status, Status.FAILED + ended * Status.DONE),
            wire.put(self.all_arrived),
            wire.put(self.over),
        )

    def _new_key(self, kind: str) -> str:
        return f"{NAMESPACES.index(self.namespace)}{kind}{self.number:x}"
