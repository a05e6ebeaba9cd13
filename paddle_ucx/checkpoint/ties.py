"""Tied weights, and other targets that share memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cache

import numpy as np

from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.transfer import Transfer
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.checkpoint.planning.byte_ranges import pieces_of, plan_reads
from paddle_ucx.errors import CheckpointError

_COMPARED_BYTES = 16 << 20


def tied_groups(memories: Mapping[str, Memory]) -> list[list[str]]:
    """The keys, grouped by the elements that they name. A matrix and its transposed view are tied."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for key, memory in memories.items():
        if memory.address:
            upright = _flipped(memory) if _is_flipped(memory) else memory
            groups[memory.device, memory.address, memory.dtype, upright.shape, upright.strides].append(key)
        else:
            groups[id(memory.tensor)].append(key)
    return list(groups.values())


def _is_flipped(memory: Memory) -> bool:
    return memory.strides is not None and len(memory.shape) == 2 and memory.array().flags.f_contiguous


def _flipped(memory: Memory) -> Memory:
    return memory._replace(shape=memory.shape[::-1], strides=None)


def refuse_overlaps(transfers: list[Transfer]) -> None:
    """Two threads writing the same element would leave a mixture of two tensors."""
    extents = sorted(
        (memory.device, *_extent(tensor.key, memory), position)
        for position, (tensor, _, memory) in enumerate(transfers)
        if memory.address
    )
    layout_of = cache(lambda position: transfers[position].memory.array())
    open_extents: list[tuple[str, int, int]] = []
    for device, low, high, position in extents:
        open_extents = [extent for extent in open_extents if extent[0] == device and extent[1] > low]
        for _, _, other in open_extents:
            # Column views of one buffer interleave without touching.
            if np.shares_memory(layout_of(position), layout_of(other)):
                raise CheckpointError(
                    transfers[position].tensor.key,
                    f"its target overlaps that of {transfers[other].tensor.key!r} in memory",
                    "Leave one of them out with keys=",
                )
        open_extents.append((device, high, position))


def _extent(key: str, memory: Memory) -> tuple[int, int]:
    if memory.strides is None:
        return memory.address, memory.address + memory.nbytes
    axes = sorted((abs(stride), size) for size, stride in zip(memory.shape, memory.strides, strict=True))
    reach = memory.itemsize
    for stride, size in axes:
        if size > 1 and stride < reach:
            raise CheckpointError(
                key, "its target is a view that repeats elements", "Load into a contiguous tensor"
            )
        reach += (size - 1) * stride
    below = sum(
        (size - 1) * min(stride, 0) for size, stride in zip(memory.shape, memory.strides, strict=True)
    )
    return memory.address + below, memory.address + below + reach


def require_equal(first: Transfer, second: Transfer, reader: Reader) -> None:
    """Tied targets can hold only one value, so the checkpoint's two must agree."""
    others = {other.memory.address: other for other in second.by_block()}
    for block in first.by_block():
        _require_equal_block(block, others[block.memory.address], reader)


def _require_equal_block(first: Transfer, second: Transfer, reader: Reader) -> None:
    shape, dtype = first.memory.shape, np.dtype(first.memory.dtype)
    if 0 in shape:
        return
    flip = _is_flipped(first.memory) != _is_flipped(second.memory)
    for box in strides.split(
        shape, strides.dense_strides(shape, dtype.itemsize), dtype.itemsize, _COMPARED_BYTES
    ):
        values, others = (np.empty(box.shape, dtype) for _ in range(2))
        second_target = (others.T, box.offset[::-1]) if flip else (others, box.offset)
        reader.run(
            plan_reads(
                [*pieces_of(first.items, values, box.offset), *pieces_of(second.items, *second_target)]
            )
        )
        if not np.array_equal(strides.as_bytes(values), strides.as_bytes(others)):
            raise CheckpointError(
                second.tensor.key,
                f"the target ties it to {first.tensor.key!r}, but their stored values differ",
                "Build the model untied (tie_word_embeddings=False), or leave one of them out with keys=",
            )
