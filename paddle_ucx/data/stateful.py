"""The datasets, samplers and collators that offer `state_dict`."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from paddle_ucx.backend import layers, tensors

# Where wrappers such as Subset, ConcatDataset, BatchSampler, a method and a partial keep what they wrap.
_INNER = {"dataset": ("dataset", "datasets"), "sampler": ("sampler",), "collator": ("__self__", "func")}
# Where Hugging Face's IterableDataset keeps a loaded state, to start every later epoch there.
_START = "_starting_state_dict"
_loaded: WeakValueDictionary[int, object] = WeakValueDictionary()
# For each dataset that applies a state only once it is read: itself, that state, and what it shows so far.
_deferred: dict[int, tuple[object, object, object]] = {}


def forget_loaded_start(dataset: object) -> None:
    """Before an epoch that begins at the stream's start."""
    for member in getattr(dataset, "__dict__", {}).values():
        if _loaded.pop(id(member), None) is member is not None:
            setattr(member, _START, None)


class StatefulObjects:
    """Those among some roots and what the roots wrap, by their paths."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._objects: dict[str, Any] = {}
        for role, root in roots.items():
            self._search(role, role, root)

    def __bool__(self) -> bool:
        return bool(self._objects)

    def get(self) -> dict[str, Any]:
        """A copy, since a state dict may hold a list that the next sample changes."""
        return {path: deepcopy(_state_of(member)) for path, member in self._objects.items()}

    def note_reading(self) -> None:
        for member in self._objects.values() if _deferred else ():
            _deferred.pop(id(member), None)

    def set(self, states: Mapping[str, Any]) -> None:
        for path in self._objects.keys() & states.keys():
            if path.startswith("dataset"):
                _set_state(self._objects[path], states[path])
            else:
                setter_of(self._objects[path])(deepcopy(states[path]))
            members = getattr(self._objects[path], "__dict__", {}).values()
            _loaded.update({id(member): member for member in members if _attribute(member, _START)})

    def _search(self, role: str, path: str, candidate: object) -> None:
        if is_stateful(candidate):
            # A collator may be a method of the dataset.
            if not any(candidate is member for member in self._objects.values()):
                self._objects[path] = candidate
            return
        for name in _INNER.get(role, ()):
            inner = getattr(candidate, name, None) if role == "collator" else _attribute(candidate, name)
            if name == "datasets" and isinstance(inner, list | tuple):
                for number, member in enumerate(inner):
                    self._search(role, f"{path}.{name}.{number}", member)
            elif inner is not None and inner is not candidate:
                self._search(role, f"{path}.{name}", inner)


def is_stateful(candidate: object) -> bool:
    """A layer that serves as a collator has weights, which are not the data's to save."""
    return has_state_dict(candidate) and not layers.is_layer(candidate) and not _loses_samples(candidate)


def has_state_dict(value: object) -> bool:
    offers = callable(getattr(value, "state_dict", None)) and bool(setter_of(value))
    return offers and not isinstance(value, type)


def setter_of(value: object) -> Any:
    setters = (getattr(value, name, None) for name in ("set_state_dict", "load_state_dict"))
    return next(filter(callable, setters), None)


def comparable(state: object) -> object:
    """A form of it to compare with `==`."""
    if isinstance(state, Mapping):
        return {key: comparable(member) for key, member in state.items()}
    if isinstance(state, list | tuple | deque):
        return list(map(comparable, state))
    if tensors.is_tensor(state):
        return comparable(state.numpy())
    return (state.shape, state.tobytes()) if isinstance(state, np.ndarray) else state


def _set_state(member: Any, state: object) -> None:
    before = _shown_by(member)
    setter_of(member)(deepcopy(state))
    _deferred.pop(id(member), None)
    if before is not None and before == _shown_by(member) != comparable(state):
        _deferred[id(member)] = member, state, before


def _state_of(member: Any) -> object:
    state, deferred = member.state_dict(), _deferred.get(id(member))
    return deferred[1] if deferred and comparable(state) == deferred[2] else state


def _shown_by(member: Any) -> object:
    with suppress(Exception):  # it may have no state before it is given one
        return comparable(member.state_dict())
    return None


def _loses_samples(dataset: object) -> bool:
    """Whether it holds a Hugging Face stream with a shuffle buffer, which the state leaves out."""
    stages = [_attribute(member, "_ex_iterable") for member in getattr(dataset, "__dict__", {}).values()]
    for stage in filter(None, stages):  # the list grows meanwhile
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        inner: Any = _attribute(stage, "ex_iterables") or [_attribute(stage, "ex_iterable")]
        stages += inner
    return False


def _attribute(owner: object, name: str) -> object:
    return getattr(owner, "__dict__", {}).get(name)
