"""Holding back writes to tensors while another thread copies them.

Paddle has no hook for a write, so the functions of `write_routes` are wrapped while a guard is open.
"""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle
from paddle.base import core

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel
from paddle_ucx.backend.write_routes import EVERYTHING, Written, routes

if TYPE_CHECKING:
    from paddle_ucx.backend.tensors import Memory

Function = Callable[..., Any]


class _Wrapped(NamedTuple):
    """Functions of one module or class, by name."""

    originals: dict[str, Function]
    wrappers: dict[str, Function]


_guards: tuple["WriteGuard", ...] = ()
_wrapped: dict[object, _Wrapped] = {}  # by owner, and kept for the next guard
_lock = threading.RLock()


class WriteGuard:
    """Calls `before_write`, on the writing thread, before an optimizer's step or a write to the memories.

    A write anywhere in an allocation counts for all of it, since its views share one version counter.
    """

    def __init__(self, memories: Iterable["Memory"], before_write: Callable[[], None]) -> None:
        global _guards
        self._before_write = before_write
        # A detached tensor keeps the version counter if the live one is given another's.
        twins = [auto_parallel.local_value(memory.tensor).detach() for memory in memories if memory.address]
        self._versions = [(twin, twin.inplace_version, _allocation(twin)) for twin in twins]
        ranges = sorted(allocation for _, _, allocation in self._versions)
        self._starts = [start for start, _ in ranges]
        self._ends = list(accumulate((end for _, end in ranges), max))
        with _unwrapped():
            _guards += (self,)

    def has_missed_a_write(self) -> bool:
        """Whether an in-place operator has reached a tensor past the wrappers. Ask before `close`."""
        return any(
            # One that has moved to other memory counts the writes there.
            twin.inplace_version != version and _allocation(twin) == allocation
            for twin, version, allocation in self._versions
        )

    def close(self) -> None:
        """From any thread, and any number of times."""
        global _guards
        with _lock:
            if _guards == (self,):
                _unwrap()
            _guards = tuple(guard for guard in _guards if guard is not self)
            self._versions = []

    def _covers(self, target: object) -> bool:
        if isinstance(target, list | tuple):
            return any(map(self._covers, target))
        if isinstance(target, paddle.Tensor | core.DenseTensor):
            start, end = _allocation(target)
            before = bisect_left(self._starts, end)
            return before > 0 and self._ends[before - 1] > start
        return target is EVERYTHING


def announce_write(target: object) -> None:
    """Call this before writing through a raw pointer into a tensor, or a list of them."""
    for guard in _guards:
        if guard._covers(target):
            guard._before_write()


@contextmanager
def patched(patch: AbstractContextManager[object]) -> Iterator[None]:
    """Enter another temporary patch of a route, so that neither it nor a guard undoes the other."""
    stack = ExitStack()
    try:
        with _unwrapped():
            stack.enter_context(patch)
        yield
    finally:
        with _unwrapped():
            stack.close()


@contextmanager
def _unwrapped() -> Iterator[None]:
    with _lock:
        if _guards:
            _unwrap()
        try:
            yield
        finally:
            if _guards:
                _wrap()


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
    if hasattr(tensor, "_holder_size"):
        return start, start + tensor._holder_size()
    # Paddle 3.0 does not tell the end. Up to the tensor's own will do, since all views have the same start.
    last = sum((size - 1) * max(stride, 0) for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return start, tensor.data_ptr() + (last + 1) * tensor.element_size()


def _announcing(original: Function, written: Written) -> Function:
    def announcing(*arguments: Any, **named: Any) -> Any:
        if _guards and (target := written(arguments, named)) is not None:
            announce_write(target)
        return original(*arguments, **named)

    announcing.__wrapped__ = original  # type: ignore[attr-defined]
    return announcing


def _wrap() -> None:
    for owner, written in routes():
        present = vars(owner)
        originals = {name: present[name] for name in written if name in present}
        if owner not in _wrapped or _wrapped[owner].originals != originals:
            wrappers = {name: _announcing(original, written[name]) for name, original in originals.items()}
            _wrapped[owner] = _Wrapped(originals, wrappers)
        patching.replace(owner, **_wrapped[owner].wrappers)


def _unwrap() -> None:
    """A wrapper that a lasting patch has covered stays where it is, and does nothing without a guard."""
    for owner, (originals, wrappers) in _wrapped.items():
        present = vars(owner)
        on_top = (name for name, wrapper in wrappers.items() if present.get(name) is wrapper)
        patching.replace(owner, **{name: originals[name] for name in on_top})


def _forget_guards() -> None:
    """A forked child has its own memory, and no thread that would end its wait."""
    global _guards, _lock
    _guards, _lock = (), threading.RLock()
    _unwrap()


os.register_at_fork(after_in_child=_forget_guards)
