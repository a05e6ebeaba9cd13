"""The table of everything that draws random numbers. It drives capture, restore and reseeding alike."""

import random
from typing import Any, Protocol

import numpy as np

from paddle_ucx.backend import generators, places
from paddle_ucx.errors import RngError
from paddle_ucx.rng.cards import CardsProvider, TrackerProvider
from paddle_ucx.rng.seeds import Seeds

PYTHON, NUMPY, TRACKER = "python", "numpy", "tracker"
DEVICE_PREFIX, REGISTERED_PREFIX = "device/", "registered/"
_SEQUENCE = "seed_sequence"


class Provider(Protocol):
    def get(self) -> Any:
        """The state, in JSON's types."""

    def set(self, state: Any, same_process: bool) -> None:
        """Within one process, every stream returns to the card it came from."""

    def seed(self, seeds: Seeds) -> None: ...


class _PythonProvider:
    def __init__(self, source: Any) -> None:
        self._source = source

    def get(self) -> Any:
        return plain(self._source.getstate())

    def set(self, state: Any, same_process: bool) -> None:
        version, words, cached_gaussian = state
        self._source.setstate((version, tuple(words), cached_gaussian))

    def seed(self, seeds: Seeds) -> None:
        self._source.seed(seeds.number())


class _RandomStateProvider:
    """NumPy's global functions or a RandomState: a bit generator and a cached Gaussian."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def get(self) -> Any:
        return plain(self._source.get_state(legacy=False))

    def set(self, state: Any, same_process: bool) -> None:
        self._source.set_state(state)

    def seed(self, seeds: Seeds) -> None:
        bits = getattr(np.random, self.get()["bit_generator"])(seeds.number())
        self._source.set_state(np.random.RandomState(bits).get_state(legacy=False))


class _BitGeneratorProvider:
    def __init__(self, source: Any) -> None:
        self._source = source
        sequence = getattr(source, "seed_seq", None)  # NumPy has it from 1.25, with `spawn`
        self._sequence: Any = sequence if isinstance(sequence, np.random.SeedSequence) else None

    def get(self) -> Any:
        has_spawned = self._sequence is not None and self._sequence.n_children_spawned
        return plain(self._source.state | ({_SEQUENCE: self._sequence.state} if has_spawned else {}))

    def set(self, state: Any, same_process: bool) -> None:
        self._source.state = state
        if (sequence := self._sequence) is None:
            return
        # `spawn` draws on the seed sequence, whose count only its constructor sets.
        if _SEQUENCE in state:
            type(sequence).__init__(sequence, **state[_SEQUENCE])
        elif same_process and sequence.n_children_spawned:
            type(sequence).__init__(sequence, **sequence.state | {"n_children_spawned": 0})

    def seed(self, seeds: Seeds) -> None:
        self._source.state = type(self._source)(seeds.number()).state


class _PaddleGeneratorProvider:
    def __init__(self, source: Any) -> None:
        self._source = source

    def get(self) -> Any:
        return generators.get_state(self._source)

    def set(self, state: Any, same_process: bool) -> None:
        generators.set_state(self._source, state)

    def seed(self, seeds: Seeds) -> None:
        self._source.manual_seed(seeds.number())


_registered: dict[str, Provider] = {}


def table() -> dict[str, Provider]:
    trackers = [provider for provider in _registered.values() if isinstance(provider, TrackerProvider)]
    fleet = TrackerProvider(generators.fleet_tracker())
    return {
        PYTHON: _PythonProvider(random),
        NUMPY: _RandomStateProvider(np.random),
        **{DEVICE_PREFIX + kind: CardsProvider(kind, [fleet, *trackers]) for kind in places.card_counts()},
        TRACKER: fleet,
        **{REGISTERED_PREFIX + name: provider for name, provider in _registered.items()},
    }


def register(name: str, generator: object) -> None:
    """Include a generator of your own, under a name that is the same in every run.

    It may be a `random.Random`; NumPy's `Generator`, `BitGenerator` or `RandomState`; or Paddle's
    `Generator` or `RNGStatesTracker`. A second call with the same name replaces the first.
    """
    if not isinstance(name, str) or not name:
        raise RngError("name", f"{name!r} is not a name", "Call register(name, generator)")
    _registered[name] = provider_for(name, generator)


def unregister(name: str) -> None:
    if _registered.pop(name, None) is None:
        raise RngError(name, "no generator is registered under this name", "Check its spelling")


def is_host_generator(value: object) -> bool:
    kinds = random.Random | np.random.RandomState | np.random.Generator | np.random.BitGenerator
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def provider_for(name: str, generator: object) -> Provider:
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return _PythonProvider(generator)
    if isinstance(generator, np.random.RandomState):
        return _RandomStateProvider(generator)
    if isinstance(generator, np.random.Generator):
        return _BitGeneratorProvider(generator.bit_generator)
    if isinstance(generator, np.random.BitGenerator):
        return _BitGeneratorProvider(generator)
    if generators.is_generator(generator):
        return _PaddleGeneratorProvider(generator)
    if generators.is_tracker(generator):
        return TrackerProvider(generator)
    raise RngError(
        name,
        f"the state of a {type(generator).__name__} cannot be saved",
        "Register a random.Random, a NumPy generator, or Paddle's Generator or RNGStatesTracker",
    )


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, tuple | list):
        if set(map(type, value)) == {int}:  # a generator's words, which are read for every batch
            return list(value)
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
