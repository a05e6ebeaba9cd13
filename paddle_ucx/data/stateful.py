"""The datasets, samplers and collators that offer `state_dict`."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

from paddle_ucx.backend import layers

# Where wrappers such as Subset, ConcatDataset, BatchSampler, a method and a partial keep what they wrap.
_INNER = {"dataset": ("dataset", "datasets"), "sampler": ("sampler",), "collator": ("__self__", "func")}
# Where Hugging Face's IterableDataset keeps a loaded state, to start every later epoch there.
_START = "_starting_state_dict"
_loaded: WeakValueDictionary[int, object] = WeakValueDictionary()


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
        return {path: deepcopy(member.state_dict()) for path, member in self._objects.items()}

    def set(self, states: Mapping[str, Any]) -> None:
        for path in self._objects.keys() & states.keys():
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
    return has_state_dict(candidate) and not layers.is_layer(candidate)


def has_state_dict(value: object) -> bool:
    offers = callable(getattr(value, "state_dict", None)) and bool(setter_of(value))
    return offers and not isinstance(value, type)


def setter_of(value: object) -> Any:
    setters = (getattr(value, name, None) for name in ("set_state_dict", "load_state_dict"))
    return next(filter(callable, setters), None)


def _attribute(owner: object, name: str) -> object:
    return getattr(owner, "__dict__", {}).get(name)
