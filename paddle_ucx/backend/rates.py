"""An optimizer's learning rates: as they are now, and as its script asked for them.

A resume must tell a rate that the run has changed, which comes back, from one that the user has, which stays.
Paddle keeps only the present ones, so they are noted when an optimizer is built and at its first step.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend import gradients, optimizers, schedulers
from paddle_ucx.backend.protocols import Optimizer, internals
from paddle_ucx.backend.schedulers import CLASS, Fields, Fingerprints

CONSTANT = "a constant rate"  # in place of a scheduler's class

_RATE = "learning_rate"


class Rates(NamedTuple):
    """All rates of an optimizer at one moment. Those of parameters and groups multiply the schedule's."""

    schedule: Fields
    parameters: dict[str, float]  # by generated name
    groups: dict[str, float]  # by number


@dataclass
class History:
    """What is known of an optimizer's past. None stands for a moment that was not seen, or is to come."""

    built: Rates | None = None
    started: Rates | None = None  # at its first step or resume, after any changes by the script's setup
    steps: int | None = None
    fingerprints: Fingerprints = field(default_factory=dict)


def watch() -> None:
    for kind in paddle.optimizer.Optimizer, paddle.optimizer.AdamW:  # which does not call its base's
        patching.wrap(kind, __init__=_note_built)
    patching.wrap(paddle.optimizer.Optimizer, _create_optimization_pass=_note_step)


def history_of(optimizer: Optimizer) -> History:
    fields = vars(optimizers.unwrapped(optimizer))
    history: History = fields.get("_ucx_history") or fields.setdefault("_ucx_history", History())
    return history


def note_start(optimizer: Optimizer) -> None:
    if (history := history_of(optimizer)).started is None:
        history.started = current(optimizer)


def current(optimizer: Optimizer) -> Rates:
    inner = optimizers.unwrapped(optimizer)
    if (scheduler := optimizers.scheduler_of(optimizer)) is not None:
        schedule = schedulers.fields_of(scheduler, history_of(optimizer).fingerprints)
    else:
        rate = internals(inner).learning_rate if optimizers.is_lbfgs(inner) else inner.get_lr()
        schedule = {CLASS: CONSTANT, "last_lr": rate, "base_lr": rate}
    parameters, groups = _tables(optimizer)
    return Rates(schedule, _read(parameters), _read(groups))


def set_constant(optimizer: Optimizer, rate: float) -> None:
    inner = optimizers.unwrapped(optimizer)
    if optimizers.is_lbfgs(inner):
        internals(inner).learning_rate = rate
    else:
        inner.set_lr(float(rate))


def set_factors(optimizer: Optimizer, parameters: Mapping[str, float], groups: Mapping[str, float]) -> None:
    for tables, factors in zip(_tables(optimizer), (parameters, groups), strict=True):
        for name, factor in factors.items():
            if tables[name].get(_RATE, 1.0) != factor:
                tables[name][_RATE] = factor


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
            history = history_of(build.__self__)
            history.built, history.steps = current(build.__self__), 0


def _note_step(update: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
    optimizer = internals(update).__self__
    if optimizers.unwrapped(optimizer) is optimizer and paddle.in_dynamic_mode():
        gradients.note_step(optimizer)
        history = history_of(optimizer)
        group = arguments[1] if len(arguments) > 1 else named.get("param_group_idx")
        if history.steps is not None and not group:
            history.steps += 1
        if history.started is None:
            with suppress(Exception):
                note_start(optimizer)
    return update(*arguments, **named)
