"""The saved tensors that a forward pass changes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from paddle_ucx.backend.protocols import Layer, Tensor, internals

_MAX_ELEMENTS = 2**16  # a larger buffer is a table or a mask, and too dear to copy at each step


def of(model: Layer) -> list[Tensor]:
    """Batch norms' statistics, and small buffers."""
    held = [
        tensor
        for layer in map(internals, model.sublayers(include_self=True))
        for name, tensor in (*layer._buffers.items(), *layer._parameters.items())
        if name in ("_mean", "_variance")
        or (name in layer._buffers and name not in layer._non_persistable_buffer_names_set)
    ]
    return [
        tensor
        for tensor in held
        if tensor is not None and tensor._is_initialized() and tensor.size <= _MAX_ELEMENTS
    ]


@contextmanager
def holding_values(targets: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, each target that differs from its value has that value."""
    pairs = [
        (target, value, target.clone())
        for target, value in zip(targets, values, strict=True)
        if target.shape == value.shape and not np.array_equal(target.numpy(), value.numpy())
    ]
    for target, value, _ in pairs:
        target.copy_(value, True)
    try:
        yield
    finally:
        for target, _, present in pairs:
            target.copy_(present, True)
