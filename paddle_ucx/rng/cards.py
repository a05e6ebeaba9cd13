"""Paddle's own streams: one default on each card, and one more on each for every name in a tracker."""

from collections.abc import Sequence
from typing import Any

from paddle_ucx.backend import generators, places
from paddle_ucx.backend.generators import Tracker
from paddle_ucx.errors import RngError, some_of
from paddle_ucx.rng.seeds import Seeds
from paddle_ucx.rng.state import RESEED


def _get_cards(kind: str, indices: Sequence[int]) -> dict[str, Any]:
    cards = []
    for generator, index in zip(generators.default_generators(kind), indices, strict=True):
        with generators.switched_to(generator, index):
            cards.append(generators.get_state(generator))
    return {"kind": kind, "own_card": places.own_card(kind), "cards": cards}


def _set_cards(state: dict[str, Any], indices: Sequence[int], same_process: bool) -> None:
    """The rank's stream follows it to its present card, whose old stream takes its place."""
    kind, saved = state["kind"], dict(enumerate(state["cards"]))
    if not same_process:
        then, now = state["own_card"], places.own_card(kind)
        if now in saved:
            saved[then], saved[now] = saved[now], saved[then]
        else:
            saved[now] = saved.pop(then)
    for card, (generator, index) in enumerate(zip(generators.default_generators(kind), indices, strict=True)):
        if card in saved:
            with generators.switched_to(generator, index):
                generators.set_state(generator, saved[card])


def _seed_cards(kind: str, indices: Sequence[int], seed: int) -> None:
    _set_cards({"kind": kind, "cards": [generators.seeded_state(seed)] * len(indices)}, indices, True)


class TrackerProvider:
    """The named streams that tensor-parallel layers switch to."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def get(self) -> Any:
        names = self._tracker.states_.items()
        return {
            "seeds": sorted(map(int, self._tracker.seeds_)),
            "names": {name: _get_cards(generators.tracker_kind(indices), indices) for name, indices in names},
        }

    def set(self, state: Any, same_process: bool) -> None:
        present = self._tracker.states_
        unsaved = [name for name in present if name not in state["names"]]
        if unsaved and not same_process:
            raise RngError("tracker", f"the saved state lacks its streams {some_of(unsaved)}", RESEED)
        for name in unsaved:
            del present[name]
        for name, saved in state["names"].items():
            kind = saved["kind"]
            if kind not in places.card_counts() or (
                name in present and generators.tracker_kind(present[name]) != kind and not same_process
            ):
                raise RngError("tracker", f"its stream {name!r} was on another device kind, {kind}", RESEED)
            if name not in present or generators.tracker_kind(present[name]) != kind:
                present[name] = list(map(generators.add_state, generators.default_generators(kind)))
            _set_cards(saved, present[name], same_process)
        if state["seeds"] is not None:
            self._tracker.seeds_ = set(state["seeds"])

    def seed(self, seeds: Seeds) -> None:
        for name, indices in self._tracker.states_.items():
            # PaddleNLP's "global_seed" serves activations that a tensor-parallel group holds in common.
            number = seeds.number(name, per_rank="global" not in name)
            _seed_cards(generators.tracker_kind(indices), indices, number)

    def indices_on(self, kind: str) -> list[list[int]]:
        return [one for one in self._tracker.states_.values() if generators.tracker_kind(one) == kind]


class CardsProvider:
    """The default streams of one device kind."""

    def __init__(self, kind: str, trackers: list[TrackerProvider]) -> None:
        self._kind, self._trackers = kind, trackers

    def get(self) -> Any:
        return _get_cards(self._kind, self._indices())

    def set(self, state: Any, same_process: bool) -> None:
        _set_cards(state, self._indices(), same_process)

    def seed(self, seeds: Seeds) -> None:
        _seed_cards(self._kind, self._indices(), seeds.number())

    def _indices(self) -> list[int]:
        in_use = [generator.get_state_index() for generator in generators.default_generators(self._kind)]
        # Inside `with tracker.rng_state()`, the default stream is the one that was left: the first.
        inside_tracker = any(in_use in tracker.indices_on(self._kind) for tracker in self._trackers)
        return [0] * len(in_use) if inside_tracker else in_use
