"""Paddle's streams: a default one on each device, and one more on each for every name in a tracker."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from paddle_ucx.backend import generators, places
from paddle_ucx.backend.generators import GeneratorState, Tracker
from paddle_ucx.errors import RngError, some_of
from paddle_ucx.rng.seeds import Seeds
from paddle_ucx.rng.state import RESEED


class StoredStream(TypedDict):
    """A `DeviceStream`, with the field names of the RNG file."""

    kind: str
    own_card: int
    cards: list[GeneratorState]


class StoredTracker(TypedDict):
    """A tracker's state in the RNG file."""

    seeds: list[int] | None  # None if it comes from a trainer's file
    names: dict[str, StoredStream]


class DeviceStream(NamedTuple):
    """The state of one stream, on each visible device of a kind."""

    kind: str
    local_device_id: int  # the device that the rank was using
    states: list[GeneratorState]

    @classmethod
    def parse(cls, stored: StoredStream) -> "DeviceStream":
        return cls(stored["kind"], stored["own_card"], stored["cards"])

    def stored(self) -> StoredStream:
        return {"kind": self.kind, "own_card": self.local_device_id, "cards": self.states}


class TrackerProvider:
    """The provider of a tracker's named streams, which tensor-parallel layers switch to."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def get(self) -> StoredTracker:
        streams = generators.tracker_streams(self._tracker).items()
        return {
            "seeds": generators.tracker_seeds(self._tracker),
            "names": {name: _get(generators.stream_kind(indices), indices) for name, indices in streams},
        }

    def set(self, state: StoredTracker, same_process: bool) -> None:
        streams = generators.tracker_streams(self._tracker)
        unsaved = [name for name in streams if name not in state["names"]]
        if unsaved and not same_process:
            raise RngError("tracker", f"the saved state lacks its streams {some_of(unsaved)}", RESEED)
        for name in unsaved:
            del streams[name]
        for name, stored in state["names"].items():
            saved = DeviceStream.parse(stored)
            kind = generators.stream_kind(streams[name]) if name in streams else None
            if saved.kind not in places.device_counts() or (
                kind not in (None, saved.kind) and not same_process
            ):
                cause = f"its stream {name!r} was on another device kind, {saved.kind}"
                raise RngError("tracker", cause, RESEED)
            if kind != saved.kind:
                streams[name] = list(map(generators.add_state, generators.default_generators(saved.kind)))
            _set(saved, streams[name], same_process)
        if state["seeds"] is not None:
            generators.set_tracker_seeds(self._tracker, state["seeds"])

    def seed(self, seeds: Seeds) -> None:
        for name, indices in generators.tracker_streams(self._tracker).items():
            # PaddleNLP's "global_seed" serves activations that are equal within a tensor-parallel group.
            _seed(generators.stream_kind(indices), indices, seeds.number(name, per_rank="global" not in name))

    def has_stream(self, kind: str, indices: list[int]) -> bool:
        streams = generators.tracker_streams(self._tracker).values()
        return indices in streams and generators.stream_kind(indices) == kind


class DeviceProvider:
    """The provider of the default stream of one device kind."""

    def __init__(self, kind: str, trackers: list[TrackerProvider]) -> None:
        self._kind, self._trackers = kind, trackers

    def get(self) -> StoredStream:
        return _get(self._kind, self._indices())

    def set(self, state: StoredStream, same_process: bool) -> None:
        _set(DeviceStream.parse(state), self._indices(), same_process)

    def seed(self, seeds: Seeds) -> None:
        _seed(self._kind, self._indices(), seeds.number())

    def _indices(self) -> list[int]:
        in_use = [generator.get_state_index() for generator in generators.default_generators(self._kind)]
        # Inside `with tracker.rng_state()` a tracker's stream is in use, and the default one is the first.
        inside_tracker = any(tracker.has_stream(self._kind, in_use) for tracker in self._trackers)
        return [0] * len(in_use) if inside_tracker else in_use


def _get(kind: str, indices: Sequence[int]) -> StoredStream:
    states = []
    for generator, index in zip(generators.default_generators(kind), indices, strict=True):
        with generators.switched_to(generator, index):
            states.append(generators.get_state(generator))
    return DeviceStream(kind, places.local_device_id(kind), states).stored()


def _set(saved: DeviceStream, indices: Sequence[int], same_process: bool) -> None:
    """In a new process the rank may have another device. The states of the old and the new one then swap."""
    states = dict(enumerate(saved.states))
    if not same_process:
        old, new = saved.local_device_id, places.local_device_id(saved.kind)
        if new in states:
            states[old], states[new] = states[new], states[old]
        else:
            states[new] = states.pop(old)
    devices = zip(generators.default_generators(saved.kind), indices, strict=True)
    for device_id, (generator, index) in enumerate(devices):
        if device_id in states:
            with generators.switched_to(generator, index):
                generators.set_state(generator, states[device_id])


def _seed(kind: str, indices: Sequence[int], seed: int) -> None:
    _set(DeviceStream(kind, 0, [generators.seeded_state(seed)] * len(indices)), indices, same_process=True)
