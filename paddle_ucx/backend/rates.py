"""An optimizer's learning rates: as they are now, and as its script asked for them.

A resume must tell a rate that the run has changed, which comes back, from one that the user has, which stays.
Paddle keeps only the present ones, so they are noted when an optimizer is built and at its first step.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend import gradients, master_weights, optimizers, schedulers, tensors
from paddle_ucx.backend.protocols import LRScheduler, Optimizer, Tensor, internals
from paddle_ucx.backend.schedulers import CLASS, Fields, Fingerprints

CONSTANT = "a constant rate"  # in place of a scheduler's class

_RATE = "learning_rate"


class Rates(NamedTuple):
    """All rates of an optimizer at one moment. Those of parameters and groups multiply the schedule's."""

    schedule: Fields
    parameters: dict[str, float]  # by generated name
    groups: dict[str, float]  # by number, and a group's other options as `<number>.<option>`
    trainable: dict[str, float]  # 1, or 0 for a parameter that is frozen


@dataclass
class History:
    """The past of an optimizer or a scheduler. None stands for a moment that was not seen, or is to come."""

    built: Rates | None = None
    started: Rates | None = None  # at its first step or resume, after any changes by the script's setup
    steps: int | None = None
    fingerprints: Fingerprints = field(default_factory=dict)
    parameters: list[Tensor] = field(default_factory=list)
    were_trainable: list[bool] = field(default_factory=list)  # at the last step
    lacks_flags: bool = False  # whether `started.trainable` has gaps for the next step to fill


# A scheduler's history is kept outside of it, since many take their attributes for their state dict.
_scheduler_histories: dict[int, History] = {}
_unseen_schedulers = weakref.WeakValueDictionary[int, LRScheduler]()  # until any optimizer's next step


def watch() -> None:
    for kind in paddle.optimizer.Optimizer, paddle.optimizer.AdamW:  # which does not call its base's
        patching.wrap(kind, __init__=_note_built)
    patching.wrap(paddle.optimizer.Optimizer, _create_optimization_pass=_note_step)
    patching.replace(paddle.optimizer.lr.LRScheduler, __new__=staticmethod(_new_scheduler))


def history_of(owner: Optimizer | LRScheduler) -> History:
    if schedulers.is_scheduler(owner):
        if id(owner) not in _scheduler_histories:
            weakref.finalize(owner, _scheduler_histories.pop, id(owner))
        return _scheduler_histories.setdefault(id(owner), History())
    fields = vars(optimizers.unwrapped(owner))
    history: History = fields.get("_ucx_history") or fields.setdefault("_ucx_history", History())
    return history


def note_start(owner: Optimizer | LRScheduler, ends_setup: bool = False) -> None:
    """With `ends_setup`, every job gets here after its setup. A resume may come before some of a script's."""
    if (history := history_of(owner)).started is None:
        history.started = started = current(owner)
        if schedulers.is_scheduler(owner):
            history.built = started
        elif ends_setup and history.built:
            history.built = started._replace(schedule=history.built.schedule)


def leave_to_script(optimizer: Optimizer, names: Iterable[str]) -> None:
    """A script may freeze or unfreeze these after its resume, so their start is noted at the next step."""
    history = history_of(optimizer)
    assert history.started
    for name in names:
        history.started.trainable.pop(name, None)
        history.lacks_flags = True


def current(owner: Optimizer | LRScheduler) -> Rates:
    if not optimizers.is_optimizer(owner):
        assert schedulers.is_scheduler(owner)
        return Rates(schedulers.fields_of(owner, history_of(owner).fingerprints), {}, {}, {})
    inner = optimizers.unwrapped(owner)
    if (scheduler := optimizers.scheduler_of(owner)) is not None:
        schedule = schedulers.fields_of(scheduler, history_of(owner).fingerprints)
    else:
        rate = internals(inner).learning_rate if optimizers.is_lbfgs(inner) else inner.get_lr()
        schedule = {CLASS: CONSTANT, "last_lr": rate, "base_lr": rate}
    parameters, groups = _tables(owner)
    options = {
        f"{number}.{option}": value
        for number, group in groups.items()
        for option, value in group.items()
        if option != _RATE and isinstance(value, float)
    }
    # One that has been frozen since the last step may be so only for now, as a GAN's critic is.
    history = history_of(owner)
    stepped = set(map(id, compress(history.parameters, history.were_trainable)))
    trainable = {
        name: 0.0 if held.stop_gradient else 1.0
        for name, held in _with_memory(owner).items()
        if not (held.stop_gradient and id(held) in stepped)
    }
    return Rates(schedule, _read(parameters), _read(groups) | options, trainable)


def set_constant(optimizer: Optimizer, rate: float) -> None:
    inner = optimizers.unwrapped(optimizer)
    if optimizers.is_lbfgs(inner):
        internals(inner).learning_rate = rate
    else:
        inner.set_lr(float(rate))


def set_factors(optimizer: Optimizer, rates: Rates) -> None:
    """All but the schedule."""
    parameters, groups = _tables(optimizer)
    entries = [(parameters[name], _RATE, factor) for name, factor in rates.parameters.items()]
    for name, value in rates.groups.items():
        number, _, option = name.partition(".")
        entries.append((groups[number], option or _RATE, value))
    for table, option, value in entries:
        if table.get(option, 1.0) != value:
            table[option] = value
    for name, parameter in _with_memory(optimizer).items():
        if name in rates.trainable and parameter.stop_gradient == bool(rates.trainable[name]):
            parameter.stop_gradient = not rates.trainable[name]


@contextmanager
def kept(optimizer: Optimizer) -> Iterator[None]:
    """After the block its rates are as before."""
    before = current(optimizer)
    try:
        yield
    finally:
        set_factors(optimizer, before)
        if (scheduler := optimizers.scheduler_of(optimizer)) is None:
            set_constant(optimizer, before.schedule["last_lr"])
        else:
            schedulers.set_fields(scheduler, before.schedule)


def _with_memory(optimizer: Optimizer) -> dict[str, Tensor]:
    """A shard that sharding stage 3 has freed looks frozen."""
    held = optimizers.all_parameters(optimizer).items()
    return {name: parameter for name, parameter in held if tensors.has_memory(parameter)}


def _tables(optimizer: Optimizer) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
    """The dicts in which Paddle keeps the rates of the parameters, and of the groups."""
    held = optimizers.all_parameters(optimizer).items()
    groups = getattr(optimizers.unwrapped(optimizer), "_param_groups", None) or ()
    return (
        {name: table for name, tensor in held if (table := getattr(tensor, "optimize_attr", None))},
        {str(number): group for number, group in enumerate(groups) if isinstance(group, dict)},
    )


def _read(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    return {name: rate for name, table in tables.items() if isinstance(rate := table.get(_RATE, 1.0), Real)}  # type: ignore[misc]


def _note_built(build: Any, /, *arguments: Any, **named: Any) -> None:
    build(*arguments, **named)
    # Every optimizer of the process comes here, also one that is never saved. A wrapper has no rates.
    with suppress(Exception):
        if paddle.in_dynamic_mode() and optimizers.unwrapped(build.__self__) is build.__self__:
            master_weights.note_built(build.__self__)
            history = history_of(build.__self__)
            history.built, history.steps = current(build.__self__), 0


@wraps(paddle.optimizer.lr.LRScheduler.__init__, assigned=())  # for those who ask a class for its signature
def _new_scheduler(kind: type[LRScheduler], /, *arguments: object, **named: object) -> LRScheduler:
    scheduler = object.__new__(kind)
    _unseen_schedulers[id(scheduler)] = scheduler
    return scheduler


def _note_step(update: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
    optimizer = internals(update).__self__
    if optimizers.unwrapped(optimizer) is optimizer and paddle.in_dynamic_mode():
        gradients.note_step(optimizer)
        history = history_of(optimizer)
        group = arguments[1] if len(arguments) > 1 else named.get("param_group_idx")
        if history.steps is not None and not group:
            history.steps += 1
        if not group:
            history.parameters = history.parameters or list(optimizers.all_parameters(optimizer).values())
            history.were_trainable = [not parameter.stop_gradient for parameter in history.parameters]
        if history.lacks_flags and (started := history.started):
            started.trainable.update(current(optimizer).trainable | started.trainable)
            history.lacks_flags = False
        owners: list[Any] = [optimizer, *_unseen_schedulers.values()]
        for owner in owners:
            with suppress(Exception):
                note_start(owner)
        _unseen_schedulers.clear()
    return update(*arguments, **named)
