"""Exports of what real tensor-parallel ranks have saved."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_ucx as ucx
from tests.launching import Job, runs_on
from tests.samples import assert_same, noise, reference

TWO = Job(2, dist.init_parallel_env)


def save_columns(folder, arrays, rank):
    """As `sharded_state_dict` describes a column-parallel layer."""
    state = {}
    for key, (gate, up) in arrays.items():
        local = np.concatenate([np.split(half, 2, -1)[rank] for half in (gate, up)], -1)
        *rows, width = local.shape
        offset = (*(0 for _ in rows), rank * width)
        state[key] = dist.ShardedWeight(key, paddle.to_tensor(local), local.shape, (*rows, 2 * width), offset)
    dist.save_state_dict(state, str(folder))
    dist.barrier()


@runs_on(TWO)
def test_each_ranks_gate_and_up_projection_in_a_flex_checkpoint_are_regrouped(tmp_path):
    rank = dist.get_rank()
    shapes = {"mlp.up_gate_proj.weight": (3, 4), "mlp.up_gate_proj.bias": (4,)}
    arrays = {key: (noise(*shape), noise(*shape, seed=1)) for key, shape in shapes.items()}
    expected = {key: np.concatenate(halves, -1) for key, halves in arrays.items()}
    save_columns(tmp_path / "c/model_state", arrays, rank)
    assert_same(reference(ucx.export(tmp_path / "c", tmp_path / f"e{rank}")), expected)
    quarter = ucx.load(tmp_path / "c", slices={"*": ucx.Slice.column(3, 4, fused=2)})
    assert_same(quarter, {key: values[..., [3, 7]] for key, values in expected.items()})


@runs_on(TWO)
def test_outside_a_trainers_folder_a_fused_name_must_be_declared(tmp_path):
    key, halves = "mlp.gate_up_proj.weight", (noise(3, 4), noise(3, 4, seed=1))
    save_columns(tmp_path / "c", {key: halves}, dist.get_rank())
    for read in ucx.load, lambda path: ucx.export(path, tmp_path / "e"):
        with pytest.raises(ucx.CheckpointError, match=r"gate_up_proj\.weight.*fused projections.*slices="):
            read(tmp_path / "c")
    whole = np.concatenate(halves, -1)
    assert_same(ucx.load(tmp_path / "c", slices={key: ucx.Slice.column(0, 1, 2)}), {key: whole})
    as_stored = whole[:, [0, 1, 4, 5, 2, 3, 6, 7]]
    assert_same(ucx.load(tmp_path / "c", slices={key: ucx.Slice.column(0, 1)}), {key: as_stored})


@runs_on(TWO)
def test_a_tensor_that_exists_only_for_each_rank_is_refused_by_name(tmp_path):
    shard = paddle.create_parameter([2, 2], "float32")
    shard.set_value(noise(2, 2, seed=dist.get_rank()))
    shard.is_distributed = True
    ucx.save(tmp_path / "c", {"whole": paddle.ones([2]), "unknown": shard})
    with pytest.raises(ucx.CheckpointError, match="'unknown' were saved for each rank apart"):
        ucx.export(tmp_path / "c", tmp_path / "e")
