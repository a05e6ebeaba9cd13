"""Paddle's random generators and fleet's tracker. Their state is on the host, so no device is touched."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypedDict, TypeGuard

import paddle
from paddle.base import core
from paddle.distributed.fleet.layers.mpu.random import RNGStatesTracker, get_rng_state_tracker

from paddle_ucx._util import patching
from paddle_ucx._util.rng_pickles import InertGenerator
from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import internals

# Fleet adds this stream to its tracker under tensor parallelism.
TENSOR_PARALLEL_STREAM = "model_parallel_rng"

_ENGINE_WORDS = 312


class Generator(Protocol):
    """A `core.Generator`: a list of states, of which one is in use."""

    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...
    def get_state_index(self) -> int: ...
    def set_state_index(self, index: int) -> None: ...
    def register_state_index(self, state: Any) -> int: ...
    def manual_seed(self, seed: int) -> "Generator": ...
    def random(self) -> int: ...


class Tracker(Protocol):
    """An `RNGStatesTracker`: named streams, each of which is one more state in every device's generator."""

    def rng_state(self, name: str = ...) -> AbstractContextManager[None]: ...


class GeneratorState(TypedDict):
    """One state of a generator, as RNG files store it."""

    seed: int
    offset: int  # CUDA's kernels advance this
    engine: str  # and the others this: a std::mt19937_64 as C++ prints it


class PickledState(InertGenerator):
    """A `core.GeneratorState` from a pickle."""

    @property
    def knows_device(self) -> bool:
        """True of the generators of GPUs and XPUs."""
        return bool(self.fields[0] >= 0)

    @property
    def seed(self) -> int:
        return int(self.fields[1])

    def state(self) -> GeneratorState:
        return _from_fields(self.fields)


def is_generator(value: object) -> TypeGuard[Generator]:
    return isinstance(value, core.Generator)


def default_generators(kind: str) -> list[Generator]:
    """One for each visible device of the kind."""
    device_ids = range(places.device_counts()[kind])
    if kind == places.HOST:
        return [core.default_cpu_generator()]
    if kind == "gpu":
        return list(map(core.default_cuda_generator, device_ids))
    if kind == "xpu":
        return list(map(core.default_xpu_generator, device_ids))
    return [core.default_custom_device_generator(core.CustomPlace(kind, index)) for index in device_ids]


def draw_seed(device: str) -> int:
    """64 bits from the stream that the device is on: its default one, or one of a tracker."""
    kind, _, index = device.partition(":")
    return default_generators(kind)[int(index or 0)].random()


def draw(count: int) -> list[float]:
    """Numbers from the uniform and the Gaussian kernel of the current device."""
    return [*paddle.rand([count], "float32").tolist(), *paddle.randn([count], "float32").tolist()]


def get_state(generator: Generator) -> GeneratorState:
    return _from_fields(generator.get_state().__getstate__())


def state_in_use() -> GeneratorState:
    """The state of the stream from which the current device would draw now."""
    kind = places.kind_of(places.current_device())
    return get_state(default_generators(kind)[places.local_device_id(kind)])


def set_state(generator: Generator, state: GeneratorState) -> None:
    words = state["engine"].split()
    # Paddle takes a broken engine without complaint.
    if len(words) != _ENGINE_WORDS + 1 or not 0 <= int(words[-1]) <= _ENGINE_WORDS:
        raise ValueError("a generator's engine is incomplete")
    device_id = generator.get_state().__getstate__()[0]
    # Paddle gives the seed unsigned, and takes it signed.
    seed = state["seed"] - 2**64 if state["seed"] >= 2**63 else state["seed"]
    rebuilt = core.GeneratorState.__new__(core.GeneratorState)
    rebuilt.__setstate__((device_id, seed, state["offset"], list(state["engine"].encode())))
    generator.set_state(rebuilt)
    if get_state(generator) != state:
        raise ValueError("Paddle did not take a generator's state as it was given")


def seeded_state(seed: int) -> GeneratorState:
    return get_state(core.Generator().manual_seed(seed))


@contextmanager
def switched_to(generator: Generator, index: int) -> Iterator[None]:
    """Use another of the generator's states within the block, on all threads."""
    before = generator.get_state_index()
    if index == before:  # setting it back could undo another thread's switch
        yield
        return
    generator.set_state_index(index)
    try:
        yield
    finally:
        generator.set_state_index(before)


def add_state(generator: Generator) -> int:
    before = generator.get_state_index()
    index = generator.register_state_index(generator.get_state())
    generator.set_state_index(before)
    return index


class SecondStreams:
    """A second state for each stream that this process draws from, seeded by a draw from the first."""

    def __init__(self) -> None:
        kind = places.kind_of(places.current_device())
        host, local = core.default_cpu_generator(), places.local_device_id(kind)
        device = default_generators(kind)[local]
        self._streams = [(host, host.get_state_index())] * (kind != places.HOST)
        self._streams += [(device, device.get_state_index())]
        self._streams += [(device, indices[local]) for indices in tracker_streams(fleet_tracker()).values()]
        self._states = []
        for generator, index in self._streams:
            with switched_to(generator, index):
                seed, first = generator.random() >> 1, generator.get_state()
                self._states.append(generator.manual_seed(seed).get_state())
                generator.set_state(first)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for number, (generator, index) in enumerate(self._streams):
            with switched_to(generator, index):
                other, self._states[number] = self._states[number], generator.get_state()
                generator.set_state(other)


def is_tracker(value: object) -> TypeGuard[Tracker]:
    return isinstance(value, RNGStatesTracker)


def fleet_tracker() -> Tracker:
    tracker: Tracker = get_rng_state_tracker()
    return tracker


def wrap_fleet_tracker(rng_state: patching.Wrapper) -> None:
    patching.wrap(fleet_tracker(), rng_state=rng_state)


def tracker_streams(tracker: Tracker) -> dict[str, list[int]]:
    """The tracker's own table: for each name, the index of its state in each device's generator."""
    streams: dict[str, list[int]] = internals(tracker).states_
    return streams


def tracker_seeds(tracker: Tracker) -> list[int]:
    """The seeds with which streams were added. The tracker refuses to use one twice."""
    return sorted(map(int, internals(tracker).seeds_))


def set_tracker_seeds(tracker: Tracker, seeds: Iterable[int]) -> None:
    internals(tracker).seeds_ = set(seeds)


def stream_kind(indices: list[int]) -> str:
    """The device kind of a tracker's stream. The tracker notes an index for each device, but not the kind."""
    current = places.kind_of(places.current_device())
    counts = places.device_counts()
    for kind in sorted(counts, key=lambda kind: kind != current):
        if counts[kind] == len(indices) and all(_has_state(kind, *pair) for pair in enumerate(indices)):
            return kind
    raise ValueError("a state of the tracker belongs to no visible device")


_probes: dict[tuple[str, int], list[int]] = {}


def _has_state(kind: str, device_id: int, index: int) -> bool:
    # Switching to an index that is not there ruins the generator, and only adding a state tells their number.
    probes = _probes.setdefault((kind, device_id), [])
    if not probes or probes[-1] < index:
        probes.append(add_state(default_generators(kind)[device_id]))
    return index < probes[-1] and index not in probes


def _from_fields(fields: tuple[Any, ...]) -> GeneratorState:
    if len(fields) == 3:
        raise ValueError(
            "it comes from an older Paddle, which leaves out the state of the generator's engine"
        )
    _, seed, offset, engine = fields
    return {"seed": seed, "offset": offset, "engine": bytes(engine).decode()}
