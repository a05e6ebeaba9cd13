"""Finding the generators that a dataset, a sampler or a collator holds."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from paddle_ucx.backend import layers
from paddle_ucx.rng import providers

_MAX_MEMBERS = 256  # longer containers are data
_MAX_OBJECTS = 20_000
_MAX_DEPTH = 8
_SPECIAL_METHODS = ("__getitem__", "__iter__", "__call__")


def generators_in(roots: Mapping[str, object], avoid: object = None) -> dict[str, object]:
    """By the path that leads to each, nearest first. No path leads through `avoid`."""
    pending = deque((path, owner, 0) for path, owner in roots.items())
    generators: dict[str, object] = {}
    seen = {id(avoid): avoid}  # keeps each alive, so that its id is not used again
    while pending and len(seen) < _MAX_OBJECTS:
        path, owner, depth = pending.popleft()
        if (
            id(owner) in seen
            or isinstance(owner, str | int | float | type | ModuleType)
            or layers.is_layer(owner)
        ):
            continue
        seen[id(owner)] = owner
        if providers.is_host_generator(owner):
            generators[path] = owner
        elif depth < _MAX_DEPTH:
            pending.extend((f"{path}.{name}", member, depth + 1) for name, member in _members(owner))
    return generators


def without_collator(held: Mapping[str, object]) -> dict[str, object]:
    """A collator's are seeded for each batch. They may differ by rank, and would tie a state to its ranks."""
    return {path: generator for path, generator in held.items() if not path.startswith("collator")}


def _members(owner: Any) -> Iterator[tuple[object, object]]:
    if type(owner) in (list, tuple, dict):
        if len(owner) <= _MAX_MEMBERS:
            members = owner.items() if isinstance(owner, dict) else enumerate(owner)
            yield from ((name, member) for name, member in list(members) if isinstance(name, str | int))
    elif isinstance(owner, partial):
        yield from {"func": owner.func, "args": owner.args, "keywords": owner.keywords}.items()
    elif isinstance(owner, MethodType):
        yield from {"self": owner.__self__, "func": owner.__func__}.items()
    elif isinstance(owner, FunctionType):
        yield from _variables_of(owner)
    else:
        yield from list(getattr(owner, "__dict__", {}).items())
        methods = ((name, getattr(type(owner), name, None)) for name in _SPECIAL_METHODS)
        yield from ((name, method) for name, method in methods if isinstance(method, FunctionType))


def _variables_of(function: FunctionType) -> Iterator[tuple[object, object]]:
    yield "defaults", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    scope = function.__globals__
    yield from ((name, scope[name]) for name in function.__code__.co_names if name in scope)
