"""How fleet's tensor-parallel layers cut their parameters."""

import re
from collections.abc import Iterator, Mapping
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

from paddle_ucx.backend import conventions, layers, ranks
from paddle_ucx.backend.protocols import Layer

_COLUMNS = ColumnParallelLinear, ColumnSequenceParallelLinear
_ROWS = RowParallelLinear, RowSequenceParallelLinear
_NAME_OF_FUSED = re.compile(r"kv|key_value|gate_up|up_gate|fuse|w_?pack", re.IGNORECASE)


class Split(NamedTuple):
    """A cut into equal parts along one axis, and this rank's place in it."""

    axis: int
    rank: int
    ranks: int
    fused: tuple[int, ...] = (1,)  # the ratio of the projections that are each cut on their own


class _Place(NamedTuple):
    """A layer, and where it is in the model."""

    layer: Any
    parent: Any
    name: str  # within its block
    block: list[Any]  # the sublayers of the nearest ancestor that has a row-parallel one


def splits_of(model: Layer) -> dict[int, Split]:
    """By the `id` of each parameter of which it is known how its shards make up the global tensor."""
    group = ranks.tensor_parallel_group()
    declared, splits = conventions.fused_projections(layers.unwrapped(model)), {}
    for place in _walk(_Place(model, None, "", [])):
        layer, is_column = place.layer, isinstance(place.layer, _COLUMNS)
        is_fleets = isinstance(layer, (*_ROWS, VocabParallelEmbedding))
        fused = _fusion(place, declared) if is_column else (1,)
        if not fused or not (is_column or is_fleets or conventions.is_librarys_head(layer)):
            continue
        own = getattr(layer, "model_parallel_group", None)
        rank, count = (own.rank, own.nranks) if own else (group.index(ranks.rank()), len(group))
        # An adapter's factor is cut as its layer's weight is.
        for parameter in filter(layers.is_tensor_parallel, layer.parameters(include_sublayers=False)):
            axis = parameter.split_axis % parameter.ndim
            # A subclass may store its weight in another way.
            if axis == (parameter.ndim - 1 if is_column else 0 if is_fleets else axis):
                splits[id(parameter)] = Split(axis, rank, count, fused)
    return splits


def ratios_of(model: Layer) -> dict[int, tuple[int, ...]]:
    """The same for the projections in PaddleFormers' fused layers, which one process has too."""
    declared, ratios = conventions.fused_projections(layers.unwrapped(model)), dict[int, tuple[int, ...]]()
    for layer, parent, name, _ in _walk(_Place(model, None, "", [])):
        attribute = name.rpartition(".")[2]
        if conventions.is_formers_layer(parent) and (
            fused := conventions.fusion_in(parent, attribute) or declared.get(attribute)
        ):
            own = dict(layer.named_parameters(include_sublayers=False))
            ratios |= {id(own[kind]): fused for kind in ("weight", "bias", "lora_B") if kind in own}
    return ratios


def _fusion(place: _Place, declared: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """A column-parallel layer may hold several projections, which the model cuts apart on each rank.

    Nothing in the layer tells. PaddleFormers' models say which do. Any other layer counts as plain only if it
    gathers its output, or feeds a row-parallel layer of its own width.
    """
    attribute = place.name.rpartition(".")[2]
    if getattr(place.layer, "gather_output", False):
        return (1,)
    if conventions.is_formers_layer(place.parent):
        if fused := conventions.fusion_in(place.parent, attribute) or declared.get(attribute):
            return fused
        return None if _NAME_OF_FUSED.search(attribute) else (1,)
    return (1,) if _feeds_row(place.layer, place.block) and not _NAME_OF_FUSED.search(place.name) else None


def _walk(place: _Place) -> Iterator[_Place]:
    yield place
    layer, _, name, block = place
    inner = layer.sublayers()
    if any(isinstance(sublayer, _ROWS) for sublayer in inner):
        name, block = "", inner
    for child_name, child in layer.named_children():
        yield from _walk(_Place(child, layer, f"{name}.{child_name}", block))


def _feeds_row(column: Any, block: list[Any]) -> bool:
    """A fused layer is wider than its own row-parallel one, and may be as wide as some other in the block."""
    widths = [layer.weight.shape[0] for layer in block if isinstance(layer, _ROWS)]
    if column.weight.shape[1] == min(widths, default=None):
        return True
    later = [layer for layer in block[block.index(column) :] if isinstance(layer, _ROWS)] if widths else []
    return bool(later) and column.weight.shape[1] == later[0].weight.shape[0]
