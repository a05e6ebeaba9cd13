"""The generators as a data pipeline uses them: set back to replay it, and seeded in its workers."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from paddle_ucx import records
from paddle_ucx.backend import generators, places
from paddle_ucx.rng import providers
from paddle_ucx.rng.cards import CardsProvider, TrackerProvider
from paddle_ucx.rng.providers import Provider
from paddle_ucx.rng.seeds import Seeds

Result = TypeVar("Result")
States = dict[str, Any]


class Streams:
    """All that `capture` covers, and the pipeline's `own` generators."""

    def __init__(self, own: Mapping[str, object]) -> None:
        self._own = {f"own/{name}": providers.provider_for(name, one) for name, one in own.items()}
        self._all = providers.table() | self._own
        # Cards and trackers cost too much to read for every batch, and workers must not touch them.
        self._host = {
            name: one
            for name, one in self._all.items()
            if not isinstance(one, CardsProvider | TrackerProvider)
        }
        self._host["paddle"] = providers.provider_for("paddle", generators.default_generators(places.HOST)[0])

    def get(self) -> States:
        return _get(self._all)

    def get_own(self) -> States:
        return _get(self._own)

    def set(self, states: States, same_process: bool = False) -> None:
        for name, provider in self._all.items():
            # A kind of card that only the saving host had drew nothing.
            if name in states:
                provider.set(states[name], same_process)

    def seed_host(self, label: str) -> None:
        for name, provider in self._host.items():
            provider.seed(Seeds(f"{label}/{name}", 0, 0))

    def branch(self) -> "Branch":
        return Branch(self._host)


class Branch:
    """Draws that go on from where they left off, whatever the training step drew in between.

    That is what lets them be replayed without the training. A generator from which only one side draws
    gives the numbers that it would give anyway.
    """

    def __init__(self, table: Mapping[str, Provider]) -> None:
        self._table, self._states = table, _get(table)

    def run(self, draw: Callable[[], Result]) -> Result:
        parted = {name: state for name, state in _get(self._table).items() if state != self._states[name]}
        for name in parted:
            self._table[name].set(self._states[name], True)
        try:
            return draw()
        finally:
            before, self._states = self._states, _get(self._table)
            for name, state in parted.items():
                if self._states[name] == before[name]:
                    self._table[name].set(state, True)
                else:
                    # Both sides draw from it. Left alone, one would get the other's numbers again.
                    self._table[name].seed(Seeds(records.checksum([state, self._states[name]]), 0, 0))


def _get(table: Mapping[str, Provider]) -> States:
    return {name: provider.get() for name, provider in table.items()}
