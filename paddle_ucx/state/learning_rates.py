"""All rates of an optimizer in a checkpoint. The run's changes come back, and the script's new ones count."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from paddle_ucx.backend import optimizers, rates, schedulers
from paddle_ucx.backend.protocols import LRScheduler, Optimizer
from paddle_ucx.backend.rates import Rates
from paddle_ucx.errors import some_of
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.lr_scheduler import Moments, SavedSchedule, SchedulePlan, SchedulePlanner

_PLAIN = Moments(1.0, 1.0, 1.0)
_log = logging.getLogger("paddle_ucx")


class SavedRates(TypedDict, total=False):
    """The factors are each a list of `Moments`, and are left out if they have always been 1."""

    schedule: SavedSchedule
    parameters: dict[str, list[float]]  # by key
    groups: dict[str, list[float]]  # as in `Rates`. Their other options are never left out.
    trainable: dict[str, list[float]]  # by key


class RatesPlan(NamedTuple):
    """The rates of an optimizer, or of a scheduler that none holds, after a resume."""

    owner: Optimizer | LRScheduler
    schedule: SchedulePlan
    factors: Rates  # without its schedule
    steps: int | None
    saved_rate: float | None  # if it had moved, or is now changed
    notes: list[str]
    left_to_script: list[str]  # parameters that this job's setup freezes or trains, unlike the saved one's

    def apply_progress(self) -> None:
        """Only move the scheduler to its step, while the script may still set up its rates."""
        if (scheduler := scheduler_of(self.owner)) is not None:
            state, fields = self.schedule.state, self.schedule.fields
            kept = {
                path: fields[path] for path in fields if schedulers.is_progress(path) or path in (state or ())
            }
            self.schedule._replace(fields=kept).apply(scheduler)


def apply(plans: Sequence[RatesPlan]) -> None:
    # A loop may copy a scheduler's rate into an optimizer after each step, too late for the first one.
    followed: dict[float | None, float] = {
        plan.saved_rate: plan.schedule.fields["last_lr"]
        for plan in plans
        if schedulers.is_scheduler(plan.owner) and plan.schedule.note and plan.saved_rate is not None
    }
    for owner, schedule, factors, steps, saved_rate, notes, left_to_script in plans:
        rates.note_start(owner)
        if optimizers.is_optimizer(owner):
            rates.history_of(owner).steps = steps
            rates.leave_to_script(owner, left_to_script)
            rates.set_factors(owner, factors)
            if optimizers.scheduler_of(owner) is None and "last_lr" in schedule.fields:
                rate: float = schedule.fields["last_lr"]
                rates.set_constant(owner, followed.get(saved_rate, rate))
        if (scheduler := scheduler_of(owner)) is not None:
            schedule.apply(scheduler)
        for note in filter(None, [schedule.note, *notes]):
            _log.warning("%s", note)


def scheduler_of(owner: Optimizer | LRScheduler) -> LRScheduler | None:
    if optimizers.is_optimizer(owner):
        return optimizers.scheduler_of(owner)
    return owner if schedulers.is_scheduler(owner) else None


def capture(owner: Optimizer | LRScheduler, keys: Mapping[str, str], with_state: bool = True) -> SavedRates:
    """`keys` has each parameter's by its generated name."""
    (schedule, parameters, groups, trainable), history = _moments(owner), rates.history_of(owner)
    saved: SavedSchedule = {"now": schedule.now}
    if history.built or history.started:
        saved |= {"built": schedule.built, "started": schedule.started, "steps": history.steps}
    if with_state and (scheduler := scheduler_of(owner)) is not None:
        saved["state"] = scheduler.state_dict()

    def by_key(table: Mapping[str, Moments]) -> dict[str, list[float]]:
        return {keys[name]: list(held) for name, held in table.items() if held != _PLAIN and name in keys}

    return {
        "schedule": saved,
        "parameters": by_key(parameters),
        "groups": {name: list(held) for name, held in groups.items() if held != _PLAIN or "." in name},
        "trainable": by_key(trainable),
    }


def plan(
    owner: Optimizer | LRScheduler,
    keys: Mapping[str, str],
    saved: SavedRates,
    folder: Path,
    exactness: Exactness,
) -> RatesPlan:
    """Raises unless it can be applied. Nothing changes."""
    schedule, parameters, groups, trainable = _moments(owner)
    notes: list[str] = []

    def factors(
        live: Mapping[str, Moments],
        keys: Mapping[str, str],
        held: Mapping[str, list[float]] | None,
        what: str,
    ) -> dict[str, float]:
        if held is None:
            return {}
        old = {name: Moments(*held.get(keys[name], _PLAIN)) for name in live if name in keys}
        asked = {
            name: live[name].rate_after(old[name])
            for name in old
            if live[name].asks_for_other_than(old[name])
        }
        if asked:
            notes.append(
                f"This job has changed {what} {some_of([keys[name] for name in asked])}, from now on."
            )
        return {name: moments.now for name, moments in old.items()} | asked

    known = {name: name for name in groups if "." not in name or name in saved.get("groups", ())}
    flags, left = _trainable_flags(trainable, keys, saved.get("trainable", {}))
    if left:
        listed = some_of([keys[name] for name in left])
        notes.append(f"Whether this job trains {listed} is not as at the save. That is left to the script.")
    planned = SchedulePlanner(scheduler_of(owner), schedule, saved["schedule"], folder, exactness).plan()
    first = saved["schedule"].get("started", {}).get("last_lr")
    last = saved["schedule"].get("now", {}).get("last_lr")
    return RatesPlan(
        owner,
        planned,
        Rates(
            {},
            factors(parameters, keys, saved.get("parameters"), "the learning rates of"),
            factors(groups, known, saved.get("groups"), "the options of the groups"),
            flags,
        ),
        saved["schedule"].get("steps"),
        last if first != last or planned.note else None,
        notes,
        left,
    )


def _trainable_flags(
    live: Mapping[str, Moments], keys: Mapping[str, str], saved: Mapping[str, list[float]]
) -> tuple[dict[str, float], list[str]]:
    """The flags after the resume, and the parameters for which those are not the saved ones."""
    noted = {name: Moments(*saved[keys[name]]) for name in live if keys.get(name) in saved}
    # Unlike a rate, a freeze before the first step never comes back: it would stop training in silence.
    flags = {name: live[name].started if old.now == old.started else old.now for name, old in noted.items()}
    return flags, [name for name, old in noted.items() if flags[name] != old.now]


def _moments(
    owner: Optimizer | LRScheduler,
) -> tuple[Moments, dict[str, Moments], dict[str, Moments], dict[str, Moments]]:
    """Of the schedule's fields, and of each entry in the other tables of `Rates`."""
    history, now = rates.history_of(owner), rates.current(owner)
    started = history.started or now
    schedule, parameters, groups, trainable = map(Moments, history.built or started, started, now)

    def each(tables: Moments) -> dict[str, Moments]:
        # A parameter may have joined later.
        first = tables.now | tables.started
        return {
            name: Moments(tables.built.get(name, first[name]), first[name], rate)
            for name, rate in tables.now.items()
        }

    return schedule, each(parameters), each(groups), each(trainable)
