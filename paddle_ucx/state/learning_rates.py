"""All rates of an optimizer in a checkpoint. The run's changes come back, and the script's new ones count."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from paddle_ucx.backend import optimizers, rates, schedulers
from paddle_ucx.backend.protocols import LRScheduler, Optimizer
from paddle_ucx.errors import some_of
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.lr_scheduler import Moments, SavedSchedule, SchedulePlan, SchedulePlanner

_PLAIN = Moments(1.0, 1.0, 1.0)
_log = logging.getLogger("paddle_ucx")


class SavedRates(TypedDict, total=False):
    """The factors are each a list of `Moments`, and are left out if they have always been 1."""

    schedule: SavedSchedule
    parameters: dict[str, list[float]]  # by key
    groups: dict[str, list[float]]  # by number


class RatesPlan(NamedTuple):
    """The rates of an optimizer, or of a scheduler that none holds, after a resume."""

    owner: Optimizer | LRScheduler
    schedule: SchedulePlan
    parameters: dict[str, float]  # by generated name
    groups: dict[str, float]
    steps: int | None
    notes: list[str]

    def apply(self) -> None:
        owner = self.owner
        if optimizers.is_optimizer(owner):
            rates.note_start(owner)
            rates.history_of(owner).steps = self.steps
            rates.set_factors(owner, self.parameters, self.groups)
            if optimizers.scheduler_of(owner) is None and "last_lr" in self.schedule.fields:
                rates.set_constant(owner, self.schedule.fields["last_lr"])
        if (scheduler := scheduler_of(owner)) is not None:
            self.schedule.apply(scheduler)
        for note in filter(None, [self.schedule.note, *self.notes]):
            _log.warning("%s", note)

    def apply_progress(self) -> None:
        """Only move the scheduler to its step, while the script may still set up its rates."""
        if (scheduler := scheduler_of(self.owner)) is not None:
            state, fields = self.schedule.state, self.schedule.fields
            kept = {
                path: fields[path] for path in fields if schedulers.is_progress(path) or path in (state or ())
            }
            self.schedule._replace(fields=kept).apply(scheduler)


def scheduler_of(owner: Optimizer | LRScheduler) -> LRScheduler | None:
    if optimizers.is_optimizer(owner):
        return optimizers.scheduler_of(owner)
    return owner if schedulers.is_scheduler(owner) else None


def capture(owner: Optimizer | LRScheduler, keys: Mapping[str, str], with_state: bool = True) -> SavedRates:
    """`keys` has each parameter's by its generated name."""
    schedule, parameters, groups = _moments(owner)
    saved: SavedSchedule = {"now": schedule.now}
    if optimizers.is_optimizer(owner) and ((history := rates.history_of(owner)).built or history.started):
        saved |= {"built": schedule.built, "started": schedule.started, "steps": history.steps}
    if with_state and (scheduler := scheduler_of(owner)) is not None:
        saved["state"] = scheduler.state_dict()
    return {
        "schedule": saved,
        "parameters": {
            keys[name]: list(held) for name, held in parameters.items() if held != _PLAIN and name in keys
        },
        "groups": {number: list(held) for number, held in groups.items() if held != _PLAIN},
    }


def plan(
    owner: Optimizer | LRScheduler,
    keys: Mapping[str, str],
    saved: SavedRates,
    folder: Path,
    exactness: Exactness,
) -> RatesPlan:
    """Raises unless it can be applied. Nothing changes."""
    schedule, parameters, groups = _moments(owner)
    notes: list[str] = []

    def factors(
        live: Mapping[str, Moments], keys: Mapping[str, str], held: Mapping[str, list[float]], of: str
    ) -> dict[str, float]:
        old = {name: Moments(*held.get(keys[name], _PLAIN)) for name in live if name in keys}
        asked = {name: live[name].started for name in old if live[name].asks_for_other_than(old[name])}
        if asked:
            listed = some_of([keys[name] for name in asked])
            notes.append(f"This job has other learning rates for the {of} {listed}, which apply from now on.")
        return {name: moments.now for name, moments in old.items()} | asked

    is_known = "parameters" in saved
    return RatesPlan(
        owner,
        SchedulePlanner(scheduler_of(owner), schedule, saved["schedule"], folder, exactness).plan(),
        factors(parameters, keys, saved["parameters"], "parameters") if is_known else {},
        factors(groups, {number: number for number in groups}, saved["groups"], "groups") if is_known else {},
        saved["schedule"].get("steps"),
        notes,
    )


def _moments(owner: Optimizer | LRScheduler) -> tuple[Moments, dict[str, Moments], dict[str, Moments]]:
    """Of the schedule's fields, and of each parameter's and each group's factor."""
    if not optimizers.is_optimizer(owner):
        assert schedulers.is_scheduler(owner)
        return Moments(*[schedulers.fields_of(owner, {})] * 3), {}, {}
    history, now = rates.history_of(owner), rates.current(owner)
    started = history.started or now
    schedule, parameters, groups = map(Moments, history.built or started, started, now)

    def each(tables: Moments) -> dict[str, Moments]:
        # A parameter may have joined later.
        first = tables.now | tables.started
        return {
            name: Moments(tables.built.get(name, first[name]), first[name], rate)
            for name, rate in tables.now.items()
        }

    return schedule, each(parameters), each(groups)
