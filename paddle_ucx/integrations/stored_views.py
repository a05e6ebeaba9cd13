"""Tensors that are made of boxes of a checkpoint's, and the plan that reads them into their targets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from paddle_ucx.backend import tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import casts, ties
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io.transfer import Transfer
from paddle_ucx.checkpoint.matching import Match
from paddle_ucx.checkpoint.metadata import Box, CheckpointMetadata, Encoding, Shape, ShardSpec, StoredChunk
from paddle_ucx.checkpoint.planning.load import plan_load
from paddle_ucx.errors import UnknownSplitError


@dataclass(frozen=True)
class StoredView:
    """A tensor that has not been read, as the boxes of stored tensors that make it up.

    NumPy can slice, transpose, split and concatenate it, so a library's own conversions run on it. Whatever
    needs its values raises TypeError.
    """

    shape: Shape
    blocks: tuple[Block, ...]

    @classmethod
    def whole(cls, key: str, shape: Shape) -> StoredView:
        zeros = (0,) * len(shape)
        return cls(shape, (Block(zeros, shape, key, zeros, tuple(range(len(shape)))),))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> StoredView:
        return self.transpose()

    def cut(self, box: Box) -> StoredView:
        zeros, blocks = (0,) * self.ndim, []
        for block in self.blocks:
            if shared := block.box.intersection(box):
                skipped = shared.moved(block.origin, zeros).offset
                start = [
                    start + skipped[block.axes.index(axis)] for axis, start in enumerate(block.stored_origin)
                ]
                origin = shared.moved(box.offset, zeros).offset
                blocks.append(Block(origin, shared.shape, block.stored_key, tuple(start), block.axes))
        return StoredView(box.shape, tuple(blocks))

    def transpose(self, axes: Sequence[int] | None = None) -> StoredView:
        order = range(self.ndim)[::-1] if axes is None else [range(self.ndim)[axis] for axis in axes]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"{axes} is no order of {self.ndim} axes")
        blocks = (
            block._replace(
                origin=_ordered(block.origin, order),
                shape=_ordered(block.shape, order),
                axes=_ordered(block.axes, order),
            )
            for block in self.blocks
        )
        return StoredView(_ordered(self.shape, order), tuple(blocks))

    def __getitem__(self, index: object) -> StoredView:
        cuts: list[Any] = list(index) if isinstance(index, tuple) else [index]
        at = cuts.index(...) if ... in cuts else len(cuts)
        cuts[at : at + 1] = [slice(None)] * (self.ndim - len(cuts) + (... in cuts))
        if not all(isinstance(cut, slice) and cut.step in (None, 1) for cut in cuts):
            raise TypeError(f"the index {index} is no box")
        ranges = [range(size)[cut] for size, cut in zip(self.shape, cuts, strict=True)]
        return self.cut(Box(tuple(kept.start for kept in ranges), tuple(map(len, ranges))))

    def __array__(self, *_: object, **__: object) -> None:
        raise TypeError("the values have not been read")

    def __array_function__(
        self, function: object, kinds: Iterable[type], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> object:
        if function not in _FUNCTIONS or set(kinds) != {StoredView}:
            return NotImplemented
        return _FUNCTIONS[function](*arguments, **named)


def _split(view: StoredView, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[StoredView]:
    size, axis = view.shape[axis], range(view.ndim)[axis]
    if not isinstance(indices_or_sections, int):
        edges = [0, *indices_or_sections, size]
    elif size % indices_or_sections:
        raise ValueError(f"{size} cannot be cut into {indices_or_sections} equal parts")
    else:
        edges = [index * size // indices_or_sections for index in range(indices_or_sections + 1)]
    return [view[(*[slice(None)] * axis, slice(*bounds))] for bounds in pairwise(edges)]


def _concatenate(views: Sequence[StoredView], axis: int = 0) -> StoredView:
    def with_size(sizes: Shape, size: int) -> Shape:
        changed = list(sizes)
        changed[axis] = size
        return tuple(changed)

    if len({with_size(view.shape, 0) for view in views}) > 1:
        raise ValueError(f"the shapes {[view.shape for view in views]} cannot be joined")
    *starts, total = accumulate((view.shape[axis] for view in views), initial=0)
    blocks = (
        block._replace(origin=with_size(block.origin, start + block.origin[axis]))
        for view, start in zip(views, starts, strict=True)
        for block in view.blocks
    )
    return StoredView(with_size(views[0].shape, total), tuple(blocks))


_FUNCTIONS: dict[object, Callable[..., object]] = {
    np.transpose: StoredView.transpose,
    np.split: _split,
    np.concatenate: _concatenate,
}


def _ordered(values: Shape, order: Iterable[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def memory_of(key: str, target: Tensor) -> Memory:
    try:
        return tensors.memory_of(target)
    except ValueError as error:
        raise UnknownSplitError(
            key, f"{key!r} cannot be written in place: {error}", "Load before wrapping or sharding the model"
        ) from None


def have_one_shape(first: Shape, second: Shape) -> bool:
    """Older releases of Paddle held a scalar as a vector."""
    return first == second or {first, second} == {(), (1,)}


def match_views(source: CheckpointMetadata, targets: Mapping[str, tuple[StoredView, Memory]]) -> Match:
    """The plan that fills each memory with its view, which has its shape."""
    source.require_global({block.stored_key for view, _ in targets.values() for block in view.blocks})
    memories = {key: memory for key, (_, memory) in targets.items() if memory.nbytes}
    written, tied = [], []
    for first, *others in ties.tied_groups(memories):
        written.append(_transfer(source, first, *targets[first]))
        # A tied head is usually filled from the embedding's own bytes, and then there is nothing to compare.
        different = [
            key
            for key in others
            if targets[key][0] != targets[first][0] or memories[key].strides != memories[first].strides
        ]
        tied += [(written[-1], _transfer(source, key, *targets[key])) for key in different]
    ties.refuse_overlaps(written)
    return Match(written, tied, sorted(targets), [], [], [])


def _transfer(source: CheckpointMetadata, key: str, view: StoredView, memory: Memory) -> Transfer:
    # Paddle and its libraries read U16 as bfloat16.
    stored = {block.stored_key: source.tensors[block.stored_key].read_as("bfloat16") for block in view.blocks}
    for tensor in stored.values():
        casts.require_castable(tensor, memory.dtype)
    items = []
    for block in view.blocks:
        tensor = stored[block.stored_key]
        box = Box(_ordered(block.stored_origin, block.axes), block.shape)
        spec = ShardSpec(_ordered(tensor.shape, block.axes), box, block.origin)
        items += plan_load(
            key, spec, [_permuted(chunk, block.axes) for chunk in tensor.chunks_in(block.stored_box)]
        )
    # Only a scalar's memory has another shape than its view.
    shaped = memory if tensors.is_lazy(memory.tensor) else memory._replace(shape=view.shape)
    return Transfer(replace(tensor, key=key, shape=view.shape), items, shaped)


def _permuted(chunk: StoredChunk, axes: Shape) -> StoredChunk:
    if axes == tuple(range(len(axes))):
        return chunk
    encoding = chunk.encoding or Encoding.plain(chunk.box.shape)
    box = Box(_ordered(chunk.box.offset, axes), _ordered(chunk.box.shape, axes))
    return replace(chunk, box=box, encoding=replace(encoding, axes=_ordered(encoding.axes, axes)))
