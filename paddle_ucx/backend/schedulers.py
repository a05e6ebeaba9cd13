"""An LR scheduler as a flat table of its fields, with those of the schedulers inside it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from inspect import Parameter, signature
from numbers import Number
from typing import Any, TypeGuard

import numpy as np
import paddle
from paddle.optimizer import lr

from paddle_ucx._util.fingerprints import fingerprint
from paddle_ucx.backend.protocols import LRScheduler, internals

# By path, such as "learning_rate.T_max". A function, a long table or an object has only its fingerprint.
Fields = dict[str, Any]
# By path, each function or table with the fingerprint that it had when it was first seen.
Fingerprints = dict[str, tuple[object, str]]

CLASS, FUNCTION, TABLE, OPTIONS = "__class__", "()", "[]", "{}"  # the ends of such paths
DIGESTS = FUNCTION, TABLE, OPTIONS

# What a step changes in Paddle's schedulers.
_PROGRESS = {"last_epoch", "last_lr", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"}
_IGNORED = {"keys", "verbose", "_var_name", "set_state_dict"}
_UNDECLARED = "T_cur", "T_i"  # of CosineAnnealingWarmRestarts
_MAX_MEMBERS = 1000


def is_scheduler(value: object) -> TypeGuard[LRScheduler]:
    return isinstance(value, lr.LRScheduler)


def is_progress(path: str) -> bool:
    return path.rpartition(".")[2] in _PROGRESS


def without_mark(path: str) -> str:
    return path[:-2] if path.endswith(DIGESTS) else path


def is_paddles(scheduler: LRScheduler) -> bool:
    """Whether all that it does is known, since it and those inside it are of Paddle's own classes."""
    return all(type(inner).__module__ == lr.__name__ for _, inner in _nested(scheduler))


def nested(scheduler: LRScheduler) -> list[LRScheduler]:
    """It, and those inside it."""
    return [inner for _, inner in _nested(scheduler)]


def undeclared_state(scheduler: LRScheduler) -> list[dict[str, float]]:
    """For each nested scheduler, what it changes at each step and leaves out of its state_dict."""
    return [
        {name: held[name] for name in _UNDECLARED if name in held} for held in map(vars, nested(scheduler))
    ]


def set_undeclared_state(scheduler: LRScheduler, states: Sequence[Mapping[str, float]]) -> None:
    for fields, state in zip(map(vars, nested(scheduler)), states, strict=False):
        fields.update({name: value for name, value in state.items() if name in fields})


def fields_of(scheduler: LRScheduler, known: Fingerprints) -> Fields:
    """`known` gains the new fingerprints. A closure's variables may change while it stays the same."""
    fields: Fields = {}
    for prefix, inner in _nested(scheduler):
        fields[prefix + CLASS] = type(inner).__name__
        if type(inner).__module__ != lr.__name__:
            if (path := f"{prefix}get_lr{OPTIONS}") not in known:
                known[path] = None, fingerprint(internals(type(inner)).get_lr)
            fields[path] = known[path][1]
        for name, value in vars(inner).items():
            path = prefix + name
            if name in _IGNORED or _schedulers_in(name, value):
                continue
            if _is_plain(value) or (name in _PROGRESS and isinstance(value, paddle.Tensor | np.ndarray)):
                fields[path] = value if isinstance(value, paddle.Tensor) else copy(value)
            elif callable(value) or isinstance(value, list | tuple | np.ndarray):
                if path not in known or known[path][0] is not value:
                    known[path] = value, fingerprint(value)
                fields[path + (FUNCTION if callable(value) else TABLE)] = known[path][1]
            else:
                # Only as it was first seen: it may also hold progress, which a resume replaces.
                if path + OPTIONS not in known:
                    known[path + OPTIONS] = None, _fingerprint_of_options(value, inner)
                fields[path + OPTIONS] = known[path + OPTIONS][1]
    return fields


def attributes_at(scheduler: LRScheduler, paths: Collection[str]) -> dict[str, Any]:
    return {
        prefix + name: value
        for prefix, inner in _nested(scheduler)
        for name, value in vars(inner).items()
        if prefix + name in paths
    }


def set_fields(scheduler: LRScheduler, fields: Mapping[str, Any]) -> None:
    by_prefix = dict(_nested(scheduler))
    for path, value in fields.items():
        name = path.rpartition(".")[2]
        if not path.endswith((CLASS, *DIGESTS)) and (prefix := path.removesuffix(name)) in by_prefix:
            vars(by_prefix[prefix])[name] = copy(value) if _is_plain(value) else value


def copy_of(scheduler: LRScheduler) -> LRScheduler:
    """A copy that can be stepped. A deep copy would include whatever a lambda is bound to."""
    twin = copy(scheduler)
    fields = vars(twin)
    for name, value in fields.items():
        if is_scheduler(value):
            fields[name] = copy_of(value)
        elif _schedulers_in(name, value):
            fields[name] = [copy_of(member) if is_scheduler(member) else member for member in value]
        elif isinstance(value, list | dict | np.ndarray):
            fields[name] = copy(value)
    internals(twin).verbose = False
    return twin


def follows_metric(scheduler: LRScheduler) -> bool:
    """Whether `step` takes one, so that the number of steps does not tell the rate."""
    return isinstance(scheduler, lr.ReduceOnPlateau) or any(
        name.startswith("metric")
        or (parameter.default is Parameter.empty and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD)
        for name, parameter in signature(scheduler.step).parameters.items()
    )


def advance(scheduler: LRScheduler, position: float, has_new_settings: bool) -> None:
    """Step it there one by one, since some derive each rate from the one before."""
    for _, inner in reversed(list(_nested(scheduler))) if has_new_settings else ():
        if internals(inner).last_epoch == 0 and not follows_metric(inner):
            internals(inner).last_lr = internals(inner).get_lr()
    live = internals(scheduler)
    if type(scheduler) not in (lr.LambdaDecay, lr.MultiplicativeDecay):
        for _ in range(int(position - live.last_epoch)):
            live.step()
    if live.last_epoch != position:
        live.step(position)


def _nested(scheduler: LRScheduler, prefix: str = "") -> Iterator[tuple[str, LRScheduler]]:
    yield prefix, scheduler
    for name, value in vars(scheduler).items():
        for path, inner in _schedulers_in(name, value).items():
            yield from _nested(inner, f"{prefix}{path}.")


def _schedulers_in(name: str, value: object) -> dict[str, LRScheduler]:
    if isinstance(value, list | tuple) and len(value) <= _MAX_MEMBERS:
        return {f"{name}.{index}": member for index, member in enumerate(value) if is_scheduler(member)}
    return {name: value} if is_scheduler(value) else {}


def _fingerprint_of_options(value: object, scheduler: LRScheduler) -> str:
    if isinstance(value, paddle.Tensor):
        value = value.numpy()
    elif isinstance(value, set | frozenset):
        value = sorted(member for member in value if isinstance(member, int | float))
    kinds = [kind for kind in type(scheduler).__mro__ if kind.__module__ != lr.__name__]
    return fingerprint(value, [method for kind in kinds for method in vars(kind).values()])


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MAX_MEMBERS and all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str) or (
        isinstance(value, np.generic) and isinstance(value, Number)
    )
