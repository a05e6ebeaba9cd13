"""Holding back writes to tensors while another thread copies them.

Paddle has no hook for a write, so its lowest Python entry points are wrapped while a guard is open. Giving a
tensor other memory, or freeing it, is no write: the old bytes stay as they are for whoever holds an alias.
"""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel
from paddle_ucx.backend.tensors import Memory

Function = Callable[..., Any]
Written = Callable[[tuple[Any, ...], dict[str, Any]], object]  # from a call's arguments, what it may write

_EVERYTHING = object()

_guards: tuple["WriteGuard", ...] = ()
_installed: list[tuple[object, dict[str, Function], dict[str, Function]]] = []  # owner, originals, wrappers
_lock = threading.RLock()


class WriteGuard:
    """Calls `before_write`, on the writing thread, before an optimizer's step or a write to the memories.

    A write anywhere in an allocation counts for all of it, since its views share one version counter.
    """

    def __init__(self, memories: Iterable[Memory], before_write: Callable[[], None]) -> None:
        global _guards
        self._before_write = before_write
        live = [memory.tensor for memory in memories if memory.address]
        # A detached tensor keeps the version counter, whatever becomes of the live one.
        aliases = [auto_parallel.local_value(tensor).detach() for tensor in live]
        self._versions = [(a, b, b.inplace_version) for a, b in zip(live, aliases, strict=True)]
        ranges = sorted(map(_allocation, aliases))
        self._starts = [start for start, _ in ranges]
        self._ends = list(accumulate((end for _, end in ranges), max))
        with _lock:
            if not _guards:
                _install()
            _guards += (self,)

    def has_missed_a_write(self) -> bool:
        """Whether an in-place operator has reached a tensor past the wrappers. Ask before `close`."""
        return any(
            alias.inplace_version != version and _allocation(tensor) == _allocation(alias)
            for tensor, alias, version in self._versions
        )

    def close(self) -> None:
        """From any thread, and any number of times."""
        global _guards
        with _lock:
            _guards = tuple(guard for guard in _guards if guard is not self)
            self._versions = []
            if not _guards:
                _uninstall()

    def _covers(self, target: object) -> bool:
        if isinstance(target, paddle.Tensor | core.DenseTensor):
            start, end = _allocation(target)
            before = bisect_left(self._starts, end)
            return before > 0 and self._ends[before - 1] > start
        if isinstance(target, list | tuple):
            return any(map(self._covers, target))
        return target is _EVERYTHING


def announce_write(target: object) -> None:
    """Call this before writing through a raw pointer into a tensor, or a list of them."""
    for guard in _guards:
        if guard._covers(target):
            guard._before_write()


def _allocation(tensor: Any) -> tuple[int, int]:
    """Its start and end. A DenseTensor does not tell them, and one address within it serves as well."""
    if not tensor._is_initialized():
        return 0, 0
    if isinstance(tensor, core.DenseTensor):
        return tensor._ptr(), tensor._ptr() + 1
    tensor = auto_parallel.local_value(tensor)
    if not tensor.is_dense():
        return 0, 0
    start = tensor.data_ptr() - tensor._offset()
    return start, start + tensor._holder_size()


def _first(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return arguments[0] if arguments else [*named.values()]


def _second(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return arguments[1] if len(arguments) > 1 else [*named.values()]


def _any(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return [*arguments, *named.values()]


def _everything(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return _EVERYTHING


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def _routes() -> Iterator[tuple[object, dict[str, Written]]]:
    for module in _C_ops, _legacy_C_ops:
        yield module, {n: _first for n in vars(module) if n.endswith("_") and not n.startswith("_")} | {
            "assign_out_": _second,
            "where_": _second,
        }
    names = "copy_ set_tensor _setitem_dygraph _apply_ _bump_inplace_version"
    yield paddle.Tensor, dict.fromkeys(names.split(), _first)
    yield core.DenseTensor, dict.fromkeys(["set", "_copy_from"], _first)
    for kind in set(_subclasses(paddle.optimizer.Optimizer)):
        yield kind, dict.fromkeys(["step", "_create_optimization_pass"], _everything)


def _announcing(original: Function, written: Written) -> Function:
    def announcing(*arguments: Any, **named: Any) -> Any:
        announce_write(written(arguments, named))
        return original(*arguments, **named)

    return announcing


def _install() -> None:
    for owner, routes in _routes():
        present = vars(owner)
        originals = {name: present[name] for name in routes if name in present}
        wrappers = {name: _announcing(original, routes[name]) for name, original in originals.items()}
        patching.replace(owner, **wrappers)
        _installed.append((owner, originals, wrappers))


def _uninstall() -> None:
    """A wrapper that another patch has covered stays where it is, and does nothing without a guard."""
    while _installed:
        owner, originals, wrappers = _installed.pop()
        present = vars(owner)
        patching.replace(owner, **{n: originals[n] for n in wrappers if present.get(n) is wrappers[n]})


def _forget_guards() -> None:
    """A forked child has its own memory, and no thread that would end its wait."""
    global _guards, _lock
    _guards, _lock = (), threading.RLock()


os.register_at_fork(after_in_child=_forget_guards)
