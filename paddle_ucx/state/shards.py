"""This rank's live tensors, described as shards of global tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_ucx.backend import places, ranks, tensors
from paddle_ucx.backend.flat_shards import FlatRange
from paddle_ucx.backend.protocols import Array, Tensor, internals
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import failed_loads
from paddle_ucx.checkpoint import geometry as geometries
from paddle_ucx.checkpoint.dtypes import STORED_AS
from paddle_ucx.checkpoint.io import staging, writer
from paddle_ucx.checkpoint.metadata import MAX_PADDLE_DIMENSIONS
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import Role, WriteRequest
from paddle_ucx.errors import CheckpointError


@dataclass(frozen=True, slots=True)
class LocalShard:
    """A live tensor of this rank, with the request that describes it to the planner."""

    request: WriteRequest
    memory: Memory
    geometry: Geometry | str  # or why it is unknown
    weight: Memory  # the weight that it is, or whose state it is
    is_flat: bool = False  # a stretch of the flattened weight's state, under sharding's split_param

    @property
    def is_absent(self) -> bool:
        """Whether only other ranks hold any of it."""
        return isinstance(self.geometry, Geometry) and not self.geometry.specs and not self.memory.nbytes


Parts = Mapping[str, Mapping[str, LocalShard]]


def of_weights(weights: Mapping[str, Tensor], slices: Mapping[str, Slice]) -> dict[str, LocalShard]:
    stage, position = ranks.pipeline_stage(), ranks.tensor_parallel_group().index(ranks.rank())
    shards = {
        key: of_weight(key, weight, slices.get(key), stage, position) for key, weight in weights.items()
    }
    return {key: shard for key, shard in shards.items() if not shard.is_absent}


def of_weight(key: str, weight: Any, shard: Slice | None, stage: int = 0, position: int = 0) -> LocalShard:
    """It may also be an array. `position` is the rank's among the tensor-parallel ones."""
    memory = memory_of(key, weight)
    if isinstance(weight, np.ndarray):
        weight, role = _as_stored(weight, memory), Role.FROZEN
    elif weight.stop_gradient:
        role = Role.FROZEN
    else:
        role = Role.TRAINED if tensors.has_gradient(weight) else Role.IDLE
    geometry = geometries.of_weight(key, weight, shard)
    if isinstance(geometry, Geometry) and geometry.local_shape != memory.shape:
        raise CheckpointError(
            key, f"its shape {list(memory.shape)} is not that of {shard}", "Correct slices="
        )
    return LocalShard(_request(geometry, memory, role, stage, position), memory, geometry, memory)


def of_state(
    key: str, tensor: Tensor | Array, weight: LocalShard, flat_range: FlatRange | None = None
) -> LocalShard:
    """State of the weight's shape is sharded as the weight is."""
    memory = memory_of(key, tensor)
    state = _as_stored(tensor, memory) if isinstance(tensor, np.ndarray) else tensor
    geometry = geometries.of_state(key, state, weight.memory.tensor, weight.geometry, flat_range)
    request = _request(geometry, memory, Role.TRAINED, weight.request.stage)
    return LocalShard(request, memory, geometry, weight.memory, flat_range is not None)


def _request(
    geometry: Geometry | str, memory: Memory, role: Role, stage: int, position: int = 0
) -> WriteRequest:
    specs, why_unknown = ((), geometry) if isinstance(geometry, str) else (geometry.specs, "")
    return WriteRequest(specs, memory.dtype, memory.nbytes, role, stage, "", why_unknown, position)


def _as_stored(array: Array, memory: Memory) -> Array:
    return array if array.shape == memory.shape else memory.array()


def wait_until_readable(parts: Parts) -> None:
    """Raises for a tensor that a failed load has left partly written."""
    memories = [shard.memory for shards in parts.values() for shard in shards.values()]
    failed_loads.require_loaded(memory.tensor for memory in memories)
    staging.wait_for(memories)


def stores_as_bytes(dtype: np.dtype[Any]) -> bool:
    """An array of a dtype that Paddle lacks is stored with one more axis, for each element's bytes."""
    return not dtype.isnative or dtype.name not in STORED_AS or dtype.name == "uint16"


def memory_of(key: str, tensor: Tensor | Array) -> Memory:
    if isinstance(tensor, np.ndarray):
        return _memory_of_array(key, tensor)
    try:
        if tensors.is_lazy(tensor) and not tensor.is_dist():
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
