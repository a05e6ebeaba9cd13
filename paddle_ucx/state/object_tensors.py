"""Reading the tensors of a job's objects: into their present memory where that is safe, or else into new."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from paddle_ucx.backend import auto_parallel, places, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.load import load_part
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state import shards, values
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.memory_claims import MemoryClaims
from paddle_ucx.state.objects import Objects
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.shard_matching import ShardMatcher, Source, matched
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

    @cached_property
    def matcher(self) -> ShardMatcher:
        catalog = self._objects.catalog
        return ShardMatcher(catalog.tensors, catalog.slice_of)

    def part(self, prefix: str, keep_prefix: bool = False) -> CheckpointMetadata:
        whole, start = self._whole, 0 if keep_prefix else len(prefix)

        def within(table: Mapping[str, Any]) -> dict[str, Any]:
            return {key[start:]: value for key, value in table.items() if key.startswith(prefix)}

        # At the saved layout, the tensors that other ranks had are theirs to miss.
        per_rank = {} if self._checkpoint.has_same_layout else within(whole.per_rank)
        return replace(
            whole, tensors=within(whole.tensors), per_rank=per_rank, saved_shards=within(whole.saved_shards)
        )

    def own_keys(self, part: CheckpointMetadata) -> Collection[str]:
        """Those that this rank had. At another layout, all."""
        return part.saved_shards if self._checkpoint.has_same_layout else part.tensors

    def has_shape_of(self, key: str, weight: Tensor) -> bool:
        return key in self._whole.tensors and _fits(
            self.matcher.source(key, weight, key, self._whole), weight
        )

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
        given = self._objects.given_slices(name, stored)
        sources, targets = {}, {}
        for key, held in stored.items():
            tensor = live.get(key) if held["type"] == "tensor" else None
            # Only the live tensor knows its mesh. Without one, all of it is read into a plain tensor.
            if held.get("distributed") or (tensor is not None and tensor.is_dist()):
                is_live = tensor is not None and tensor.is_dist()
                sources[key] = Source(part.tensors[key], None)
                if tensor is not None and is_live:
                    sources[key], targets[key] = self.matcher.source(key, tensor, None, part), tensor
                continue
            sources[key] = source = self._source(key, owners.get(key), given.get(key))
            if tensor is not None and self._may_fill(tensor, source, key in owners):
                targets[key] = tensor

        def read() -> Callable[[Reference], Any]:
            by_device = defaultdict(set)
            for key in stored.keys() - targets.keys():
                is_on_host = stored[key]["type"] == "array" or stored[key].get("on_host")
                by_device[places.HOST if is_on_host else places.current_device()].add(key)
            loaded, chosen = (
                dict(targets),
                replace(part, tensors={key: sources[key].tensor for key in sources}),
            )
            cuts = {key: source.geometry for key, source in sources.items() if source.geometry}
            for device, keys in by_device.items():
                for key, tensor in load_part(
                    chosen, keys, device, cuts, (), self._count, progress=False
                ).items():
                    loaded[key] = _as_saved(tensor, stored[key])
            return lambda held: (
                catalog.tensors[held["like"]] if held["type"] == "weight" else loaded[held["key"]]
            )

        in_place = matched(targets, {key: sources[key] for key in targets}, part)
        return Reading(RestorePlan([in_place], [], []), bool(weights or targets), read)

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

    def _source(self, key: str, owner: str | None, given: Slice | None) -> Source:
        """For a tensor that need not exist yet. A mirror is cut as its weight is."""
        part = self._whole
        if owner and not given and not self._objects.catalog.tensors[owner].is_dist():
            return self.matcher.source(key, self._objects.catalog.tensors[owner], owner, part)
        if saved := part.saved_shards.get(key):
            return Source(saved.tensor, None)
        return Source(part.tensors[key], given.geometry(key, part.tensors[key].shape) if given else None)

    def _may_fill(self, tensor: Tensor, source: Source, is_mirror: bool) -> bool:
        memory = tensors.memory_with_values(tensor)
        if not memory or memory.strides or not tensor.is_leaf:
            return False
        is_wanted = is_mirror or memory.nbytes >= _IN_PLACE_BYTES or tensors.is_parameter(tensor)
        fits = _fits(source, tensor) and source.tensor.loaded_dtype == memory.dtype
        return is_wanted and fits and self._claims.claim(memory)


def _fits(source: Source, tensor: Tensor) -> bool:
    stored, geometry = source
    shape = tuple(auto_parallel.local_value(tensors.local_storage(tensor)).shape)
    if geometry is None:
        return stored.shape == shape
    return geometry.global_shape == stored.shape and (geometry.local_shape == shape or tensor.is_dist())


def _as_saved(tensor: Tensor, reference: Reference) -> Any:
    if reference["type"] == "tensor":
        tensor.stop_gradient = not reference.get("trainable")
        return tensor
    array, dtype = tensors.memory_of(tensor).array(), values.dtype_of(reference)
    return array.view(dtype).reshape(array.shape[:-1]) if shards.stores_as_bytes(dtype) else array
