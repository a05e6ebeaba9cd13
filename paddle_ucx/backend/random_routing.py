"""Global random functions that draw from another generator on a thread that asks for it.

Python, NumPy and Paddle each have one global generator for all threads, so a thread that loads data would
take numbers from the training step.
"""

import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import _C_ops

from paddle_ucx._util import patching
from paddle_ucx.backend import random_kernels

Result = TypeVar("Result")

_KERNELS = (
    "bernoulli binomial dirichlet exponential_ gaussian gaussian_inplace_ multinomial poisson randint "
    "random_ randperm standard_gamma truncated_gaussian_random uniform uniform_inplace_"
)


def _functions_of(module: ModuleType, generator: object) -> SimpleNamespace:
    named = {name: getattr(module, name) for name in module.__all__}
    return SimpleNamespace(
        **{name: value for name, value in named.items() if callable(value) and hasattr(generator, name)}
    )


class Route(NamedTuple):
    """Where a thread's draws go."""

    python: Any
    numpy: object
    # Paddle's kernels cannot be given a generator, so its own must be swapped before they run.
    before_paddle: Callable[[], None] | None = None


_GLOBAL = Route(_functions_of(random, random.Random), _functions_of(np.random, np.random.RandomState))
_route = ContextVar("route", default=_GLOBAL)
_random = ContextVar("random", default=random.random)  # some datasets call it for every token


def run_routed(route: Route, work: Callable[[], Result]) -> Result:
    tokens = _route.set(route), _random.set(route.python.random)
    try:
        return work()
    finally:
        _route.reset(tokens[0])
        _random.reset(tokens[1])


class _Router:
    """A stand-in for one function. Each has a subclass, whose `__call__` finds the target without Python."""

    def __init__(self, original: Callable[..., object], name: str) -> None:
        self.__wrapped__, self._name = original, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return self._name


def _router(module: ModuleType, library: str, name: str) -> _Router:
    members: dict[str, object] = {
        "_route": property(partial(next, iter(_route.get, None))),
        "__call__": property(attrgetter(f"_route.{library}.{name}")),
        "__module__": module.__name__,
    }
    router: _Router = type(name, (_Router,), members)(getattr(module, name), name)
    return router


def _routed_random(_: object = None) -> float:
    """Twice as fast as a `_Router`. As a class's attribute it is bound, and gets the instance."""
    return _random.get()()


def _paddle_call(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    if before := _route.get().before_paddle:
        before()
    return function(*arguments, **named)


@cache
def install() -> bool:
    """False, with nothing changed, if Numba has registered these functions: it knows them by identity."""
    if "numba.cpython.randomimpl" in sys.modules:
        return False
    wrapper = partial(random_kernels.untranslated, _paddle_call)
    patching.wrap(_C_ops, **{name: wrapper for name in _KERNELS.split() if hasattr(_C_ops, name)})
    stand_ins: dict[int, object] = {id(paddle.seed): patching.around(paddle.seed, wrapper)}
    for library, module in ("python", random), ("numpy", np.random):
        for name, function in vars(getattr(_GLOBAL, library)).items():
            stand_ins[id(function)] = _router(module, library, name)
    _routed_random.__module__, _routed_random.__qualname__ = "random", "random"  # for pickle
    stand_ins[id(random.random)] = _routed_random
    # In every module, for those that have said `from random import shuffle`.
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            members = object.__getattribute__(module, "__dict__")  # a lazy module would load on `vars`
            members.update(
                {
                    name: stand_ins[id(value)]
                    for name, value in list(members.items())
                    if id(value) in stand_ins
                }
            )
    return True
