"""Generators that stand in for the global ones while data is loaded, so that the step's do not move."""

import random
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import TypeVar

import numpy as np

from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import generators, places, random_routing
from paddle_ucx.backend.random_routing import Route
from paddle_ucx.rng import providers
from paddle_ucx.rng.providers import NUMPY, PYTHON, Provider
from paddle_ucx.rng.seeds import Seeds
from paddle_ucx.rng.streams import RngStates

Result = TypeVar("Result")
WaitForTurn = Callable[[], None]  # returns once the training thread waits for the work that is running

_PADDLE = "paddle"


class DataGenerators:
    """What a dataset, a collator or a sampler draws from. As it is, that is the global generators."""

    may_run_ahead: bool = False  # whether `run` is safe beside the training step
    must_swap: bool = False  # whether `run` takes the global generators for itself

    def seed(self, label: str) -> None:
        """Start the streams that belong to this text."""

    def run(self, work: Callable[[], Result], wait_for_turn: WaitForTurn | None = None) -> Result:
        return work()

    def get(self) -> RngStates:
        return {}

    def set(self, states: RngStates) -> None:
        """Put back what `get` gave."""


class WorkerGenerators(DataGenerators):
    """The global generators of a worker process, which has no training step to share them with.

    Args:
        held: Generators of the data's own, which are seeded too.
        seeds_registered: Whether registered ones are, since the data may hold them out of sight.
    """

    def __init__(self, held: Mapping[str, object], seeds_registered: bool = True) -> None:
        self._registered = providers.registered_host_generators() if seeds_registered else {}
        self._held, self._paddle = held, generators.default_generators(places.HOST)[0]
        self._table = _global_table() | {_PADDLE: providers.provider_for(_PADDLE, self._paddle)}

    def seed(self, label: str) -> None:
        python, numpy, paddle = _seeds_of(label)
        random.seed(python)
        np.random.seed(numpy)
        self._paddle.manual_seed(paddle)
        for name, provider in self._registered.items():
            provider.seed(Seeds(f"{label}/{name}", 0, 0))
        _seed_held(self._held, label)

    def get(self) -> RngStates:
        return _get(self._table)

    def set(self, states: RngStates) -> None:
        _set(self._table, states)


class PrivateGenerators(DataGenerators):
    """Generators of their own for the work that `run` is given. They draw what `WorkerGenerators` would.

    The global random functions are routed to them on the calling thread. Code may reach a global generator in
    other ways, so the first run also swaps those, and watches them. If one moves, all runs swap them.

    Args:
        held: Generators of the data's own. They are seeded for each run, and put back after it.
        swap: Whether to swap the global generators from the start, which is slower.
    """

    def __init__(self, held: Mapping[str, object], swap: bool = False) -> None:
        self._python, self._numpy = random.Random(0), np.random.RandomState(0)
        self._table = {
            PYTHON: providers.provider_for(PYTHON, self._python),
            NUMPY: providers.provider_for(NUMPY, self._numpy),
        }
        self._route = Route(self._python, self._numpy, self._swap_paddle_in)
        self._held = held
        self._held_table = {path: providers.provider_for(path, held[path]) for path in held}
        kinds = dict.fromkeys([places.HOST, places.kind_of(places.current_device())])
        self._paddle = [generators.default_generators(kind)[places.local_device_id(kind)] for kind in kinds]
        self._paddle_states: list[object] | None = None  # None until they have drawn since `seed`
        self._step_states: list[object] | None = None  # of Paddle's generators, while ours are swapped in
        self._label, self._paddle_seed = "", 0
        self._wait_for_turn: WaitForTurn | None = None
        self.must_swap = swap or not random_routing.install()

    def seed(self, label: str) -> None:
        python, numpy, self._paddle_seed = _seeds_of(label)
        self._python.seed(python)
        self._numpy.seed(numpy)
        self._label, self._paddle_states = label, None

    def run(self, work: Callable[[], Result], wait_for_turn: WaitForTurn | None = None) -> Result:
        held_states, self._wait_for_turn = _get(self._held_table), wait_for_turn
        try:
            _seed_held(self._held, self._label)
            if self.must_swap:
                return self._swapped(work)
            return self._routed(work) if self.may_run_ahead else self._watched(work)
        finally:
            self._swap_paddle_out()
            _set(self._held_table, held_states)

    def get(self) -> RngStates:
        if self._paddle_states is None:
            return _get(self._table) | {_PADDLE: self._paddle_seed}
        self._swap_paddle_in()
        state = providers.provider_for(_PADDLE, self._paddle[0]).get()
        self._swap_paddle_out()
        return _get(self._table) | {_PADDLE: state}

    def set(self, states: RngStates) -> None:
        _set(self._table, states)
        if isinstance(state := states[_PADDLE], int):
            self._paddle_seed, self._paddle_states = state, None
            return
        self._swap_paddle_in()
        providers.provider_for(_PADDLE, self._paddle[0]).set(state, True)
        self._swap_paddle_out()

    def _routed(self, work: Callable[[], Result]) -> Result:
        return random_routing.run_routed(self._route, work)

    def _swapped(self, work: Callable[[], Result]) -> Result:
        table = _global_table()
        before, ours = _get(table), _get(self._table)
        _set(table, ours)
        self._swap_paddle_in()
        try:
            return work()
        finally:
            _set(self._table, {name: state for name, state in _get(table).items() if state != ours[name]})
            _set(table, before)

    def _watched(self, work: Callable[[], Result]) -> Result:
        def states() -> object:
            return _get(_global_table()), list(map(generators.get_state, self._paddle))

        def watch() -> Result:
            before = states()
            try:
                return self._routed(work)
            finally:
                self.must_swap = states() != before

        result = self._swapped(watch)
        self.may_run_ahead = not self.must_swap
        return result

    def _swap_paddle_in(self) -> None:
        if self._step_states is not None:
            return
        if self._wait_for_turn:
            self._wait_for_turn()
        self._step_states = [generator.get_state() for generator in self._paddle]
        for number, generator in enumerate(self._paddle):
            if self._paddle_states is None:
                generator.manual_seed(self._paddle_seed)
            else:
                generator.set_state(self._paddle_states[number])

    def _swap_paddle_out(self) -> None:
        self._wait_for_turn = None
        if self._step_states is None:
            return
        self._paddle_states = [generator.get_state() for generator in self._paddle]
        for generator, state in zip(self._paddle, self._step_states, strict=True):
            generator.set_state(state)
        self._step_states = None


def numpy_seed_of(label: str) -> int:
    return _seeds_of(label)[1]


def _seeds_of(label: str) -> tuple[int, int, int]:
    """For Python, NumPy and Paddle."""
    number = int.from_bytes(blake2b(label.encode(), digest_size=16).digest(), "big")
    return number >> 64, number >> 32 & 0xFFFFFFFF, number & 0x7FFFFFFF


def _seed_held(held: Mapping[str, object], label: str) -> None:
    for path, generator in held.items():
        if isinstance(generator, np.random.RandomState) and "MT19937" in repr(generator):
            generator.seed(numpy_seed_of(f"{label}/{path}"))  # a hundred times faster than its provider
        else:
            providers.provider_for(path, generator).seed(Seeds(f"{label}/{path}", 0, 0))


def _global_table() -> dict[str, Provider]:
    table = providers.table()
    return {name: table[name] for name in (PYTHON, NUMPY)}


def _get(table: Mapping[str, Provider]) -> dict[str, Json]:
    return {name: provider.get() for name, provider in table.items()}


def _set(table: Mapping[str, Provider], states: Mapping[str, object]) -> None:
    for name in table.keys() & states.keys():
        table[name].set(states[name], True)
