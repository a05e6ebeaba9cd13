"""Holding signals back on one thread."""

# Not `signal`, whose wrapper makes an enum of every number in a mask, at many times the cost of the call.
import _signal  # type: ignore[import-not-found]
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Such a signal goes to another thread, or waits for the end of the block."""
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())  # on its own, since a handler may raise in the next
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, numbers)
        yield
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
