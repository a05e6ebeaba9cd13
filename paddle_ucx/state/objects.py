"""The objects that a checkpoint holds beside the model, as a save and a resume both see them."""

from collections.abc import Collection, Iterable, Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from paddle_ucx.backend import experts, layers, optimizers, ranks, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint.planning.keys import Slice, matching_any, slices_by_key
from paddle_ucx.data.stateful import has_state_dict
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state import learning_rates, state_dict
from paddle_ucx.state.catalog import Catalog
from paddle_ucx.state.memory_claims import MemoryClaims
from paddle_ucx.state.values import Encoder, Leaf, Node

Kind = Literal["weights", "optimizer", "scheduler", "object"]

# Names with this mark are ours: of `extra`, of the job's optimizer, and of what a trainer finds by itself.
OURS = "@"
EXTRA, OPTIMIZER = "@extra", "@optimizer"


class Stateful(Protocol):
    """It also has `set_state_dict` or `load_state_dict`, and may have `check_state_dict`."""

    def state_dict(self) -> Any: ...


State = Mapping[str, Stateful | Mapping[str, Tensor]]


class Encoded(NamedTuple):
    """An object's state, and the tensors that it names."""

    node: Node
    leaves: dict[str, Leaf]


def checked(state: State | None) -> dict[str, Any]:
    """The user's argument."""
    if state is not None and not isinstance(state, Mapping):
        raise CheckpointError("state", f"it is a {type(state).__name__}", "Pass a dict of objects by name")
    for name, value in (state or {}).items():
        if not isinstance(name, str) or not name or name.startswith(OURS) or "/" in name:
            raise CheckpointError(
                "state", f"{name!r} cannot name an object", f"Use a string without '/' or a leading {OURS!r}"
            )
        if not has_state_dict(value) and not _are_tensors(value):
            raise CheckpointError(
                f"state[{name!r}]",
                f"a {type(value).__name__} lacks state_dict() and set_state_dict() or load_state_dict()",
                "Give it those methods. Put plain values in extra=, and tensors to fill in a dict",
            )
    return dict(state or {})


def weights_in(value: Any) -> dict[str, Tensor] | None:
    """Its tensors, if filling those restores it."""
    if _are_tensors(value):
        return dict(value)
    if layers.is_layer(value):
        inner = layers.unwrapped(value)
        state = layers.state_of(inner)
        if all(map(tensors.is_tensor, state.values())) and not layers.copies_in(inner, state):
            return layers.with_stable_names(inner, state)
    return None


def model_slices(slices: Mapping[str, Slice] | None, names: Iterable[str]) -> Mapping[str, Slice] | None:
    """Without the patterns for these objects."""
    prefixes = tuple(f"{name}/" for name in names)
    if not isinstance(slices, Mapping):
        return slices
    return {pattern: shard for pattern, shard in slices.items() if not str(pattern).startswith(prefixes)}


class Objects:
    """A job's objects at one moment. Make a new one for each save and each resume.

    Args:
        weights: The model's, which the objects may hold or mirror.
        named: The objects. The job's optimizer is among them.
    """

    def __init__(
        self,
        model: Any,
        weights: Mapping[str, Tensor],
        named: Mapping[str, Any],
        slices: Mapping[str, Slice] | None = None,
    ) -> None:
        self.named, self.model_weights, self._slices = named, weights, slices or {}
        self.catalog = Catalog(model, weights, model_slices(slices, named))
        self.kinds: dict[str, Kind] = {}
        self.weights: dict[str, dict[str, Tensor]] = {}  # by object, without those that another holds too
        self._model, self._held = model, dict[str, dict[str, Tensor]]()
        self._encoded: dict[str, Encoded] = {}
        for name, value in named.items():
            if (held := weights_in(value)) is not None:
                self._held[name] = held
                self.weights[name] = self._add(name, f"{name}/", value, held, is_stored=True)
            self.kinds[name] = "weights" if held is not None else _kind_of(name, value)
        for name in self.of_kind("object"):
            for attribute, value in getattr(named[name], "__dict__", {}).items():
                if layers.is_layer(value) and (held := weights_in(value)):
                    self._add(name, f"{name}/.{attribute}/", value, held, is_stored=False)

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    @cached_property
    def lacks_others_weights(self) -> bool:
        """Whether other ranks may have keys that this one lacks: other stages', or other experts'."""
        return ranks.is_pipeline() or bool(experts.numbered_tensors(layers.without_parallelism(self._model)))

    @cached_property
    def aliases(self) -> dict[str, list[str]]:
        """For each layer or dict, the keys of the tensors whose memory an earlier one has too."""
        claims = MemoryClaims()
        claims.aliases_among(self.model_weights if self._held else {})
        return {name: claims.aliases_among(held) for name, held in self._held.items()}

    def separated(self, saved_aliases: Mapping[str, Collection[str]]) -> "Objects":
        """With copies for aliases that the saved job had replaced. Filling one would overwrite a weight."""
        has_changed = False
        for name in self._held.keys() & saved_aliases.keys():
            value, held = self.named[name], self._held[name]
            for key in (key for key in self.aliases[name] if key not in saved_aliases[name]):
                if isinstance(value, MutableMapping):
                    value[key], has_changed = held[key].detach().clone(), True
                elif not tensors.is_parameter(held[key]):  # a tied weight is checked with its values
                    cause = f"its {key!r} shares memory with another tensor, and did not when it was saved"
                    raise CheckpointError(f"state[{name!r}]", cause, "Build it from clones")
        return Objects(self._model, self.model_weights, self.named, self._slices) if has_changed else self

    def encode(self, name: str, state: object) -> Encoded:
        encoder = Encoder(
            name, self.catalog if self.kinds.get(name, "object") == "object" else None, name != EXTRA
        )
        subject = name.removeprefix(OURS) if name.startswith(OURS) else f"state[{name!r}]"
        return Encoded(encoder.encode(state, subject), encoder.leaves)

    def state_of(self, name: str) -> Encoded:
        """Of a plain object. From now on the catalog has its parameters, for the optimizers."""
        if name not in self._encoded:
            self._encoded[name] = encoded = self.encode(name, self.named[name].state_dict())
            values = {key: leaf.value for key, leaf in encoded.leaves.items()}
            self.catalog.add_parameters(
                {key: value for key, value in values.items() if tensors.is_parameter(value)}
            )
        return self._encoded[name]

    def given_slices(self, name: str, keys: Collection[str]) -> dict[str, Slice]:
        own = {
            pattern: shard for pattern, shard in self._slices.items() if str(pattern).startswith(f"{name}/")
        }
        return slices_by_key(matching_any(own, keys), "model", keys)

    def keys_by_name(self) -> dict[str, str]:
        """For each of Paddle's generated names."""
        return {
            name: keys[0] for name, keys in state_dict.keys_by_parameter(self.catalog.tensors, ()).items()
        }

    def kept_parameters(self, is_whole: bool = False) -> set[str]:
        """The parameters of the job's optimizer whose state is among the objects' tensors, by generated name.

        They are those that the model lacks, or with `is_whole` all.
        """
        if (optimizer := self.named.get(OPTIMIZER)) is None or not is_by_parameter(optimizer):
            return set()
        if is_whole:
            return set(optimizers.all_parameters(optimizer))
        known = state_dict.keys_by_parameter(self.catalog.tensors, ())
        inside = state_dict.keys_by_parameter(self.model_weights, ())
        return (optimizers.all_parameters(optimizer).keys() & known.keys()) - inside.keys()

    def _add(
        self, name: str, prefix: str, model: Any, held: Mapping[str, Tensor], is_stored: bool
    ) -> dict[str, Tensor]:
        given = self.given_slices(name, [f"{name}/{key}" for key in held])
        by_key = {key.removeprefix(f"{name}/"): shard for key, shard in given.items()}
        return self.catalog.add(prefix, model, held, by_key, is_stored)


def is_by_parameter(optimizer: Optimizer) -> bool:
    with suppress(ValueError):
        optimizers.innermost(optimizer)
        return True
    return False


def _are_tensors(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and tensors.is_tensor(held) for key, held in value.items()
    )


def _kind_of(name: str, value: Any) -> Kind:
    if name == OPTIMIZER or (optimizers.is_plain_optimizer(value) and is_by_parameter(value)):
        return "optimizer"
    return "scheduler" if learning_rates.scheduler_of(value) is value else "object"
