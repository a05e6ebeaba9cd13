"""Whether tensors on the host are free of NaN and infinity, without Paddle's operators."""

from collections.abc import Iterable

import numpy as np

from paddle_ucx.backend.tensors import Memory

# The bits of infinity. Without its sign, every NaN is above them and every number below.
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}


def are_finite(memories: Iterable[Memory]) -> bool:
    return all(_is_finite(memory) for memory in memories if memory.dtype in _INFINITY and memory.nbytes)


def _is_finite(memory: Memory) -> bool:
    values, infinity, size = memory.array(), _INFINITY[memory.dtype], memory.itemsize
    sign = 1 << (8 * size - 1)
    # As signed integers the largest is a positive number, and as unsigned ones a negative one.
    return (
        int(values.view(np.dtype(f"i{size}")).max()) < infinity
        and int(values.view(np.dtype(f"u{size}")).max()) < sign + infinity
    )
