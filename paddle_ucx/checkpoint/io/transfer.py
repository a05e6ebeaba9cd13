"""Moving bytes into tensors: in place on the host, through bounded buffers elsewhere."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle
from math import prod
from typing import NamedTuple

import numpy as np

from paddle_ucx.backend import copies, places
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.metadata import Box, StoredTensor
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.checkpoint.planning.byte_ranges import pieces_of, plan_reads
from paddle_ucx.checkpoint.planning.load import ReadItem
from paddle_ucx.checkpoint.planning.strides import Array

STAGING_BYTES = 24 << 20
# An object store is fast only with many requests under way.
_REMOTE_STAGING_BYTES = 128 << 20
_ALIGNMENT = 64


class Transfer(NamedTuple):
    """The planned copies from one stored tensor, and the live tensor that they fill."""

    tensor: StoredTensor
    items: list[ReadItem]
    memory: Memory

    @property
    def stored_bytes(self) -> int:
        return self.tensor.nbytes and self.tensor.nbytes * self._filled // prod(self.tensor.shape)

    @property
    def _filled(self) -> int:
        return sum(item.box.size for item in self.items)

    @property
    def is_flat(self) -> bool:
        """Whether the tensor is a flat range of its parameter. That may be padding alone."""
        return not self.items or self.items[0].block is not None

    def by_block(self) -> list["Transfer"]:
        """With a flat tensor taken apart, so that each memory has the axes of the stored tensor."""
        if not self.is_flat:
            return [self]
        items = defaultdict(list)
        for item in self.items:
            items[item.block].append(item)
        return [
            Transfer(self.tensor, items[block], self.memory.stretch(block.start, block.shape))
            for block in filter(None, items)
        ]

    def padding(self) -> Memory:
        filled = self._filled
        return self.memory.stretch(filled, (prod(self.memory.shape) - filled,))


class _Block(NamedTuple):
    """A box of a device tensor, and the part of a staging buffer that its values pass through."""

    transfer: Transfer
    box: Box
    staged: Array


def fill(transfers: Iterable[Transfer], reader: Reader) -> None:
    by_device: dict[str, list[Transfer]] = defaultdict(list)
    for transfer in transfers:
        if transfer.memory.address:
            by_device[transfer.memory.device] += transfer.by_block()
            zero_padding(transfer)
    on_host = by_device.pop(places.HOST, [])
    reader.run(
        plan_reads(piece for _, items, memory in on_host for piece in pieces_of(items, memory.array()))
    )
    for device, on_device in by_device.items():
        if on_device:
            _fill_device(on_device, device, reader)


def zero_padding(transfer: Transfer) -> None:
    if not transfer.is_flat:
        return
    memory = transfer.padding()
    if memory.device == places.HOST:
        memory.array().fill(0)
    elif memory.nbytes:
        places.synchronize(memory.device)
        copies.upload(memory, (0,), np.zeros(memory.nbytes, np.uint8))


def _fill_device(transfers: list[Transfer], device: str, reader: Reader) -> None:
    transfers.sort(
        key=lambda transfer: (transfer.items[0].chunk.file.path, transfer.items[0].chunk.byte_offset)
    )
    # A kernel that is still queued, such as an initialiser, must not run after the copies.
    places.synchronize(device)
    filled: list[_Block] = []
    for batch in _batches(transfers, device):
        reader.start(
            plan_reads(
                piece
                for transfer, box, staged in batch
                for piece in pieces_of(transfer.items, staged, box.offset)
            )
        )
        for block in filled:
            _upload(block)
        reader.finish()
        filled = batch
    for block in filled:
        _upload(block)
    places.synchronize(device)


def _batches(transfers: list[Transfer], device: str) -> Iterator[list[_Block]]:
    """Pack the tensors, cut where needed, into two buffers by turns: one is read while one is copied."""
    layouts = [transfer.memory.array() for transfer in transfers]
    is_remote = transfers[0].items[0].chunk.file.is_remote
    limit = _REMOTE_STAGING_BYTES if is_remote else STAGING_BYTES
    capacity = min(limit, sum(layout.nbytes + _ALIGNMENT for layout in layouts))
    buffers = cycle(copies.allocate_staging(capacity, device) for _ in range(2))
    buffer, used = next(buffers), 0
    batch: list[_Block] = []
    for transfer, layout in zip(transfers, layouts, strict=True):
        for box in strides.split(layout.shape, layout.strides, layout.itemsize, min(capacity, STAGING_BYTES)):
            nbytes = box.size * layout.itemsize
            if used + nbytes > capacity:
                yield batch
                buffer, used, batch = next(buffers), 0, []
            batch.append(_Block(transfer, box, np.ndarray(box.shape, layout.dtype, buffer, used)))
            used += nbytes + -nbytes % _ALIGNMENT
    yield batch


def _upload(block: _Block) -> None:
    memory, staged = block.transfer.memory, block.staged
    origin = block.box.offset
    if memory.strides is None:
        copies.upload(memory, origin, strides.as_bytes(staged))
        return
    # The gaps of a strided view belong to other tensors, so they make the round trip unchanged.
    span = copies.download_around(memory, origin, staged.shape)
    np.copyto(span.values, staged)
    copies.upload(memory, span.lowest, span.data)
