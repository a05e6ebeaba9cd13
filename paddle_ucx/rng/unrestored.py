"""The tracker's streams that a restore had no state for. The resume is exact until one of them draws.

The trainers always add streams to fleet's tracker, and save them only under hybrid parallelism. Most models
never draw from them, so the refusal waits for the first draw.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from paddle_ucx.backend import generators
from paddle_ucx.backend.generators import TENSOR_PARALLEL_STREAM, GeneratorState
from paddle_ucx.errors import RngError

_watched: dict[str, GeneratorState] = {}  # each stream's state at the restore


def names() -> list[str]:
    return list(_watched)


def watch(streams: Iterable[str]) -> None:
    """Refuse draws from these streams, and no longer from those that were watched before."""
    _watched.clear()
    for name in streams:
        _wrap_tracker()
        with generators.fleet_tracker().rng_state(name):
            _watched[name] = generators.state_in_use()


@contextmanager
def kept() -> Iterator[None]:
    """Watch the same streams after the block as before it."""
    before = dict(_watched)
    try:
        yield
    finally:
        _watched.clear()
        _watched.update(before)


@cache
def _wrap_tracker() -> None:
    generators.wrap_fleet_tracker(_refusing_draws)


@contextmanager
def _refusing_draws(
    rng_state: Callable[[str], AbstractContextManager[None]], name: str = TENSOR_PARALLEL_STREAM
) -> Iterator[None]:
    with rng_state(name):
        if name in _watched and generators.state_in_use() != _watched[name]:
            del _watched[name]  # the program has seeded or restored it by itself
        yield
        if name in _watched and generators.state_in_use() != _watched[name]:
            raise RngError(
                "RNG state",
                f"the model draws from the tracker's stream {name!r}, which the checkpoint's RNG file lacks, "
                "so the resume is not exact",
                "Resume with reseed=SEED to continue with new random numbers in that stream",
            )
