"""Slices and the planner, held against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_ucx import CheckpointError, Slice
from paddle_ucx.checkpoint.formats.headers import read_header
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.matching import plan_tensor
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.checkpoint.planning.byte_ranges import READ_BYTES, pieces_of, plan_reads
from tests.samples import assert_same, noise, write_file

FLOATS = st.sampled_from(["float16", "bfloat16", "float32", "float64"])


def stored(folder, **arrays):
    return read_header(write_file(folder / "model.safetensors", arrays)).tensors


def run(reads):
    with Reader(ThreadCount(2, 2)) as reader:
        reader.run(reads)
    return reader.bytes_read


@st.composite
def sliced_shapes(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    ranks = draw(st.integers(1, 4))
    ratio = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    unit = draw(st.integers(1, 2)) * ranks
    shape[axis] = sum(ratio) * unit
    return shape, Slice(axis, draw(st.integers(0, ranks - 1)), ranks, ratio), np.cumsum(ratio)[:-1] * unit


@settings(max_examples=400)
@given(sliced_shapes(), FLOATS, FLOATS, st.booleans(), st.integers(8, 400), st.data())
def test_any_slice_cast_and_layout_equals_numpy(tmp_path, case, stored_dtype, dtype, transposed, limit, data):
    shape, shard, borders = case
    whole = noise(*shape, dtype=stored_dtype)
    transposed = transposed and whole.ndim == 2
    tensor = stored(tmp_path, a=np.ones(3, "u1"), w=whole.T if transposed else whole)["w"]
    fused = np.split(whole, borders, shard.axis)
    expected = np.concatenate(
        [np.split(part, shard.ranks, shard.axis)[shard.rank] for part in fused], shard.axis
    )

    loaded_shape, items = plan_tensor(tensor, shard, transposed)
    steps = tuple(slice(None, None, data.draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape)
    sizes = [size * abs(step.step) for size, step in zip(loaded_shape, steps, strict=True)]
    around = np.full(sizes, 99, dtype, order=data.draw(st.sampled_from("CF")))
    target = around[steps]
    # Box by box, as staging for a device does.
    blocks = strides.split(
        target.shape, target.strides, target.itemsize, data.draw(st.sampled_from([200, 10**6]))
    )
    pieces = [piece for box in blocks for piece in pieces_of(items, target[box.slices], box.offset)]
    reads = plan_reads(pieces, limit, 2 * limit)

    assert run(reads) == expected.nbytes
    assert_same(target, expected.astype(dtype))
    assert np.count_nonzero(around != 99) == target.size
    assert all(read.size <= limit * (1 if read.buffers else 2) for read in reads)
    start = tensor.only_chunk.byte_offset
    assert all(start <= read.offset <= start + tensor.nbytes - read.size for read in reads)


def plan_for(tensor, shard=None):
    shape, items = plan_tensor(tensor, shard, False)
    return plan_reads(pieces_of(items, np.empty(shape, "u1")))


def test_one_huge_tensor_becomes_aligned_reads_straight_into_the_target(tmp_path):
    reads = plan_for(stored(tmp_path, w=np.zeros((10, READ_BYTES), "u1"))["w"])
    assert [len(read.buffers) for read in reads] == [1] * 11
    assert [read.offset for read in reads[1:]] == [READ_BYTES * number for number in range(1, 11)]


def test_small_neighbours_share_a_call(tmp_path):
    arrays = {f"t{number:04}": np.full(3, number, "i4") for number in range(3000)}
    targets = {key: np.empty(3, "i4") for key in arrays}
    tensors = stored(tmp_path, **arrays)
    reads = plan_reads(
        piece
        for key in tensors
        for piece in pieces_of(plan_tensor(tensors[key], None, False)[1], targets[key])
    )
    assert [len(read.buffers) for read in reads] == [1024, 1024, 952]
    run(reads)
    assert_same(targets, arrays)


@pytest.mark.parametrize(
    ("shape", "shard"), [((64, 100), Slice.row(1, 4, 2)), ((3, 1 << 20), Slice.column(1, 4))]
)
def test_rows_and_wide_columns_are_read_without_the_other_ranks_bytes(tmp_path, shape, shard):
    tensor = stored(tmp_path, w=np.zeros(shape, "u1"))["w"]
    assert sum(read.size for read in plan_for(tensor, shard)) == tensor.nbytes // 4


def test_fused_columns_read_the_file_once(tmp_path):
    tensor = stored(tmp_path, w=np.zeros((3000, 3072), "u1"))["w"]
    assert sum(read.size for read in plan_for(tensor, Slice.column(1, 4, 3))) < tensor.nbytes


@pytest.mark.parametrize(
    "arguments", [(0, 4, 4), (0, -1, 4), (0, 0, 0), (0, 0, 2, 0), (0, 0, 2, ()), (0, "1", 2)]
)
def test_an_impossible_slice_is_refused(arguments):
    with pytest.raises(CheckpointError, match="no slice"):
        Slice(*arguments)
