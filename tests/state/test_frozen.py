"""Frozen weights that a checkpoint leaves out."""

import json

import numpy as np
import paddle
import pytest
from paddle import nn
from xxhash import xxh3_64_hexdigest

import paddle_ucx as ucx
from paddle_ucx.state import frozen
from paddle_ucx.state.frozen import FrozenWeights
from tests.launching import CPU, MLU, runs_on
from tests.samples import assert_same, noise
from tests.state.jobs import weights

pytestmark = runs_on(CPU, MLU)


class Probe(nn.Layer):
    """A head on a frozen backbone, which its state_dict leaves out."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone = paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(backbone))
        self.backbone.stop_gradient = True
        self.head = nn.Linear(4, 2)

    def state_dict(self, *arguments, **named):
        return {f"head.{key}": tensor for key, tensor in self.head.state_dict().items()}


def digests(array, position=0):
    known = FrozenWeights()
    known.take(nn.Layer(), {"w": paddle.to_tensor(array)})
    return frozen.packed({"w": known.digests(["w"])["w"]._replace(position=position)})


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64"])
def test_one_changed_element_anywhere_is_refused(tmp_path, dtype):
    backbone = (noise(1300, 1001) * 20).astype(dtype)
    ucx.save(tmp_path / "c", saved := Probe(backbone))
    assert ucx.load(tmp_path / "c").keys() == {"head.weight", "head.bias"}
    ucx.resume(tmp_path / "c", same := Probe(backbone))
    assert_same(same.state_dict(), weights(saved))
    for row in 0, 650, 1299:
        other = backbone.copy()
        other[row, 500] += 1
        with pytest.raises(ucx.CheckpointError, match=r"'backbone' differ.*allow=\['frozen_weights'\]"):
            ucx.resume(tmp_path / "c", Probe(other))


def test_another_dtype_is_named(tmp_path):
    ucx.save(tmp_path / "c", Probe(noise(4, 4)))
    with pytest.raises(ucx.CheckpointError, match="were float32, not float16"):
        ucx.resume(tmp_path / "c", Probe(noise(4, 4, dtype="float16")))


@pytest.mark.parametrize("rows", [slice(0, 1), slice(-1, None)])
def test_a_later_save_notices_that_the_weights_have_changed(tmp_path, rows):
    backbone = noise(300, 300)
    ucx.save(tmp_path / "c", model := Probe(backbone))
    backbone[rows] += 1
    model.backbone.set_value(backbone)
    ucx.save(tmp_path / "c", model)
    ucx.resume(tmp_path / "c", Probe(backbone))
    with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
        ucx.resume(tmp_path / "c", Probe(noise(300, 300)))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("tensor", [noise(12, 6, dtype="float16"), np.ones((12, 6), "float32")])
def test_a_tensor_is_recognized_however_it_is_sharded(tensor, axis):
    def sharded(array, count):
        shards = np.split(array, count, axis)
        return frozen.merged(
            digests(shard.copy(), position) for position, shard in 2 * list(enumerate(shards))
        )

    saved = json.loads(json.dumps(sharded(tensor, 2)))
    other = tensor.copy()
    other[-1, -1] *= 2
    for count in 1, 2, 3:
        assert not frozen.differing(saved, sharded(tensor, count), ["w"])
        assert frozen.differing(saved, sharded(other, count), ["w"]) == ["w"]


@runs_on(CPU)
def test_another_cut_and_replicas_with_their_own_positions_are_recognized():
    def cut(array, axis, replicas=1):
        shards = np.split(array, 2, axis) * replicas
        return frozen.merged(digests(shard.copy(), rank) for rank, shard in enumerate(shards))

    tensor = noise(12, 6)
    other = tensor.copy()
    other[5, 3] *= 2
    for saved in cut(tensor, 0), cut(tensor, 0, replicas=3):
        for replicas in 1, 2, 3:
            assert not frozen.differing(saved, cut(tensor, 1, replicas), ["w"], is_cut_alike=False)
            assert frozen.differing(saved, cut(other, 1, replicas), ["w"], is_cut_alike=False) == ["w"]
    assert frozen.differing(cut(tensor, 0), cut(tensor[::-1], 0), ["w"]) == ["w"]


def test_the_digests_are_those_that_the_format_describes():
    array = np.arange(1_200_000, dtype="int32").reshape(1200, 1000)
    windows = (xxh3_64_hexdigest(array.tobytes()[start : start + 2**22]) for start in (0, 2**22))
    shard = xxh3_64_hexdigest(f"1200,1000:{''.join(windows)}".encode())
    expected = "int32", 1, xxh3_64_hexdigest(shard.encode()), f"{array.sum(dtype='int64'):016x}"
    assert frozen.merged([digests(array)]) == {"w": expected}


@runs_on(CPU)
def test_keys_may_differ_only_for_the_same_values():
    first, second = (frozen.merged([digests(noise(3, 3, seed=seed))])["w"] for seed in (1, 2))
    assert not frozen.differing({"embedding": first}, {"embedding": first, "head": first}, ["embedding"])
    assert frozen.differing({"a": first}, {"a": first, "b": second}, ["a"]) == ["b"]
    assert frozen.differing({"a": first, "b": second}, {"a": first}, ["a", "b"]) == ["b"]
    assert not frozen.differing({"a": first}, {"a": first, "stored": second}, ["a", "stored"])
