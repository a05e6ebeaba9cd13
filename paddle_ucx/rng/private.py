"""Generators that stand in for the global ones while data is loaded, so that the step's do not move."""

import random
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import numpy as np

from paddle_ucx.backend import generators, places, random_routing
from paddle_ucx.backend.random_routing import Route
from paddle_ucx.rng import providers
from paddle_ucx.rng.providers import NUMPY, PYTHON, Provider
from paddle_ucx.rng.seeds import Seeds
from paddle_ucx.rng.streams import Result, RngStates, set_states, states_of

WaitForTurn = Callable[[], None]  # returns once the training thread waits for the work that is running

_PADDLE = "paddle"
_TWISTER_WORDS = 624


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

    def comparable(self) -> RngStates:
        """As `get`, and equal for as long as nothing draws."""
        return self.get()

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
        return states_of(self._table)

    def set(self, states: RngStates) -> None:
        set_states(self._table, states)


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
        held_states, self._wait_for_turn = states_of(self._held_table), wait_for_turn
        try:
            _seed_held(self._held, self._label)
            if self.must_swap:
                return self._swapped(work)
            return self._routed(work) if self.may_run_ahead else self._watched(work)
        finally:
            self._swap_paddle_out()
            set_states(self._held_table, held_states)

    def get(self) -> RngStates:
        if self._paddle_states is None:
            return states_of(self._table) | {_PADDLE: self._paddle_seed}
        self._swap_paddle_in()
        state = providers.provider_for(_PADDLE, self._paddle[0]).get()
        self._swap_paddle_out()
        return states_of(self._table) | {_PADDLE: state}

    def set(self, states: RngStates) -> None:
        set_states(self._table, states)
        if isinstance(state := states[_PADDLE], int):
            self._paddle_seed, self._paddle_states = state, None
            return
        self._swap_paddle_in()
        providers.provider_for(_PADDLE, self._paddle[0]).set(state, True)
        self._swap_paddle_out()

    def comparable(self) -> RngStates:
        self._swap_paddle_in()
        self._swap_paddle_out()
        return self.get()

    def _routed(self, work: Callable[[], Result]) -> Result:
        return random_routing.run_routed(self._route, work)

    def _swapped(self, work: Callable[[], Result]) -> Result:
        table = _global_table()
        before, ours = states_of(table), states_of(self._table)
        set_states(table, ours)
        self._swap_paddle_in()
        try:
            return work()
        finally:
            set_states(
                self._table, {name: state for name, state in states_of(table).items() if state != ours[name]}
            )
            set_states(table, before)

    def _watched(self, work: Callable[[], Result]) -> Result:
        def states() -> object:
            return states_of(_global_table()), list(map(generators.get_state, self._paddle))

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


def has_drawn_otherwise(start: RngStates, middle: RngStates, end: RngStates) -> bool:
    """Whether the work before `middle` has drawn, and not just as much as the work after it."""

    def words(name: str, states: Any) -> int:
        return int(states[name][1][-1] if name == PYTHON else states[name]["state"]["pos"])

    return any(
        name == _PADDLE
        or middle[name] == end[name]
        or (2 * words(name, middle) - words(name, start) - words(name, end)) % _TWISTER_WORDS
        for name in start
        if start[name] != middle[name]
    )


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
