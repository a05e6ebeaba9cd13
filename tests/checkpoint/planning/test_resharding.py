"""From any cut of a tensor to any other, through the planners, the manifest's table and the byte ranges."""

from functools import partial
from itertools import pairwise, product
from math import prod
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats import native
from paddle_ucx.checkpoint.formats.part_names import rank_file_name
from paddle_ucx.checkpoint.io.convert import deliver
from paddle_ucx.checkpoint.io.transfer import Transfer, fill
from paddle_ucx.checkpoint.matching import plan_tensor
from paddle_ucx.checkpoint.metadata import Box, StoredChunk, StoredTensor, boxes_of_range
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.save import Role, WriteRequest, plan_save

SHAPES = st.lists(st.integers(1, 6), max_size=3).map(tuple)


@given(SHAPES, st.data())
def test_a_flat_range_is_a_few_boxes_in_its_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, prod(shape))) for _ in range(2))
    boxes, numbers = boxes_of_range(shape, start, stop), np.arange(prod(shape)).reshape(shape)
    assert [number for box in boxes for number in numbers[box.slices].ravel()] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@st.composite
def cuts_of_axis(draw, size):
    """For each rank along it, its ranges: uneven, perhaps empty, and of up to two fused tensors."""
    fused = sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=1))})
    ranks = draw(st.integers(1, 3))
    parts = [
        list(pairwise([low, *sorted(draw(st.integers(low, high)) for _ in range(ranks - 1)), high]))
        for low, high in pairwise(fused)
    ]
    return [[(start, stop - start) for start, stop in held] for held in zip(*parts, strict=True)]


@st.composite
def layouts(draw, whole):
    """Each rank's geometry, and its values as NumPy cuts them. A mesh, and then perhaps flat ranges."""
    ranks, is_flat = [], draw(st.booleans())
    for ranges in product(*(draw(cuts_of_axis(size)) for size in whole.shape)):
        indices = [[start + step for start, size in axis for step in range(size)] for axis in ranges]
        geometry = Geometry.of_ranges(whole.shape, ranges)
        held = whole[np.ix_(*(np.array(axis, int) for axis in indices))] if indices else whole
        if not is_flat:
            ranks.append((geometry, held))
            continue
        padded = np.concatenate([held.ravel(), np.zeros(draw(st.integers(0, 4)), held.dtype)])
        edges = sorted({0, len(padded), *draw(st.lists(st.integers(0, len(padded)), max_size=3))})
        ranks += [(geometry.flattened(low, high - low), padded[low:high]) for low, high in pairwise(edges)]
    return ranks


class File:
    def __init__(self, array):
        self.data = np.frombuffer(array.tobytes(), np.uint8)
        chunk = StoredChunk(Box.whole(array.shape), self, 0, "I32")
        self.tensors = {"w": StoredTensor("w", array.shape, "I32", "I32", None, "np", (chunk,))}
        self.file, self.checksums, self.is_remote = self, None, False


class CountingReader:
    """Carries out the reads, and notes the address of each byte that they write."""

    def __init__(self):
        self.written, self.bytes_read = [], 0

    def run(self, reads):
        for read in reads:
            data, start = read.file.data[read.offset : read.offset + read.size], 0
            for buffer in read.buffers:
                buffer[:], start = data[start : start + len(buffer)], start + len(buffer)
            deliver(read, data, None)
            self.bytes_read += read.wanted
            for target in *read.buffers, *(piece.target for piece in read.pieces):
                for index in np.ndindex(target.shape):
                    address = target.ctypes.data + sum(map(int.__mul__, index, target.strides))
                    self.written += range(address, address + target.itemsize)


def saved(ranks, monkeypatch):
    requests = {
        rank: {"w": WriteRequest(geometry.specs, "int32", held.nbytes, Role.TRAINED, 0)}
        for rank, (geometry, held) in enumerate(ranks)
    }
    plan = plan_save(requests, may_index=False)
    assert not plan.per_rank
    files = {rank_file_name("model", rank): File(held) for rank, (_, held) in enumerate(ranks)}
    monkeypatch.setattr(native, "read_headers", lambda paths, _: [files[path.name] for path in paths])
    manifest = SimpleNamespace(
        folder=Path(),
        files=files,
        parts={"model": native.table_of(plan.tensors, {}, partial(rank_file_name, "model"))},
    )
    return native.read_metadata(manifest, "model").tensors["w"]


@settings(max_examples=150)
@given(SHAPES, st.data())
def test_each_byte_of_any_target_is_written_once_with_the_right_value(shape, data):
    whole = np.arange(1, 1 + prod(shape), dtype="int32").reshape(shape)
    with pytest.MonkeyPatch.context() as monkeypatch:
        stored = saved(data.draw(layouts(whole)), monkeypatch)
        for geometry, expected in data.draw(layouts(whole)):
            target, reader = np.full(expected.shape, -1, "int32"), CountingReader()
            local_shape, items = plan_tensor(stored, geometry, False)
            address = target.ctypes.data if target.size else 0
            fill(
                [Transfer(stored, items, Memory(target, "cpu", address, "int32", local_shape, None))], reader
            )
            assert np.array_equal(target, expected)
            own_bytes = 4 * np.count_nonzero(expected)  # all but the padding, which is last
            assert sorted(reader.written) == list(range(address, address + own_bytes))
            assert reader.bytes_read == own_bytes
