"""Cutting a rank's reads into slabs that another rank could make for it, and passing those on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
from xxhash import xxh3_128_digest

from paddle_ucx import storage
from paddle_ucx.backend import copies, places, tensors
from paddle_ucx.backend.collectives import Collectives
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats.tensor_file import TensorFile
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.transfer import Transfer
from paddle_ucx.checkpoint.metadata import Box, StoredChunk
from paddle_ucx.checkpoint.planning.load import ReadItem
from paddle_ucx.checkpoint.planning.shared_reads import NEEDS, Delivery
from paddle_ucx.checkpoint.planning.strides import Array

SLAB_BYTES = 2 << 20
# Of one broadcast, and all the memory that the exchange takes.
BUCKET_BYTES = 32 << 20


def can_exchange(transfer: Transfer, device: str) -> bool:
    """Whether its bytes lie end to end, on the host or on the current `device`."""
    memory = transfer.memory
    return bool(memory.address) and memory.strides is None and memory.device in (places.HOST, device)


def slabs_of(transfers: Iterable[Transfer]) -> list[Transfer]:
    """Small tensors, and ranges of rows of large ones, in the order of the files and without padding."""
    slabs: list[Transfer] = []
    for transfer in transfers:
        for block in transfer.by_block():
            if transfer.is_flat:
                block = block._replace(items=[replace(item, block=None) for item in block.items])
            slabs += _cut(block) if block.memory.nbytes else ()
    order = cache(lambda file: (file.path.name, file.path.parent.name))
    return sorted(slabs, key=lambda slab: (order((chunk := slab.items[0].chunk).file), chunk.byte_offset))


def needs_of(groups: Iterable[Sequence[Transfer]]) -> Array:
    """A row for each group of transfers. Two ranks' digests are equal only if they read the same values."""
    identity = cache(_identity)

    def source(chunk: StoredChunk) -> tuple[object, ...]:
        place = identity(chunk.file), chunk.byte_offset, chunk.dtype, chunk.box.offset, chunk.box.shape
        if not (encoding := chunk.encoding):
            return place
        coding = encoding.quantization
        scales = coding and (coding.stage, coding.moment, *map(source, coding.scales))
        return *place, encoding.stored_shape, encoding.stored_offset, encoding.axes, scales

    def copies_of(transfer: Transfer) -> tuple[object, ...]:
        items = [
            (source(item.chunk), item.box.offset, item.box.shape, item.local_offset, item.block)
            for item in transfer.items
        ]
        return transfer.memory.dtype, transfer.memory.shape, items

    rows, seen = [], Counter[bytes]()
    for transfers in groups:
        digest = xxh3_128_digest(repr(list(map(copies_of, transfers))).encode())
        seen[digest] += 1  # two tensors of a rank may get the same values
        nbytes = sum(transfer.memory.nbytes for transfer in transfers)
        rows.append((xxh3_128_digest(digest, seen[digest]), max(1, nbytes)))
    return np.array(rows, NEEDS)


def exchange(slabs: Sequence[Transfer], deliveries: Sequence[Delivery], group: Collectives) -> None:
    """A collective call, in which no rank touches the storage. Each sender has its slabs' values by now."""
    if not deliveries:
        return
    capacity = min(BUCKET_BYTES, max(sum(delivery.sizes) for delivery in deliveries))
    _synchronize()  # an initialiser that is still queued must not run after the copies
    bucket = tensors.allocate((capacity,), "uint8", group.device)
    for delivery in deliveries:
        for used, contents in _buckets(slabs, delivery, capacity):
            pairs = [(memory, bucket.stretch(start, memory.shape)) for start, memory in contents]
            is_sender = delivery.sender == group.index
            for memory, packed in pairs if is_sender else ():
                copies.copy_bytes(memory, packed)
            group.broadcast(tensors.view(bucket, (used,), "uint8"), delivery.sender)
            for memory, packed in () if is_sender else pairs:
                copies.copy_bytes(packed, memory)
    _synchronize()


def _cut(transfer: Transfer) -> list[Transfer]:
    """A transposed tensor stays whole: each range of its rows would lie all over the file."""
    memory = transfer.memory
    if memory.nbytes <= SLAB_BYTES or not all(map(_has_rows_in_order, transfer.items)):
        return [transfer]
    rows, *inner = memory.shape
    step, zeros = max(1, SLAB_BYTES * rows // memory.nbytes), (0,) * len(memory.shape)
    boxes = [Box((first, *zeros[1:]), (min(step, rows - first), *inner)) for first in range(0, rows, step)]
    items: list[list[ReadItem]] = [[] for _ in boxes]
    for item in transfer.items:
        local = Box(item.local_offset, item.box.shape)
        for number in range(local.offset[0] // step, -(-local.end[0] // step)):
            if common := local.intersection(boxes[number]):
                box = common.moved(item.local_offset, item.box.offset)
                offset = common.moved(boxes[number].offset, zeros).offset
                items[number].append(ReadItem(item.key, item.chunk, box, offset))
    return [
        Transfer(transfer.tensor, inside, memory.stretch(box.offset[0] * prod(inner), box.shape))
        for box, inside in zip(boxes, items, strict=True)
    ]


def _has_rows_in_order(item: ReadItem) -> bool:
    encoding = item.chunk.encoding
    return not encoding or (not encoding.axes[0] and not encoding.quantization)


def _identity(file: TensorFile) -> str:
    """By content if that is known, since hosts may mount the folder in different places."""
    if file.checksums:
        return checksums.digest([file.checksums.chunks.encode()])
    return ascii((str(storage.real_path(file.path)), file.fingerprint.size, file.fingerprint.modified_ns))


def _buckets(
    slabs: Sequence[Transfer], delivery: Delivery, capacity: int
) -> Iterator[tuple[int, list[tuple[int, Memory]]]]:
    """The size of each broadcast, and where this rank's bytes lie in it."""
    used = 0
    contents: list[tuple[int, Memory]] = []
    for size, row in zip(delivery.sizes, delivery.rows, strict=True):
        done = 0
        while done < size:
            count = min(size - done, capacity - used)
            if row >= 0:
                contents.append((used, slabs[row].memory._replace(dtype="uint8").stretch(done, (count,))))
            done, used = done + count, used + count
            if used == capacity:
                yield used, contents
                used, contents = 0, []
    if used:
        yield used, contents


def _synchronize() -> None:
    if (device := places.current_device()) != places.HOST:
        places.synchronize(device)
