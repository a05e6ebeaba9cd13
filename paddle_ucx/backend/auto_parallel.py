"""Auto-parallel tensors: which part of one this rank holds, and new ones that hold only that part."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.distributed.auto_parallel import api

from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Tensor, internals

Shape = tuple[int, ...]
Ranges = list[list[tuple[int, int]]]  # for each axis, the start and the size of each part that is held


def is_absent(tensor: Tensor) -> bool:
    """Whether it lies on a mesh of other ranks, as another pipeline stage's weights do."""
    return tensor.is_dist() and ranks.rank() not in internals(tensor).process_mesh.process_ids


def is_sharded(tensor: Tensor) -> bool:
    return tensor.is_dist() and any(placement.is_shard() for placement in internals(tensor).placements)


def is_partial(tensor: Tensor) -> bool:
    return tensor.is_dist() and any(placement.is_partial() for placement in internals(tensor).placements)


def local_value(tensor: Tensor) -> Tensor:
    """A plain tensor on this rank's memory of it."""
    local: Tensor = internals(tensor)._local_value() if tensor.is_dist() else tensor
    return local


def ranges_of(tensor: Tensor) -> Ranges | None:
    """None if its placements do not explain the shape that this rank holds."""
    ranges = _ranges(tuple(tensor.shape), internals(tensor).process_mesh, internals(tensor).placements)
    return ranges if ranges is not None and _local_shape(ranges) == tuple(local_value(tensor).shape) else None


def state_placements(parameter: Tensor, optimizer: object) -> list[Any]:
    """Those of a parameter's moments. `shard_optimizer` keeps its settings in the optimizer that it wraps."""
    stage = vars(optimizer).get("_shard_fn")
    if isinstance(stage, api.ShardingStage1 | api.ShardingStage2) and list(parameter.shape[:1]) != [1]:
        return list(api.get_placement_with_sharding(parameter, stage._sharding_axis))
    return list(internals(parameter).placements)


def is_fused(optimizer: object) -> bool:
    return bool(vars(optimizer).get("enable_tensor_fusion"))


def allocate_like(parameter: Tensor, placements: list[Any], allocate: Callable[[Shape], Tensor]) -> Tensor:
    """A tensor of its global shape on its mesh. `allocate` makes this rank's part."""
    shape, mesh = tuple(parameter.shape), internals(parameter).process_mesh
    if (ranges := _ranges(shape, mesh, placements)) is None:
        raise ValueError(f"the placements {placements} of {parameter.name!r} are not understood")
    tensor: Tensor = paddle.Tensor(
        allocate(_local_shape(ranges)), dims=list(shape), process_mesh=mesh, placements=placements
    )
    return tensor


def _local_shape(ranges: Ranges) -> Shape:
    return tuple(sum(size for _, size in axis) for axis in ranges)


def _ranges(shape: Shape, mesh: Any, placements: list[Any]) -> Ranges | None:
    position = np.unravel_index(mesh.process_ids.index(ranks.rank()), mesh.shape)
    cuts = [(index, placement) for index, placement in enumerate(placements) if placement.is_shard()]
    ranges = [[(0, size)] for size in shape]
    # Where several axes of the mesh cut one of the tensor, each cuts what the one before has left.
    for index, placement in sorted(cuts, key=lambda cut: _shard_order(cut[1])):
        held = ranges[next(filter(placement.is_shard, range(len(shape))))]
        factor = int(placement.get_split_factor()) if hasattr(placement, "get_split_factor") else 1
        [(start, size), *others], count = held, mesh.shape[index]
        if others or (factor > 1 and size % (factor * count)):
            return None
        # All ranks get the same width, rounded up, as long as anything is left.
        whole = size // factor
        width = -(-whole // count)
        skipped = min(int(position[index]) * width, whole)
        held[:] = [(start + part * whole + skipped, min(width, whole - skipped)) for part in range(factor)]
    return ranges


def _shard_order(placement: Any) -> int:
    """A tensor gives such a placement back as the base class, and only its text has the order."""
    match = re.search(r"shard_order=(\d+)", str(placement))
    return int(match[1]) if match else 0
