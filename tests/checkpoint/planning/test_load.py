"""Boxes and the load planner, held against NumPy."""

from itertools import pairwise, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.checkpoint.metadata import Box, ShardSpec, StoredChunk, covers
from paddle_ucx.checkpoint.planning.load import plan_load
from tests.processes import python

SHAPES = st.lists(st.integers(0, 5), max_size=3).map(tuple)


@st.composite
def boxes(draw, shape):
    edges = [sorted(draw(st.integers(0, size)) for _ in range(2)) for size in shape]
    return Box(tuple(start for start, _ in edges), tuple(end - start for start, end in edges))


@st.composite
def grids(draw, shape):
    cuts = [sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))}) for size in shape]
    return [
        Box(tuple(start for start, _ in cell), tuple(end - start for start, end in cell))
        for cell in product(*map(pairwise, cuts))
    ]


@given(SHAPES, st.data())
def test_boxes_cover_a_shape_if_each_element_is_in_one(shape, data):
    grid = data.draw(grids(shape))
    assert covers(shape, grid)
    changed = grid[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes(shape), max_size=2))
    counts = np.zeros(shape, int)
    for box in changed:
        counts[box.slices] += 1
    assert covers(shape, changed) == (counts == 1).all()


@given(SHAPES, st.data())
def test_any_box_is_filled_once_from_any_grid_of_chunks(shape, data):
    whole = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
    chunks = [StoredChunk(box, None, 0, "I64") for box in data.draw(grids(shape))]
    spec = ShardSpec(shape, data.draw(boxes(shape)), tuple(data.draw(st.integers(0, 2)) for _ in shape))
    filled = Box(spec.local_offset, spec.box.shape)
    local = np.zeros(filled.end, int)
    for item in plan_load("w", spec, chunks):
        assert not item.box.size or item.box.intersection(item.chunk.box) == item.box
        local[Box(item.local_offset, item.box.shape).slices] += whole[item.box.slices]
    assert np.array_equal(local[filled.slices], whole[spec.box.slices])
    assert local.sum() == whole[spec.box.slices].sum()


def test_the_planners_need_no_paddle():
    planners = "from paddle_ucx.checkpoint.planning import byte_ranges, keys, load, save"
    python("-c", f"import sys; sys.modules['paddle'] = None; {planners}")
