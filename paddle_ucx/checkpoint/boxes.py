"""Arithmetic on boxes of strided memory. Strides are in bytes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from operator import mul
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]
Box = tuple[slice, ...]


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def distance(index: Sequence[int], strides: Shape) -> int:
    return sum(map(mul, index, strides))


def span(shape: Shape, strides: Shape, itemsize: int) -> int:
    """The bytes from a box's lowest address to past its highest, gaps included."""
    return itemsize + sum(map(mul, shape, map(abs, strides))) - sum(map(abs, strides))


def split(shape: Shape, strides: Shape, itemsize: int, limit: int) -> Iterable[Box]:
    """Cut a box that is not empty into boxes that each span at most `limit` bytes."""
    if span(shape, strides, itemsize) <= limit:
        return [tuple(slice(0, size) for size in shape)]
    steps = list(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        if span(tuple(steps), strides, itemsize) <= limit:
            break
        # By whole strides, so that boxes of different widths in one tensor are cut at the same rows.
        steps[axis] = max(1, min(shape[axis], limit // max(abs(strides[axis]), 1)))
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    return product(*cuts)


def origin_of(box: Box) -> Shape:
    return tuple(cut.start for cut in box)


def shape_of(box: Box) -> Shape:
    return tuple(cut.stop - cut.start for cut in box)


def view(array: Array, box: Box) -> Array:
    # Indexing with () would turn a 0-d array into a copy.
    return array[box] if box else array


def as_bytes(array: Array) -> Array:
    """A flat view of a contiguous array."""
    return array.reshape(-1).view(np.uint8)
