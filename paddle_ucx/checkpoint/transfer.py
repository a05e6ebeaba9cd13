"""Moving bytes to and from tensors: in place on the host, through bounded buffers elsewhere."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle
from math import prod
from typing import NamedTuple

import numpy as np

from paddle_ucx.backend import places, tensors
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import boxes
from paddle_ucx.checkpoint.boxes import Array, Box, Shape
from paddle_ucx.checkpoint.plan import plan_reads
from paddle_ucx.checkpoint.reader import Reader
from paddle_ucx.checkpoint.selection import Selection

STAGING_BYTES = 24 << 20
_ALIGNMENT = 64


class Transfer(NamedTuple):
    selection: Selection
    memory: Memory


class _Block(NamedTuple):
    """A box of a device tensor, and the part of a staging buffer that its values pass through."""

    transfer: Transfer
    box: Box
    staged: Array


def fill(transfers: Iterable[Transfer], reader: Reader) -> None:
    by_device = defaultdict(list)
    for transfer in transfers:
        if transfer.memory.address:
            by_device[transfer.memory.device].append(transfer)
    on_host = by_device.pop(places.HOST, [])
    reader.run(
        plan_reads(piece for selection, memory in on_host for piece in selection.pieces(memory.array()))
    )
    for device, on_device in by_device.items():
        _fill_device(on_device, device, reader)


def _fill_device(transfers: list[Transfer], device: str, reader: Reader) -> None:
    transfers.sort(
        key=lambda transfer: (transfer.selection.tensor.shard.path, transfer.selection.tensor.offset)
    )
    # A kernel that is still queued, such as an initialiser, must not run after the copies.
    places.synchronize(device)
    filled: list[_Block] = []
    for wave in _waves(transfers, device):
        reader.start(
            plan_reads(
                piece
                for transfer, box, staged in wave
                for piece in transfer.selection.pieces(staged, boxes.origin_of(box))
            )
        )
        for block in filled:
            _upload(block)
        reader.finish()
        filled = wave
    for block in filled:
        _upload(block)
    places.synchronize(device)


def _waves(transfers: list[Transfer], device: str) -> Iterator[list[_Block]]:
    """Pack the tensors, cut where needed, into two buffers by turns: one is read while one is copied."""
    layouts = [transfer.memory.array() for transfer in transfers]
    capacity = min(STAGING_BYTES, sum(layout.nbytes + _ALIGNMENT for layout in layouts))
    buffers = cycle(tensors.allocate_staging(capacity, device) for _ in range(2))
    buffer, used = next(buffers), 0
    wave: list[_Block] = []
    for transfer, layout in zip(transfers, layouts, strict=True):
        for box in boxes.split(layout.shape, layout.strides, layout.itemsize, capacity):
            shape = boxes.shape_of(box)
            nbytes = prod(shape) * layout.itemsize
            if used + nbytes > capacity:
                yield wave
                buffer, used, wave = next(buffers), 0, []
            wave.append(_Block(transfer, box, np.ndarray(shape, layout.dtype, buffer, used)))
            used += nbytes + -nbytes % _ALIGNMENT
    yield wave


def _upload(block: _Block) -> None:
    memory, staged = block.transfer.memory, block.staged
    origin = boxes.origin_of(block.box)
    if memory.strides is None:
        tensors.upload(memory, origin, boxes.as_bytes(staged))
        return
    # The gaps of a strided view belong to other tensors, so they make the round trip unchanged.
    lowest, around, values = _download_around(memory, origin, staged.shape)
    np.copyto(values, staged)
    tensors.upload(memory, lowest, around)


def _download_around(memory: Memory, origin: Shape, shape: Shape) -> tuple[Shape, Array, Array]:
    """A box of a device tensor: the index at its lowest address, the bytes from there on, and its values."""
    layout = memory.array()
    backward = [size - 1 if stride < 0 else 0 for size, stride in zip(shape, layout.strides, strict=True)]
    lowest = tuple(start + steps for start, steps in zip(origin, backward, strict=True))
    around = tensors.download(memory, lowest, boxes.span(shape, layout.strides, layout.itemsize))
    offset = -boxes.distance(backward, layout.strides)
    return lowest, around, np.ndarray(shape, layout.dtype, around, offset, layout.strides)


def stream_bytes(memory: Memory, limit: int) -> Iterator[Array]:
    """The elements in order, as flat host bytes: a view where that will do, else copies within `limit`."""
    if not memory.nbytes:
        return
    layout = memory.array()
    if memory.device == places.HOST and memory.strides is None:
        yield boxes.as_bytes(layout)
        return
    for box in boxes.split(
        layout.shape, boxes.dense_strides(layout.shape, layout.itemsize), layout.itemsize, limit
    ):
        if memory.device == places.HOST:
            values = boxes.view(layout, box)
        else:
            values = _download_around(memory, boxes.origin_of(box), boxes.shape_of(box))[2]
        yield boxes.as_bytes(np.ascontiguousarray(values))
