"""Weights that are stored as a library expects them, transposed or unfused, and read as the model holds them.

A file's metadata says how its tensors make up the model's. docs/formats.md describes it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from math import prod
from operator import add
from typing import TYPE_CHECKING

from paddle_ucx import jsontext
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.files import COPY_AGAIN
from paddle_ucx.checkpoint.header import LAYOUT_FIELD, Block, Shard, StoredTensor
from paddle_ucx.errors import CheckpointError, UnavailableError

if TYPE_CHECKING:  # `inspect` and `verify` start without NumPy
    from paddle_ucx.checkpoint.boxes import Array, Box, Shape

_VERSION = 1
_MAX_BLOCKS = 4096  # of one tensor: they are compared in pairs


def metadata(shapes: Mapping[str, Shape], blocks: Mapping[str, list[Block]]) -> dict[str, str]:
    tensors = {key: {"shape": shapes[key], "blocks": blocks[key]} for key in blocks}
    return {
        "format": "pt",
        LAYOUT_FIELD: json.dumps({"version": _VERSION, "tensors": tensors}, separators=(",", ":")),
    }


def as_in_model(shards: list[Shard], stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    # Once it is undone, nothing is left to transpose.
    undone = {
        shard: replace(shard, metadata={"format": "np"}) for shard in shards if LAYOUT_FIELD in shard.metadata
    }
    if not undone:
        return stored
    stored = {
        key: tensor._replace(shard=undone.get(tensor.shard, tensor.shard)) for key, tensor in stored.items()
    }
    composed = {key: tensor for shard in undone for key, tensor in _composed(shard, stored)}
    used = {block.stored_key for tensor in composed.values() for block, _ in tensor.blocks}
    return {key: tensor for key, tensor in stored.items() if key not in used} | composed


def stored_boxes(
    tensor: StoredTensor, origin: Shape, target: Array
) -> Iterator[tuple[StoredTensor, Shape, Array]]:
    """For the box of `tensor` at `origin`: each stored tensor, where to start in it, and what that fills."""
    for block, stored in tensor.blocks:
        starts = tuple(map(max, origin, block.origin))
        stops = tuple(map(min, map(add, origin, target.shape), map(add, block.origin, block.shape)))
        if all(start < stop for start, stop in zip(starts, stops, strict=True)):
            view = target[
                tuple(
                    slice(start - at, stop - at)
                    for start, stop, at in zip(starts, stops, origin, strict=True)
                )
            ]
            skipped = _in_stored_order(
                tuple(start - at for start, at in zip(starts, block.origin, strict=True)), block
            )
            yield (
                stored,
                tuple(map(add, block.stored_origin, skipped)),
                view.transpose(_in_stored_order(tuple(range(len(starts))), block)),
            )


def both_views(block: Block, stored: Array, whole: Array) -> tuple[Array, Array]:
    """A block's elements in the stored tensor and in the model's, with the axes of the model's."""
    return stored[_box(*stored_box(block))].transpose(block.axes), whole[_box(block.origin, block.shape)]


def stored_box(block: Block) -> tuple[Shape, Shape]:
    return block.stored_origin, _in_stored_order(block.shape, block)


def is_tiled(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether the boxes, each an origin and a shape, hold every element once."""
    return (
        len(boxes) <= _MAX_BLOCKS
        and all(_is_inside(shape, *box) for box in boxes)
        and sum(prod(sizes) for _, sizes in boxes) == prod(shape)
        and all(
            any(a + m <= b or b + n <= a for a, m, b, n in zip(*first, *second, strict=True))
            for first, second in combinations(boxes, 2)
        )
    )


def _composed(shard: Shard, stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    try:
        record = jsontext.parse_object(shard.metadata[LAYOUT_FIELD].encode())
        if record["version"] != _VERSION:
            raise UnavailableError(
                shard.path, f"its layout has version {record['version']!r}", "Upgrade paddle-ucx"
            )
        for key, fields in record["tensors"].items():
            shape = tuple(fields["shape"])
            blocks = [
                Block(tuple(at), tuple(size), name, tuple(start), tuple(axes))
                for at, size, name, start, axes in fields["blocks"]
            ]
            first = stored[blocks[0].stored_key]
            if not is_tiled(shape, [block[:2] for block in blocks]) or not all(
                sorted(block.axes) == list(range(len(shape)))
                and stored[block.stored_key].dtype == first.dtype
                and _is_inside(stored[block.stored_key].shape, *stored_box(block))
                for block in blocks
            ):
                raise ValueError
            nbytes = prod(shape) * ELEMENT_TYPES[first.dtype].bits // 8
            yield (
                key,
                first._replace(
                    key=key,
                    shape=shape,
                    nbytes=nbytes,
                    blocks=tuple((block, stored[block.stored_key]) for block in blocks),
                ),
            )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(
            shard.path, "the layout in its metadata does not fit its tensors", COPY_AGAIN
        ) from None


def _is_inside(shape: Shape, origin: Shape, sizes: Shape) -> bool:
    return len(shape) == len(origin) == len(sizes) and all(
        type(start) is type(size) is int and start >= 0 and 0 < size <= whole - start
        for whole, start, size in zip(shape, origin, sizes, strict=True)
    )


def _in_stored_order(values: Shape, block: Block) -> Shape:
    return tuple(values[block.axes.index(axis)] for axis in range(len(values)))


def _box(origin: Shape, shape: Shape) -> Box:
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))
