"""Arithmetic on boxes of strided memory. Strides are in bytes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from operator import mul, sub
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np

from paddle_ucx.checkpoint.metadata import Box, Shape

Array = np.ndarray[Any, np.dtype[Any]]

_BYTE = np.dtype(np.uint8)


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
        return [Box.whole(shape)]
    steps = list(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        if span(tuple(steps), strides, itemsize) <= limit:
            break
        # By whole strides, so that boxes of different widths in one tensor are cut at the same rows.
        steps[axis] = max(1, min(shape[axis], limit // max(abs(strides[axis]), 1)))
    starts = product(*(range(0, size, step) for size, step in zip(shape, steps, strict=True)))
    return (Box(start, tuple(map(min, steps, map(sub, shape, start)))) for start in starts)


def view(array: Array, box: Box) -> Array:
    # Indexing with () would turn a 0-d array into a copy.
    return array[box.slices] if box.shape else array


def as_bytes(array: Array) -> Array:
    """A flat view of a contiguous array."""
    return array.ravel().view(_BYTE)
