"""The geometry of a live tensor, or the reason why it is unknown. It is never guessed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from paddle_ucx.backend import auto_parallel, experts, flat_shards, layers, tensor_parallel, tensors
from paddle_ucx.backend.flat_shards import FlatRange
from paddle_ucx.backend.protocols import Array, Tensor
from paddle_ucx.checkpoint.formats import fused
from paddle_ucx.checkpoint.metadata import CheckpointMetadata, Shape
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import Slice, is_step_count, matching_any, slices_by_key
from paddle_ucx.checkpoint.planning.save import UNKNOWN_EXPERTS, UNKNOWN_SPLIT

_UNKNOWN_PLACEMENTS = "their auto-parallel placements do not explain the shape that a rank holds"
_UNKNOWN_RANGE = "sharding stage 3 had cut them before paddle_ucx was imported"
_UNKNOWN_STATE = "they are the state of sharded weights, with another shape than those"


def of_weight(key: str, weight: Tensor | Array, shard: Slice | None) -> Geometry | str:
    """`shard` is its slice under tensor or expert parallelism, if one is declared."""
    shape = tuple(weight.shape)
    if not tensors.is_tensor(weight):
        return _of_slice(key, shape, shard)
    if weight.is_dist():
        return _of_distributed(weight)
    if shard is None and layers.is_unsynchronized(weight):
        return UNKNOWN_EXPERTS
    if shard is None and layers.is_distributed(weight):
        return UNKNOWN_SPLIT
    geometry = _of_slice(key, shape, shard)
    if not flat_shards.is_stage_3(weight):
        return geometry
    flat_range = flat_shards.of_stage_3(weight)
    return geometry.flattened(*flat_range) if flat_range else _UNKNOWN_RANGE


def of_state(
    key: str, state: Tensor | Array, weight: Tensor, like: Geometry | str, flat_range: FlatRange | None = None
) -> Geometry | str:
    """Of a moment, a master weight or a copy. `like` is the weight's, and `flat_range` from `split_param`."""
    shape = tuple(state.shape)
    if is_self_describing(state):
        return of_weight(key, state, None)
    if isinstance(like, str):
        return like
    if flat_range:
        like = like.flattened(*flat_range)
    if like.is_whole or weight.is_dist() or is_counter(key, shape, like.local_shape):
        return Geometry.whole(shape)
    return like if shape == like.local_shape else _UNKNOWN_STATE


def is_self_describing(tensor: Tensor | Array) -> bool:
    """Whether Paddle knows which part of it this rank holds: on a mesh, or under sharding stage 3."""
    return tensors.is_tensor(tensor) and (tensor.is_dist() or flat_shards.is_stage_3(tensor))


def is_counter(key: str, shape: Shape, weight_shape: Shape) -> bool:
    """Whether a weight's state is one number, which all of its shards have alike."""
    return shape == (1,) and (weight_shape != shape or is_step_count(key))


@contextmanager
def declared_experts(model: Any, slices: Mapping[str, Slice] | None) -> Iterator[Mapping[str, Slice] | None]:
    """Within the block, the lists of experts that `slices` names have global numbers. Yields the rest."""
    inner = layers.unwrapped(model)
    if not slices or not isinstance(slices, Mapping) or not layers.is_layer(inner):
        yield slices
        return
    lists = experts.lists_in(inner)
    # A wildcard at the end is meant for tensors, and would also take the lists on the way to them.
    named = {
        pattern: shard
        for pattern, shard in matching_any(slices, lists).items()
        if isinstance(pattern, str) and isinstance(shard, Slice) and not pattern.endswith("*")
    }
    with experts.declared(
        [(lists[name], shard.rank) for name, shard in slices_by_key(named, "model", lists).items()]
    ):
        yield {pattern: shard for pattern, shard in slices.items() if pattern not in named}


def with_fusion_declared(
    part: CheckpointMetadata, model: Any, slices: Mapping[str, Slice]
) -> CheckpointMetadata:
    """Where a checkpoint does not say which weights are fused, the slices by key may, or else the model."""
    if not part.undeclared:
        return part
    inner, ratios = layers.unwrapped(model), {}
    if layers.is_layer(inner):
        by_id = tensor_parallel.ratios_of(inner)
        state = layers.with_stable_names(inner, layers.state_of(inner))
        ratios = {key: by_id[id(weight)] for key, weight in state.items() if id(weight) in by_id}
    return fused.as_declared(part, ratios | {key: shard.ratio for key, shard in slices.items()})


def _of_slice(key: str, shape: Shape, shard: Slice | None) -> Geometry:
    if shard is None or (shard.ranks == 1 and not shape):
        return Geometry.whole(shape)
    geometry = shard.geometry(key, shard.global_shape(shape))
    return geometry if shard.ranks > 1 else Geometry.whole(shape)


def _of_distributed(tensor: Tensor) -> Geometry | str:
    shape = tuple(tensor.shape)
    if auto_parallel.is_absent(tensor):
        return Geometry(shape, (0,), ())
    ranges = auto_parallel.ranges_of(tensor)
    return _UNKNOWN_PLACEMENTS if ranges is None else Geometry.of_ranges(shape, ranges)
