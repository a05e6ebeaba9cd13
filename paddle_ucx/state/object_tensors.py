"""Reading the tensors of a job's objects: into their present memory where that is safe, or else into new."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from paddle_ucx.backend import places, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint.formats.detect import STATE_PART
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.load import load_part
from paddle_ucx.checkpoint.matching import Match, match, plan_tensor
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state import shards, values
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.memory_claims import MemoryClaims
from paddle_ucx.state.objects import Objects
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.values import Node, Reference
from paddle_ucx.storage.failures import COPY_AGAIN

# A smaller tensor may be a constant or a batch that other code holds too, and a copy of it costs nothing.
_IN_PLACE_BYTES = 1 << 20


@dataclass(frozen=True)
class Reading:
    """The plan for the tensors of one object's state."""

    in_place: RestorePlan
    has_live_tensors: bool  # which get their values only with the weights
    read: Callable[[], Callable[[Reference], Any]]  # reads the others, and gives each reference its value


class ObjectTensors:
    """A checkpoint's part with the objects' tensors, and the live objects."""

    def __init__(self, checkpoint: CheckpointReader, objects: Objects, count: ThreadCount) -> None:
        self._checkpoint, self._objects, self._count = checkpoint, objects, count

    def part(self, prefix: str, keep_prefix: bool = False) -> CheckpointMetadata:
        whole, start = self._whole, 0 if keep_prefix else len(prefix)
        return replace(
            whole,
            tensors={key[start:]: tensor for key, tensor in whole.tensors.items() if key.startswith(prefix)},
            per_rank={key[start:]: why for key, why in whole.per_rank.items() if key.startswith(prefix)},
        )

    def match(
        self, targets: Mapping[str, Tensor], owners: Mapping[str, str], part: CheckpointMetadata
    ) -> tuple[Match, CheckpointMetadata]:
        """`owners` names, for each stored tensor that is shaped like a weight, that weight."""
        return self._match(targets, self._slices(owners, part), part)

    def has_shape_of(self, key: str, weight: Tensor) -> bool:
        if (stored := self._whole.tensors.get(key)) is None:
            return False
        shard = self._slices({key: key}, self._whole).get(key)
        shape = tuple(tensors.local_storage(weight).shape)
        return stored.shape == (shard.global_shape(shape) if shard else shape)

    def plan(self, name: str, node: Node, live: Mapping[str, Tensor]) -> Reading:
        """`live` has the tensors that the object holds now, by the keys that a save would give them."""
        catalog, references = self._objects.catalog, list(values.references_in(node))
        stored = {held["key"]: held for held in references if held["type"] != "weight"}
        weights = [held["like"] for held in references if held["type"] == "weight"]
        if absent := [key for key in weights if key not in catalog.tensors]:
            cause = f"its {name!r} holds the weight {absent[0]!r}, which this job lacks"
            raise CheckpointError(self._checkpoint.folder, cause, "Pass the model that has it")
        if not stored:
            return Reading(
                RestorePlan([], [], []), bool(weights), lambda: lambda held: catalog.tensors[held["like"]]
            )
        part = self._whole
        part.require_global(stored)
        if absent := [key for key in stored if key not in part.tensors]:
            raise CheckpointError(part.path, f"it lacks the tensor {absent[0]!r}", COPY_AGAIN)
        owners = {key: held["like"] for key, held in stored.items() if held.get("like") in catalog.tensors}
        slices = self._slices(owners, part) | (
            {} if part.is_local else self._objects.given_slices(name, stored)
        )
        targets = {
            key: live[key]
            for key, held in stored.items()
            if key in live
            and held["type"] == "tensor"
            and self._may_fill(live[key], key, slices.get(key), key in owners)
        }

        def read() -> Callable[[Reference], Any]:
            by_device = defaultdict(set)
            for key in stored.keys() - targets.keys():
                is_on_host = stored[key]["type"] == "array" or stored[key].get("on_host")
                by_device[places.HOST if is_on_host else places.current_device()].add(key)
            loaded = dict(targets)
            for device, keys in by_device.items():
                for key, tensor in load_part(
                    part, keys, device, slices, (), self._count, progress=False
                ).items():
                    loaded[key] = _as_saved(tensor, stored[key])
            return lambda held: (
                catalog.tensors[held["like"]] if held["type"] == "weight" else loaded[held["key"]]
            )

        return Reading(
            RestorePlan([self._match(targets, slices, part)], [], []), bool(weights or targets), read
        )

    @cached_property
    def _whole(self) -> CheckpointMetadata:
        state = self._checkpoint.rank_state
        if state and STATE_PART in state.sharded_parts:
            return self._checkpoint.part(STATE_PART)
        return CheckpointMetadata(STATE_PART, self._checkpoint.folder, [], {}, is_local=True)

    @cached_property
    def _claims(self) -> MemoryClaims:
        claims = MemoryClaims()
        for weights in self._objects.model_weights, *self._objects.weights.values():
            claims.aliases_among(weights)
        return claims

    def _may_fill(self, tensor: Tensor, key: str, shard: Slice | None, is_mirror: bool) -> bool:
        memory, stored = tensors.memory_with_values(tensor), self._whole.tensors[key]
        if not memory or memory.strides or not tensor.is_leaf:
            return False
        is_wanted = is_mirror or memory.nbytes >= _IN_PLACE_BYTES or tensors.is_parameter(tensor)
        fits = (plan_tensor(stored, shard, False)[0], stored.loaded_dtype) == (memory.shape, memory.dtype)
        return is_wanted and fits and self._claims.claim(memory)

    def _slices(self, owners: Mapping[str, str], part: CheckpointMetadata) -> dict[str, Slice]:
        slices = {}
        for key, owner in () if part.is_local else owners.items():
            if shard := self._objects.catalog.slice_of(owner):
                if part.tensors[key].is_fused and shard.fused in (1, (1,)):
                    cause = f"{part.tensors[key].key!r} was saved as a fused weight"
                    raise CheckpointError(part.path, cause, "Declare it with slices=")
                slices[key] = shard
        return slices

    def _match(
        self, targets: Mapping[str, Tensor], slices: Mapping[str, Slice], part: CheckpointMetadata
    ) -> tuple[Match, CheckpointMetadata]:
        needed = replace(part, tensors={key: part.tensors[key] for key in targets}, per_rank={})
        local = {key: tensors.local_storage(tensor) for key, tensor in targets.items()}
        return match(
            local, needed, True, None, {key: slices[key] for key in targets if key in slices}, False
        ), needed


def _as_saved(tensor: Tensor, reference: Reference) -> Any:
    if reference["type"] == "tensor":
        tensor.stop_gradient = not reference.get("trainable")
        return tensor
    array, dtype = tensors.memory_of(tensor).array(), values.dtype_of(reference)
    return array.view(dtype).reshape(array.shape[:-1]) if shards.stores_as_bytes(dtype) else array
