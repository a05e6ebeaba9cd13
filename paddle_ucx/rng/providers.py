"""The table of everything that draws random numbers. It drives capture, restore and reseeding alike."""

import random
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from paddle_ucx._util.jsontext import to_json
from paddle_ucx.backend import generators, places
from paddle_ucx.backend.generators import Generator, GeneratorState
from paddle_ucx.errors import RngError
from paddle_ucx.rng.devices import DeviceProvider, TrackerProvider
from paddle_ucx.rng.seeds import Seeds

PYTHON, NUMPY, TRACKER = "python", "numpy", "tracker"
DEVICE_PREFIX, REGISTERED_PREFIX = "device/", "registered/"
_SEQUENCE = "seed_sequence"


class Provider(Protocol):
    """One entry of the table: a source of random numbers whose state can be read, set and seeded."""

    def get(self) -> Any:
        """The state, in JSON's types."""

    def set(self, state: Any, same_process: bool) -> None:
        """With `same_process`, each device gets its own state back, whichever is current now."""

    def seed(self, seeds: Seeds) -> None: ...


class _PythonProvider:
    """The provider of Python's global functions, or of a `random.Random`."""

    def __init__(self, source: random.Random | ModuleType) -> None:
        self._source = source

    def get(self) -> object:
        return to_json(self._source.getstate(), PYTHON)

    def set(self, state: Any, same_process: bool) -> None:
        version, words, cached_gaussian = state
        self._source.setstate((version, tuple(words), cached_gaussian))

    def seed(self, seeds: Seeds) -> None:
        self._source.seed(seeds.number())


class _RandomStateProvider:
    """The provider of NumPy's global functions or a RandomState: a bit generator and a cached Gaussian."""

    def __init__(self, source: np.random.RandomState | ModuleType) -> None:
        self._source = source

    def get(self) -> Any:
        return to_json(self._source.get_state(legacy=False), NUMPY)

    def set(self, state: Any, same_process: bool) -> None:
        self._source.set_state(state)

    def seed(self, seeds: Seeds) -> None:
        bits = getattr(np.random, self.get()["bit_generator"])(seeds.number())
        self._source.set_state(np.random.RandomState(bits).get_state(legacy=False))


class _BitGeneratorProvider:
    """The provider of a NumPy BitGenerator, with the count of the children that it has spawned."""

    def __init__(self, source: Any) -> None:
        self._source = source
        sequence = getattr(source, "seed_seq", None)  # NumPy has it from 1.25, with `spawn`
        self._sequence: Any = sequence if isinstance(sequence, np.random.SeedSequence) else None

    def get(self) -> object:
        has_spawned = self._sequence is not None and self._sequence.n_children_spawned
        return to_json(self._source.state | ({_SEQUENCE: self._sequence.state} if has_spawned else {}), NUMPY)

    def set(self, state: Any, same_process: bool) -> None:
        self._source.state = state
        if (sequence := self._sequence) is None:
            return
        # `spawn` uses the seed sequence's count of children, which only its constructor sets.
        if _SEQUENCE in state:
            type(sequence).__init__(sequence, **state[_SEQUENCE])
        elif same_process and sequence.n_children_spawned:
            type(sequence).__init__(sequence, **sequence.state | {"n_children_spawned": 0})

    def seed(self, seeds: Seeds) -> None:
        self._source.state = type(self._source)(seeds.number()).state


class _PaddleGeneratorProvider:
    """The provider of a single Paddle generator."""

    def __init__(self, source: Generator) -> None:
        self._source = source

    def get(self) -> GeneratorState:
        return generators.get_state(self._source)

    def set(self, state: GeneratorState, same_process: bool) -> None:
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
        **{DEVICE_PREFIX + kind: DeviceProvider(kind, [fleet, *trackers]) for kind in places.device_counts()},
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


def registered_host_generators() -> dict[str, Provider]:
    """By their names in the table."""
    named = _registered.items()
    return {
        REGISTERED_PREFIX + name: provider
        for name, provider in named
        if not isinstance(provider, TrackerProvider)
    }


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
