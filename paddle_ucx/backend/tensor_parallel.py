"""How fleet's tensor-parallel layers cut their parameters."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from paddle.distributed.fleet.meta_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from paddle.distributed.fleet.utils.sequence_parallel_utils import (
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
)

from paddle_ucx.backend import layers
from paddle_ucx.backend.protocols import Layer

_COLUMNS = ColumnParallelLinear, ColumnSequenceParallelLinear
_ROWS = RowParallelLinear, RowSequenceParallelLinear
_NAME_OF_FUSED = re.compile(r"kv|key_value|gate_up|up_gate|fuse|w_?pack", re.IGNORECASE)


class Split(NamedTuple):
    """A cut into equal parts along one axis, and this rank's place in it."""

    axis: int
    rank: int
    ranks: int


def splits_of(model: Layer) -> dict[int, Split]:
    """By the `id` of each parameter whose shards are known to lie end to end in the global tensor.

    A column-parallel layer may hold several projections, such as gate and up, which the model cuts apart on
    each rank. Nothing in the layer tells. So it counts only if it gathers its output, or feeds a
    row-parallel layer of its own width.
    """
    splits = {}
    for name, layer, block in _walk("", model, []):
        if isinstance(layer, (*_ROWS, VocabParallelEmbedding)):
            axes = {"weight": 0}
        elif isinstance(layer, _COLUMNS) and (
            getattr(layer, "gather_output", False)
            or (_feeds_row(layer, block) and not _NAME_OF_FUSED.search(name))
        ):
            axes = {"weight": 1, "bias": 0}
        else:
            continue
        group = layer.model_parallel_group
        for attribute, axis in axes.items():
            parameter = getattr(layer, attribute)
            # A subclass may store its weight in another way.
            if (
                parameter is not None
                and layers.is_tensor_parallel(parameter)
                and parameter.split_axis == axis
            ):
                splits[id(parameter)] = Split(axis, group.rank, group.nranks)
    return splits


def _walk(name: str, layer: Any, block: list[Any]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each layer with its block: the sublayers of the nearest ancestor that has a row-parallel one."""
    yield name, layer, block
    inner = layer.sublayers()
    if any(isinstance(sublayer, _ROWS) for sublayer in inner):
        name, block = "", inner
    for child_name, child in layer.named_children():
        yield from _walk(f"{name}.{child_name}", child, block)


def _feeds_row(column: Any, block: list[Any]) -> bool:
    """A fused layer is wider than its own row-parallel one, and may be as wide as some other in the block."""
    widths = [layer.weight.shape[0] for layer in block if isinstance(layer, _ROWS)]
    if column.weight.shape[1] == min(widths, default=None):
        return True
    later = [layer for layer in block[block.index(column) :] if isinstance(layer, _ROWS)] if widths else []
    return bool(later) and column.weight.shape[1] == later[0].weight.shape[0]
