"""What a background save computes without Paddle: pickles, and whether tensors are finite."""

from collections import OrderedDict

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import tensors
from paddle_ucx.checkpoint.io import finite
from paddle_ucx.checkpoint.io.pickle_writer import TensorPickle
from paddle_ucx.checkpoint.io.staging import Staging
from tests.samples import assert_same, noise

FLOATS = ["bfloat16", "float16", "float32", "float64"]


def weights():
    matrix = paddle.to_tensor(noise(30, 7))
    cast = {dtype: matrix.astype(dtype) for dtype in [*FLOATS, "int64", "bool", "float8_e4m3fn"]}
    return OrderedDict(
        cast, turned=matrix.transpose([1, 0]), empty=matrix[:0], number=matrix[0, 0], tied=cast["bool"]
    )


def write(state, path):
    file = TensorPickle(state)
    path.write_bytes(b"".join(map(bytes, file.buffers(file.memories, Staging().read))))
    return path


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"LR_Scheduler": {"last_epoch": 3}},
        {"master_weights": {"w": paddle.ones([3])}, "steps": [1, None]},
    ],
    ids=["model", "optimizer", "with master weights"],
)
def test_paddle_reads_what_it_reads_from_its_own_pickle(tmp_path, others):
    paddle.save(state := weights() | others, str(tmp_path / "theirs"))
    options = {"return_numpy": True, "keep_name_table": True}
    ours, theirs = (
        paddle.load(str(path), **options) for path in (write(state, tmp_path / "ours"), tmp_path / "theirs")
    )
    np.testing.assert_equal(dict(ours), dict(theirs))
    assert [(key, getattr(ours[key], "dtype", 0)) for key in ours] == [
        (key, getattr(theirs[key], "dtype", 0)) for key in theirs
    ]


def test_our_loader_reads_it(tmp_path):
    state = {"w": paddle.to_tensor(noise(300, 70)), "b": paddle.to_tensor(noise(3))}
    assert_same(
        ucx.load(write(state, tmp_path / "model_state.pdparams")), {"w": noise(300, 70), "b": noise(3)}
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [0.0, -0.0, "largest", "lowest", np.inf, -np.inf, np.nan, -np.nan])
def test_finite_agrees_with_numpy(dtype, value):
    largest = paddle.finfo(getattr(paddle, dtype)).max
    number = {"largest": largest, "lowest": -largest}.get(value, value)
    memory = tensors.memory_of(paddle.to_tensor(noise(4, 5)).astype(dtype))
    memory.array()[2, 3] = number
    assert finite.are_finite([memory]) == np.isfinite(number)
