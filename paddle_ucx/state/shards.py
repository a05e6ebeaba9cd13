"""This rank's live tensors, described as shards of global tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_ucx.backend import layers, places, ranks, tensors
from paddle_ucx.backend.protocols import Array, Tensor, internals
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import failed_loads
from paddle_ucx.checkpoint.dtypes import STORED_AS
from paddle_ucx.checkpoint.io import staging, writer
from paddle_ucx.checkpoint.metadata import MAX_PADDLE_DIMENSIONS, ShardSpec
from paddle_ucx.checkpoint.planning.keys import Slice, is_step_count
from paddle_ucx.checkpoint.planning.save import UNKNOWN_SPLIT, Role, WriteRequest
from paddle_ucx.errors import CheckpointError

_SPLIT_AMONG_REPLICAS = "they are experts, or flat shards of sharding stage 3"
_SPLIT_PARAM = "sharding's split_param flattens them"
_UNKNOWN_STATE = "they are optimizer state of sharded weights, with another shape than those"


@dataclass(frozen=True, slots=True)
class LocalShard:
    """A live tensor of this rank, with the request that describes it to the planner."""

    request: WriteRequest
    memory: Memory
    weight: Memory  # the weight that it is, or whose state it is
    is_flat: bool = False  # a stretch of the flattened weight's state, under sharding's split_param


Parts = Mapping[str, Mapping[str, LocalShard]]


def of_weights(weights: Mapping[str, Tensor], slices: Mapping[str, Slice]) -> dict[str, LocalShard]:
    stage, position = ranks.pipeline_stage(), ranks.tensor_parallel_group().index(ranks.rank())
    return {key: of_weight(key, weight, slices.get(key), stage, position) for key, weight in weights.items()}


def of_weight(key: str, weight: Any, shard: Slice | None, stage: int = 0, position: int = 0) -> LocalShard:
    """It may also be an array. `position` is the rank's among the tensor-parallel ones."""
    memory, specs, why_unknown = memory_of(key, weight), list[ShardSpec](), ""
    is_sharded = layers.is_sharded(weight)
    if is_sharded and layers.is_split_among_replicas(weight):
        why_unknown = _SPLIT_AMONG_REPLICAS
    elif shard:
        specs = shard.specs(key, shard.global_shape(memory.shape))
        specs = specs if shard.ranks > 1 else [ShardSpec.whole(memory.shape)]
    elif is_sharded:
        why_unknown = UNKNOWN_SPLIT
    else:
        specs = [ShardSpec.whole(memory.shape)]
    if isinstance(weight, np.ndarray) or weight.stop_gradient:
        role = Role.FROZEN
    else:
        role = Role.TRAINED if tensors.has_gradient(weight) else Role.IDLE
    request = WriteRequest(tuple(specs), memory.dtype, memory.nbytes, role, stage, "", why_unknown, position)
    return LocalShard(request, memory, memory)


def of_state(key: str, tensor: Tensor | Array, weight: LocalShard, is_flat: bool = False) -> LocalShard:
    """State of the weight's shape is sharded as the weight is."""
    memory, like = memory_of(key, tensor), weight.request
    specs, why_unknown = like.specs, like.why_unknown
    if is_flat:
        specs, why_unknown = (), _SPLIT_PARAM
    elif like.is_whole or (specs and is_counter(key, memory.shape, weight.memory.shape)):
        specs = (ShardSpec.whole(memory.shape),)
    elif specs and memory.shape != weight.memory.shape:
        specs, why_unknown = (), _UNKNOWN_STATE
    request = WriteRequest(
        specs, memory.dtype, memory.nbytes, Role.TRAINED, like.stage, why_unknown=why_unknown
    )
    return LocalShard(request, memory, weight.memory, is_flat)


def wait_until_readable(parts: Parts) -> None:
    """Raises for a tensor that a failed load has left partly written."""
    memories = [shard.memory for shards in parts.values() for shard in shards.values()]
    failed_loads.require_loaded(memory.tensor for memory in memories)
    staging.wait_for(memories)


def is_counter(key: str, shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> bool:
    """Whether a weight's state is one number, which all of its shards have alike."""
    return shape == (1,) and (weight_shape != shape or is_step_count(key))


def stores_as_bytes(dtype: np.dtype[Any]) -> bool:
    """An array of a dtype that Paddle lacks is stored with one more axis, for each element's bytes."""
    return not dtype.isnative or dtype.name not in STORED_AS or dtype.name == "uint16"


def memory_of(key: str, tensor: Tensor | Array) -> Memory:
    if isinstance(tensor, np.ndarray):
        return _memory_of_array(key, tensor)
    try:
        if tensors.is_lazy(tensor):
            raise ValueError("it has not been initialized")
        memory = tensors.memory_of(tensors.local_storage(tensor))
    except ValueError as error:
        raise CheckpointError(
            key, f"it cannot be saved: {error}", "Save a dense tensor with values"
        ) from None
    writer.require_storable(key, memory)
    return memory


def _memory_of_array(key: str, array: Array) -> Memory:
    dense, dtype, shape = np.require(array, requirements="C"), array.dtype.name, array.shape
    if stores_as_bytes(array.dtype):
        dtype, shape = "uint8", (*shape, array.itemsize)
    if len(shape) > MAX_PADDLE_DIMENSIONS:
        raise CheckpointError(key, f"it has {array.ndim} axes, which is too many", "Reshape it")
    # On the host, a `Memory` only keeps its tensor alive.
    return Memory(internals(dense), places.HOST, dense.ctypes.data, dtype, shape, None)
