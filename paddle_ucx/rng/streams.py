"""The generators as data loading uses them: restored to read batches again, and seeded in workers."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from paddle_ucx._util.jsontext import Json, checksum
from paddle_ucx.backend import generators, places
from paddle_ucx.rng import providers
from paddle_ucx.rng.devices import DeviceProvider, TrackerProvider
from paddle_ucx.rng.providers import Provider
from paddle_ucx.rng.seeds import Seeds

Result = TypeVar("Result")
RngStates = Mapping[str, Json]  # by the name of each generator's provider


class DataRng:
    """All generators that `capture` covers, and those `held` by a dataset, a sampler or a collator."""

    def __init__(self, held: Mapping[str, object], only_held: bool = False) -> None:
        self._held = {f"own/{path}": providers.provider_for(path, held[path]) for path in held}
        self._all = ({} if only_held else providers.table()) | self._held
        # Devices and trackers cost too much to read for every batch, and workers must not touch them.
        self._host = {
            name: provider
            for name, provider in self._all.items()
            if not isinstance(provider, DeviceProvider | TrackerProvider)
        }
        self._host["paddle"] = providers.provider_for("paddle", generators.default_generators(places.HOST)[0])

    def get(self) -> RngStates:
        return states_of(self._all)

    def get_held(self) -> RngStates:
        return states_of(self._held)

    def get_own(self) -> RngStates:
        """Of the user's own generators: the held ones, and the registered ones on the host."""
        registered = providers.registered_host_generators()
        return states_of({name: self._all[name] for name in (*self._held, *registered) if name in self._all})

    def set(self, states: RngStates) -> None:
        """States without a generator here are ignored, such as those of a kind of device that is gone."""
        for name, provider in self._all.items():
            if name in states:
                provider.set(states[name], False)

    def get_host(self) -> RngStates:
        return states_of(self._host)

    def set_host(self, states: RngStates) -> None:
        set_states(self._host, states)

    def seed_host(self, label: str) -> None:
        for name, provider in self._host.items():
            provider.seed(Seeds(f"{label}/{name}", 0, 0))

    def branch(self) -> "RngBranch":
        return RngBranch(self._host)


class RngBranch:
    """A separate state of the host's generators for data loading, which the training step does not advance.

    So the data can be replayed without training. A generator that only the data, or only the step, draws from
    gives the same numbers as without a branch.
    """

    def __init__(self, table: Mapping[str, Provider]) -> None:
        self._table, self._states = table, states_of(table)

    def run(self, draw: Callable[[], Result]) -> Result:
        moved = {name: state for name, state in states_of(self._table).items() if state != self._states[name]}
        for name in moved:
            self._table[name].set(self._states[name], True)
        try:
            return draw()
        finally:
            before, self._states = self._states, states_of(self._table)
            for name, step_state in moved.items():
                if self._states[name] == before[name]:
                    self._table[name].set(step_state, True)
                else:
                    # Both draw from it. Without a new seed, the step would get the branch's numbers again.
                    self._table[name].seed(Seeds(checksum([step_state, self._states[name]]), 0, 0))


def states_of(table: Mapping[str, Provider]) -> dict[str, Json]:
    return {name: provider.get() for name, provider in table.items()}


def set_states(table: Mapping[str, Provider], states: Mapping[str, object]) -> None:
    for name in table.keys() & states.keys():
        table[name].set(states[name], True)
