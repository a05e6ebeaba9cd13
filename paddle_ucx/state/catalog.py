"""A job's weights by key, and which of them another tensor mirrors, as a moving average's do."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from paddle_ucx.backend import layers, tensors
from paddle_ucx.backend.protocols import Array, Tensor
from paddle_ucx.checkpoint.planning.keys import Slice, matching_any, slices_by_key
from paddle_ucx.state import sharding, shards
from paddle_ucx.state.shards import LocalShard

_WRAPPERS = re.compile(r"^(_layers?\.)+")
_PUNCTUATION = re.compile(r"[\W_]+")


class _Holder:
    """A model, with its weights under its own keys. Most saves never ask how those are named or cut."""

    def __init__(
        self, prefix: str, model: Any, weights: Mapping[str, Tensor], given: Mapping[str, Slice]
    ) -> None:
        self.prefix, self.weights, self.given, self._model = prefix, weights, given, model

    @cached_property
    def slices(self) -> dict[str, Slice]:
        return sharding.slices_for(self._model, self.weights, self.given)

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The key for each name by which a script may know a weight."""
        inner = layers.unwrapped(self._model)
        keys = {id(weight): key for key, weight in reversed(list(self.weights.items()))}
        named = dict(layers.state_of(inner)) if layers.is_layer(inner) else {}
        aliases = {name: keys[id(weight)] for name, weight in named.items() if id(weight) in keys}
        aliases |= {key: key for key in self.weights}
        plain = {_PUNCTUATION.sub("", name): key for name, key in aliases.items()}
        return plain | {self.weights[key].name: key for key in keys.values()} | aliases

    @cached_property
    def orders(self) -> list[list[str]]:
        """The lists of its tensors that a script may have copied."""
        distinct = {id(weight): key for key, weight in reversed(list(self.weights.items()))}
        inner = layers.without_parallelism(self._model)
        held = inner.parameters() if layers.is_layer(inner) else []
        parameters = [distinct[id(weight)] for weight in held if id(weight) in distinct]
        trained = [key for key in parameters if not self.weights[key].stop_gradient]
        return [parameters, trained, list(self.weights)]


class Catalog:
    """The model's weights under their keys, and those of other objects under `<name>/<key>`."""

    def __init__(self, model: Any, weights: Mapping[str, Tensor], slices: Mapping[str, Slice] | None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._holders: list[_Holder] = []
        self._holder_of: dict[str, _Holder] = {}
        self._keys: dict[int, str] = {}
        self._stored: set[str] = set()
        given = slices_by_key(
            matching_any(slices, weights) if isinstance(slices, Mapping) else slices, "model", weights
        )
        self._add(_Holder("", model, weights, given), is_stored=True)

    def add(
        self,
        prefix: str,
        model: Any,
        weights: Mapping[str, Tensor],
        given: Mapping[str, Slice],
        is_stored: bool = True,
    ) -> dict[str, Tensor]:
        """Returns its weights by their keys here, without those that an earlier model holds too."""
        main = self._holders[0]
        inherited = {
            key: shard
            for key, shard in main.given.items()
            if key in weights and weights[key].shape == main.weights[key].shape
        }
        return self._add(_Holder(prefix, model, weights, inherited | dict(given)), is_stored)

    def add_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Those in an object's state, which an optimizer may train."""
        if parameters:
            self._add(_Holder("", {}, parameters, {}), is_stored=True)
            self._stored.update(self._keys[id(parameter)] for parameter in parameters.values())

    def stored_key_of(self, tensor: Tensor) -> str | None:
        key = self._keys.get(id(tensor))
        return key if key in self._stored else None

    def like(self, value: Tensor | Array, path: Sequence[str]) -> tuple[str, str] | None:
        """The weight that a member of a dict mirrors, and a name for the member that fits every layout."""
        if not path:
            return None
        for depth, label in enumerate(reversed(path)):
            pieces = _WRAPPERS.sub("", label).split(".")
            for start in range(len(pieces)):
                if match := self._named(".".join(pieces[start:]), tuple(value.shape)):
                    return "".join(match), path[-1] if depth else ".".join([*pieces[:start], match[1]])
        return (key, path[-1]) if (key := self._keys.get(id(value))) else None

    def like_each(self, members: Sequence[Any]) -> list[str] | None:
        """The weights that a list mirrors, if it has the shapes of a model's in their order."""
        if not all(hasattr(member, "shape") for member in members):
            return None
        shapes = [tuple(member.shape) for member in members]
        for holder in self._holders:
            for keys in holder.orders:
                if len(keys) == len(shapes) and [_shape_of(holder.weights[key]) for key in keys] == shapes:
                    return [self._keys[id(holder.weights[key])] for key in keys]
        return None

    def slice_of(self, key: str) -> Slice | None:
        holder, weight = self._holder_of[key], self.tensors[key]
        name = key.removeprefix(holder.prefix)
        is_cut = name in holder.given or layers.is_sharded(weight)
        return holder.slices.get(name) if is_cut else None

    def shard_of(self, key: str) -> LocalShard:
        return shards.of_weight(key, self.tensors[key], self.slice_of(key))

    def _add(self, holder: _Holder, is_stored: bool) -> dict[str, Tensor]:
        added = {
            holder.prefix + key: weight
            for key, weight in holder.weights.items()
            if id(weight) not in self._keys
        }
        self._holders.append(holder)
        self.tensors |= added
        self._holder_of |= dict.fromkeys(added, holder)
        self._keys |= {id(weight): key for key, weight in reversed(added.items())}
        self._stored.update(added if is_stored else ())
        return added

    def _named(self, name: str, shape: tuple[int, ...]) -> tuple[str, str] | None:
        """A holder's prefix, and the key in it."""
        for holder in self._holders:
            key = holder.aliases.get(name)
            if key is None and not name.isdigit():
                key = holder.aliases.get(_PUNCTUATION.sub("", name))
            if (
                key is not None
                and holder.prefix + key in self.tensors
                and _shape_of(holder.weights[key]) == shape
            ):
                return holder.prefix, key
        return None


def _shape_of(weight: Tensor) -> tuple[int, ...]:
    return tuple(tensors.local_storage(weight).shape)
