"""Files whose metadata says how their tensors make up the model's."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import paddle_ucx as ucx
from tests.samples import DATA, assert_same, noise


def test_version_1_still_opens():
    sample = DATA / "training" / "layout"
    assert_same(ucx.load(sample), dict(np.load(sample.with_suffix(".npz"))))


def write(path, blocks, version=1):
    record = {"version": version, "tensors": {"w": {"shape": [2, 3, 8], "blocks": blocks}}}
    save_file({"a": noise(4, 2, 3), "b": noise(2, 3, 4)}, path, metadata={"ucx_layout": json.dumps(record)})
    return path


FIRST = [[0, 0, 0], [2, 3, 4], "a", [0, 0, 0], [1, 2, 0]]
SECOND = [[0, 0, 4], [2, 3, 4], "b", [0, 0, 0], [0, 1, 2]]


def test_a_slice_crosses_blocks_with_other_axes(tmp_path):
    whole = np.concatenate([noise(4, 2, 3).transpose(1, 2, 0), noise(2, 3, 4)], axis=2)
    path = write(tmp_path / "model.safetensors", [FIRST, SECOND])
    assert_same(ucx.load(path), {"w": whole})
    sliced = ucx.load(path, slices={"w": ucx.Slice.column(1, 2, fused=2)})
    assert_same(sliced, {"w": whole[..., [2, 3, 6, 7]]})


@pytest.mark.parametrize(
    "blocks",
    [
        [],
        [FIRST],
        [FIRST, FIRST],
        [FIRST, [*SECOND[:2], "c", *SECOND[3:]]],
        [FIRST, [*SECOND[:3], [0, 0, 1], SECOND[4]]],
        [FIRST, [*SECOND[:4], [0, 1, 1]]],
        [FIRST, "b"],
    ],
)
def test_blocks_that_do_not_fill_their_tensor_are_refused(tmp_path, blocks):
    with pytest.raises(ucx.CheckpointError, match="does not fit its tensors"):
        ucx.load(write(tmp_path / "model.safetensors", blocks))


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(ucx.CheckpointError, match="Upgrade paddle-ucx"):
        ucx.load(write(tmp_path / "model.safetensors", [FIRST, SECOND], version=2))
