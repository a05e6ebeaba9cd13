"""Files from other frameworks, whose conventions must be read and never guessed."""

import json

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import save_file

import paddle_ucx as ucx
from tests.samples import assert_same, noise, write_file

BITS = np.array([1000, 50000], "uint16")


@pytest.mark.parametrize("layout", ["pt", "mlx", "tf", "flax"])
def test_another_frameworks_u16_holds_integers(tmp_path, layout):
    path = write_file(tmp_path / "w", {"ids": BITS}, layout)
    for dtype in None, "float32", "bfloat16":
        assert_same(ucx.load(path, dtype=dtype), {"ids": BITS.astype("int32")})
    ucx.load_into(target := {"ids": paddle.zeros([2], "int64")}, path)
    assert target["ids"].tolist() == [1000, 50000]
    for dtype in "bfloat16", "float32", "int16":
        with pytest.raises(ucx.CheckpointError, match="stored as uint16"):
            ucx.load_into({"ids": paddle.zeros([2], dtype)}, path)


@pytest.mark.parametrize("layout", ["np", "pd"])
def test_paddles_u16_holds_bfloat16(tmp_path, layout):
    path = write_file(tmp_path / "w", {"w": BITS}, layout)
    assert_same(ucx.load(path), {"w": BITS.view(ml_dtypes.bfloat16)})


def test_without_a_format_the_reader_says_what_u16_holds(tmp_path):
    save_file({"w": BITS}, path := tmp_path / "w")
    assert_same(ucx.load(path, dtype="bfloat16"), {"w": BITS.view(ml_dtypes.bfloat16)})
    for dtype, expected in ("bfloat16", BITS.view(ml_dtypes.bfloat16)), ("int32", BITS.astype("int32")):
        ucx.load_into(target := {"w": paddle.zeros([2], dtype)}, path)
        assert_same(target, {"w": expected})
    for load in lambda: ucx.load(path), lambda: ucx.load_into({"w": paddle.zeros([2])}, path):
        with pytest.raises(ucx.CheckpointError, match="integers or bfloat16"):
            load()


@pytest.mark.parametrize("layout", ["mlx", "tf", "flax", "torch", "PT", ""])
def test_an_unknown_format_needs_transpose_for_linear_weights(tmp_path, layout):
    path = write_file(tmp_path / "model.safetensors", {"weight": noise(3, 3)}, layout)
    linear, embedding = nn.Linear(3, 3, bias_attr=False), nn.Embedding(3, 3)
    for load in ucx.load_into, lambda target, path: ucx.resume(path.parent, target, reseed=1):
        for target in linear, linear.state_dict():
            with pytest.raises(ucx.CheckpointError, match=f"format {layout!r} does not tell"):
                load(target, path)
    for transpose, expected in (True, noise(3, 3).T), (False, noise(3, 3)):
        ucx.load_into(linear, path, transpose=transpose)
        assert_same(linear.weight, expected)
    ucx.load_into(embedding, path)
    assert_same(embedding.weight, noise(3, 3))


@pytest.mark.parametrize(
    ("index", "shard"),
    [
        ("model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"),
        ("model.safetensors.index.fp16.json", "model-0000{}-of-00002.fp16.safetensors"),
        ("model.fp16.safetensors.index.json", "model-0000{}-of-00002.safetensors"),
        ("model.safetensors.fp16.index.json", "model.fp16-0000{}-of-00002.safetensors"),
        ("diffusion_model.safetensors.index.fp16.json", "diffusion_model.fp16-0000{}-of-00002.safetensors"),
    ],
)
def test_a_variants_index_is_named_and_then_loads(tmp_path, index, shard):
    for number in 1, 2:
        write_file(tmp_path / shard.format(number), {f"k{number}": noise(number)})
    (tmp_path / index).write_text(json.dumps({"weight_map": {f"k{n}": shard.format(n) for n in (1, 2)}}))
    with pytest.raises(ucx.CheckpointError) as caught:
        ucx.load(tmp_path)
    assert caught.value.remedy.endswith(repr(index))
    assert_same(ucx.load(tmp_path / index), {"k1": noise(1), "k2": noise(2)})
