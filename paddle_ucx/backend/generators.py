"""Paddle's random generators. Their state lives on the host, so nothing here touches a card."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import paddle
from paddle.base import core
from paddle.distributed.fleet.layers.mpu.random import RNGStatesTracker, get_rng_state_tracker

from paddle_ucx.backend import places

Generator = Any
Tracker = Any

# Fleet adds this stream to its tracker under tensor parallelism.
TENSOR_PARALLEL_STREAM = "model_parallel_rng"

_ENGINE_WORDS = 312


class GeneratorState(TypedDict):
    seed: int
    offset: int  # CUDA's kernels advance this
    engine: str  # and the others this: a std::mt19937_64 as C++ prints it


def is_generator(value: object) -> bool:
    return isinstance(value, core.Generator)


def is_tracker(value: object) -> bool:
    return isinstance(value, RNGStatesTracker)


def fleet_tracker() -> Tracker:
    return get_rng_state_tracker()


def default_generators(kind: str) -> list[Generator]:
    """One for each visible card of the kind."""
    cards = range(places.card_counts()[kind])
    if kind == places.HOST:
        return [core.default_cpu_generator()]
    if kind == "gpu":
        return [core.default_cuda_generator(card) for card in cards]
    if kind == "xpu":
        return [core.default_xpu_generator(card) for card in cards]
    return [core.default_custom_device_generator(core.CustomPlace(kind, card)) for card in cards]


def from_fields(fields: tuple[Any, ...]) -> GeneratorState:
    """From what Paddle pickles of a GeneratorState."""
    if len(fields) == 3:
        raise ValueError(
            "it comes from an older Paddle, which leaves out the state of the generator's engine"
        )
    _, seed, offset, engine = fields
    return {"seed": seed, "offset": offset, "engine": bytes(engine).decode()}


def get_state(generator: Generator) -> GeneratorState:
    return from_fields(generator.get_state().__getstate__())


def state_in_use() -> GeneratorState:
    """Of the stream from which the current device would draw now."""
    kind = places.kind_of(places.current_device())
    return get_state(default_generators(kind)[places.own_card(kind)])


def set_state(generator: Generator, state: GeneratorState) -> None:
    words = state["engine"].split()
    # Paddle takes a broken engine without complaint.
    if len(words) != _ENGINE_WORDS + 1 or not 0 <= int(words[-1]) <= _ENGINE_WORDS:
        raise ValueError("a generator's engine is incomplete")
    card = generator.get_state().__getstate__()[0]
    # Paddle gives the seed unsigned, and takes it signed.
    seed = state["seed"] - 2**64 if state["seed"] >= 2**63 else state["seed"]
    rebuilt = core.GeneratorState.__new__(core.GeneratorState)
    rebuilt.__setstate__((card, seed, state["offset"], list(state["engine"].encode())))
    generator.set_state(rebuilt)
    if get_state(generator) != state:
        raise ValueError("Paddle did not take a generator's state as it was given")


def seeded_state(seed: int) -> GeneratorState:
    return get_state(core.Generator().manual_seed(seed))


@contextmanager
def switched_to(generator: Generator, index: int) -> Iterator[Generator]:
    """A generator holds a list of states, of which one is in use."""
    before = generator.get_state_index()
    generator.set_state_index(index)
    try:
        yield generator
    finally:
        generator.set_state_index(before)


def add_state(generator: Generator) -> int:
    before = generator.get_state_index()
    index: int = generator.register_state_index(generator.get_state())
    generator.set_state_index(before)
    return index


def tracker_kind(indices: list[int]) -> str:
    """A tracker notes an index for each card of the kind that was current, but not the kind."""
    current = places.kind_of(places.current_device())
    counts = places.card_counts()
    for kind in sorted(counts, key=lambda kind: kind != current):
        if counts[kind] == len(indices) and all(_has_state(kind, *pair) for pair in enumerate(indices)):
            return kind
    raise ValueError("a state of the tracker belongs to no visible device")


_probes: dict[tuple[str, int], list[int]] = {}


def _has_state(kind: str, card: int, index: int) -> bool:
    # Switching to an index that is not there ruins the generator, and only adding a state tells their number.
    probes = _probes.setdefault((kind, card), [])
    if not probes or probes[-1] < index:
        probes.append(add_state(default_generators(kind)[card]))
    return index < probes[-1] and index not in probes


def draw(count: int) -> list[float]:
    """Numbers from the two random kernels of the current device."""
    return [*paddle.rand([count], "float32").tolist(), *paddle.randn([count], "float32").tolist()]
