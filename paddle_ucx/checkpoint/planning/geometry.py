"""Which elements of a global tensor a rank's tensor holds, and where."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from math import prod

from paddle_ucx.checkpoint.metadata import Box, FlatBlock, Shape, ShardSpec, boxes_of_range

Ranges = Sequence[tuple[int, int]]  # along one axis, each as its start and its size


@dataclass(frozen=True, slots=True)
class Geometry:
    """A rank's tensor as boxes of a global one. There may be none. What they leave out is padding."""

    global_shape: Shape
    local_shape: Shape
    specs: tuple[ShardSpec, ...]

    @staticmethod
    @lru_cache(maxsize=1024)  # a model has many tensors of few shapes
    def whole(shape: Shape) -> Geometry:
        return Geometry(shape, shape, (ShardSpec.whole(shape),))

    @classmethod
    def of_ranges(cls, global_shape: Shape, ranges: Sequence[Ranges]) -> Geometry:
        """Of a tensor that has these ranges of each axis, end to end."""
        starts = [[0, *accumulate(size for _, size in axis)] for axis in ranges]
        placed = [zip(axis, local, strict=False) for axis, local in zip(ranges, starts, strict=True)]
        specs = tuple(
            ShardSpec(
                global_shape,
                Box(tuple(start for (start, _), _ in cell), tuple(size for (_, size), _ in cell)),
                tuple(local for _, local in cell),
            )
            for cell in product(*placed)
        )
        return cls(global_shape, tuple(local[-1] for local in starts), specs)

    @property
    def is_whole(self) -> bool:
        return len(self.specs) == 1 and self.specs[0].is_whole

    def flattened(self, start: int, size: int) -> Geometry:
        """Of `size` elements from `start` on of this tensor, flattened. Those past its end are padding."""
        specs, position = [], 0
        for rows in boxes_of_range(self.local_shape, start, min(start + size, prod(self.local_shape))):
            block, zeros = FlatBlock(position, rows.shape), (0,) * len(rows.shape)
            for spec in self.specs:
                if held := Box(spec.local_offset, spec.box.shape).intersection(rows):
                    box, offset = (
                        held.moved(spec.local_offset, spec.box.offset),
                        held.moved(rows.offset, zeros),
                    )
                    specs.append(ShardSpec(self.global_shape, box, offset.offset, block))
            position += rows.size
        return Geometry(self.global_shape, (size,), tuple(specs))
