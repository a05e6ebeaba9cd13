"""Nested values as JSON, from which they come back in their own types. docs/formats.md describes it.

Tensors and large arrays are only named in it, and go to the tensor files. Nothing is imported or unpickled.
"""

import logging
import sys
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from paddle_ucx.backend import places, tensors
from paddle_ucx.backend.protocols import Array, Tensor
from paddle_ucx.errors import CheckpointError

Node = Any  # JSON. Each object in it has a "type".
Reference = dict[str, Any]  # a node that stands for a tensor or a large array

MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BYTES: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray)}
_REFERENCES = "tensor", "array", "weight"
_INLINE_BYTES = 4096
_MAX_DEPTH = 60
_MAX_INT_BITS = 2000  # Python refuses to print integers of a few thousand digits
_log = logging.getLogger("paddle_ucx")


class Weights(Protocol):
    """The weights that a value may hold, or mirror as a moving average does."""

    def stored_key_of(self, tensor: Tensor) -> str | None: ...
    def like(self, value: Tensor | Array, path: Sequence[str]) -> tuple[str, str] | None: ...
    def like_each(self, members: Sequence[Any]) -> list[str] | None: ...


class Leaf(NamedTuple):
    """A tensor or an array that goes to the tensor files."""

    value: Tensor | Array
    like: str | None  # the weight that it mirrors, and is sharded as


class Encoder:
    """Encodes one object's state. Its tensors collect in `leaves`, under keys that start with `name`."""

    def __init__(self, name: str, weights: Weights | None = None, shares_weights: bool = True) -> None:
        """With `shares_weights`, a weight itself is not stored again, and comes back as the live one."""
        self.leaves: dict[str, Leaf] = {}
        self._keys: set[str] = set()
        self._name, self._weights, self._shares_weights = name, weights, shares_weights

    def encode(self, value: object, subject: str) -> Node:
        """Raises CheckpointError for what cannot be stored."""
        return self._node(value, (), subject)

    def _node(self, value: Any, path: tuple[str, ...], subject: str, like: str | None = None) -> Node:
        if _is_scalar(value):
            return value
        if len(path) > _MAX_DEPTH:
            raise CheckpointError(
                subject[:80], f"it is nested more than {_MAX_DEPTH} levels deep", "Flatten it"
            )
        kind = type(value)
        if tensors.is_tensor(value) or kind in (np.ndarray, np.memmap):
            return self._tensor(value, path, subject, like)
        if isinstance(value, np.generic):
            return self._inline("scalar", np.asarray(value), subject)
        if isinstance(value, Enum) and _find_class(_class_name(kind)) is kind:
            return {
                "type": "enum",
                "class": _class_name(kind),
                "value": self._node(value.value, path, subject),
            }
        if isinstance(value, Mapping):
            return self._mapping(value, path, subject)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._collection(value, path, subject)
        if kind in _BYTES.values():
            return {"type": kind.__name__, "data": b64encode(value).decode()}
        if kind is int:
            return {"type": "int", "data": hex(value)}
        if kind is complex:
            return {"type": "complex", "items": [value.real, value.imag]}
        for base in int, float, str:
            if isinstance(value, base):
                _warn_once(subject, kind.__name__, base.__name__)
                return str.__str__(value) if base is str else base(value)
        raise CheckpointError(
            subject,
            f"a {kind.__name__} cannot be saved without pickle",
            "Use tensors, arrays, dicts, lists, strings and numbers",
        )

    def _mapping(self, value: Mapping[Any, Any], path: tuple[str, ...], subject: str) -> Node:
        node: dict[str, Any] = {"type": type(value).__name__}
        if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            node["factory"] = value.default_factory.__name__  # type: ignore[union-attr]
        elif type(value) not in (dict, OrderedDict, Counter):
            _warn_once(subject, node["type"], "dict")
            node["type"] = "dict"
        if others := [key for key in value if tensors.is_tensor(key)]:
            raise CheckpointError(
                subject, f"it has the tensor {others[0].name!r} as a key", "Use names as keys"
            )
        node["items"] = [
            [key, member]
            if _is_scalar(key) and _is_scalar(member)
            else [
                self._node(key, path, subject),
                self._node(member, (*path, str(key)), f"{subject}[{key!r}]"),
            ]
            for key, member in value.items()
        ]
        return node

    def _collection(self, value: Any, path: tuple[str, ...], subject: str) -> Node:
        kind, members = type(value), list(value)
        if not all(map(_is_scalar, members)):
            likes = self._weights and self._weights.like_each(members)
            members = [
                self._node(
                    member,
                    (*path, likes[at] if likes else str(at)),
                    f"{subject}[{at}]",
                    likes[at] if likes else None,
                )
                for at, member in enumerate(members)
            ]
        if isinstance(value, set | frozenset):
            members.sort(key=repr)  # so that equal sets are equal on all ranks
        if hasattr(kind, "_fields") and _find_class(_class_name(kind)) is kind:
            return {"type": "namedtuple", "class": _class_name(kind), "items": members}
        base = next(base for base in (list, *_COLLECTIONS.values()) if isinstance(value, base))
        if base is not kind:
            _warn_once(subject, kind.__name__, base.__name__)
        limit = {"maxlen": value.maxlen} if base is deque else {}
        return members if base is list else {"type": base.__name__, "items": members, **limit}

    def _tensor(self, value: Any, path: tuple[str, ...], subject: str, like: str | None) -> Node:
        is_array = not tensors.is_tensor(value)
        if (
            self._weights
            and self._shares_weights
            and not is_array
            and (key := self._weights.stored_key_of(value))
        ):
            return {"type": "weight", "key": self._new_key((*path[:-1], key)), "like": key}
        if self._weights and not like and (match := self._weights.like(value, path)):
            like, path = match[0], (*path[:-1], match[1])
        if is_array and (not value.nbytes or (not like and value.nbytes <= _INLINE_BYTES)):
            return self._inline("small_array", value, subject)
        key = self._new_key(path)
        self.leaves[key] = Leaf(value, like)
        node = {"type": "array" if is_array else "tensor", "key": key} | ({"like": like} if like else {})
        if is_array:
            return node | {"dtype": self._dtype(value, subject)}
        is_offloaded = (
            not value.is_dist() and places.device_of(value.place) == places.HOST != places.current_device()
        )
        marks = {
            "on_host": is_offloaded,
            "trainable": not value.stop_gradient,
            "distributed": value.is_dist(),
        }
        return node | {name: True for name, holds in marks.items() if holds}

    def _new_key(self, path: tuple[str, ...]) -> str:
        key = f"{self._name}/{'/'.join(path)}"
        while key in self._keys:
            key += "~"
        self._keys.add(key)
        return key

    def _inline(self, kind: str, array: Array, subject: str) -> Node:
        dtype = self._dtype(array, subject)
        return {
            "type": kind,
            "dtype": dtype,
            "shape": list(array.shape),
            "data": b64encode(array.tobytes()).decode(),
        }

    def _dtype(self, array: Array, subject: str) -> Node:
        if array.dtype.hasobject:
            raise CheckpointError(subject, "it is an array of Python objects", "Use a list")
        if array.dtype.type.__module__ != "numpy":  # such as bfloat16
            return array.dtype.name
        return self._node(np.lib.format.dtype_to_descr(array.dtype), (), subject)


def decode(node: Node, resolve: Callable[[Reference], Any]) -> Any:
    """`resolve` gives the tensor or the array for a reference."""
    if isinstance(node, list):
        return [decode(member, resolve) if isinstance(member, list | dict) else member for member in node]
    if not isinstance(node, dict):
        return node
    kind, items = node["type"], decode(node.get("items"), resolve)
    if kind in _REFERENCES:
        return resolve(node)
    if kind in MAPPINGS:
        factory = [_FACTORIES[node["factory"]]] if kind == "defaultdict" else []
        return MAPPINGS[kind](*factory, dict(items))
    if kind in _COLLECTIONS:
        return deque(items, node["maxlen"]) if kind == "deque" else _COLLECTIONS[kind](items)
    if kind in _BYTES:
        return _BYTES[kind](b64decode(node["data"]))
    if kind in ("scalar", "small_array"):
        dtype, data = dtype_of(node), b64decode(node["data"])
        array = (
            np.frombuffer(data, dtype).reshape(node["shape"]).copy()
            if data
            else np.zeros(node["shape"], dtype)
        )
        return array[()] if kind == "scalar" else array
    if kind in ("enum", "namedtuple"):
        return _instance(node["class"], decode(node["value"], resolve) if kind == "enum" else tuple(items))
    return complex(*items) if kind == "complex" else int(node["data"], 16)


def plain_node(value: object) -> Node:
    """For JSON's types."""
    return Encoder("").encode(value, "value")


def dtype_of(node: Reference) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(decode(node["dtype"], dict))
    if dtype.hasobject:
        raise ValueError("an array of Python objects")
    return dtype


def is_reference(node: Node) -> bool:
    return isinstance(node, dict) and node["type"] in _REFERENCES


def references_in(node: Node) -> Iterator[Reference]:
    if is_reference(node):
        yield node
    elif isinstance(node, list | dict):
        for member in node if isinstance(node, list) else node.get("items", ()):
            if isinstance(member, list | dict):
                yield from references_in(member)


def _is_scalar(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() <= _MAX_INT_BITS
    return type(value) in (type(None), bool, float, str)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str) -> Any:
    """An enum or a named tuple, among the modules that the program has imported itself."""
    module, _, qualified = name.partition(":")
    holder: Any = sys.modules.get(module)
    for attribute in qualified.split("."):
        holder = getattr(holder, "__dict__", {}).get(attribute)
    is_class = isinstance(holder, type)
    return (
        holder
        if is_class
        and (issubclass(holder, Enum) or (issubclass(holder, tuple) and hasattr(holder, "_fields")))
        else None
    )


def _instance(name: str, value: Any) -> Any:
    if (kind := _find_class(name)) and issubclass(kind, Enum):
        return kind(value)
    if kind and len(kind._fields) == len(value):
        return tuple.__new__(kind, value)
    _log.warning("This program lacks the saved class %s, so its value is a %s.", name, type(value).__name__)
    return value


def _warn_once(subject: str, kind: str, base: str) -> None:
    if not (seen := _subjects_with(kind)):
        seen.append(subject)
        _log.warning(
            "%s is a %s, which only pickle could rebuild. It will come back as a %s.", subject, kind, base
        )


@cache
def _subjects_with(kind: str) -> list[str]:
    return []
