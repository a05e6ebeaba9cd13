"""The end of a trainer's save on the background thread, once its files are written."""

from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Literal

from paddle_ucx.state import in_flight

Order = Literal["commit", "commit if the others come soon", "cancel"]


class PendingCommit:
    """A save in flight, which may have to wait until callbacks have had their turn at its folder.

    Args:
        finish: A collective call, made on the save's thread.
        cleanup: Taken over, and closed after that.
    """

    def __init__(self, finish: Callable[[Order], object], cleanup: ExitStack) -> None:
        self._orders: SimpleQueue[Order] = SimpleQueue()
        self._done = in_flight.start(lambda: finish(self._orders.get()), cleanup)

    def release(self, order: Order = "commit") -> None:
        """Only the first order counts. One must come, or the process cannot exit."""
        self._orders.put(order)

    @property
    def has_succeeded(self) -> bool:
        return self._done.done() and not self._done.exception()
