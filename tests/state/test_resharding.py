"""Tensor-parallel checkpoints at other degrees."""

from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)

import paddle_ucx as ucx
from paddle_ucx.backend import groups
from tests.launching import runs_on
from tests.samples import DATA, assert_same
from tests.state.jobs import adamw, weights
from tests.state.layouts import in_one_process, job

TWO = job("tensor")


class Network(nn.Layer):
    """With `fused`, each rank holds [its gate, its up], which is not a slice of [gate, up]."""

    def __init__(self, fused=False):
        super().__init__()
        width, self.fused = 16 if fused else 8, fused
        if paddle.distributed.get_world_size() == 1:
            embedding, column, row = nn.Embedding(12, 4), nn.Linear(4, width), nn.Linear(8, 4)
        else:
            embedding = VocabParallelEmbedding(12, 4)
            column = ColumnParallelLinear(4, width, has_bias=True, gather_output=False)
            row = RowParallelLinear(8, 4, input_is_parallel=True)
        self.embedding, self.down = embedding, row
        self.add_sublayer("gate_up" if fused else "up", column)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        if self.fused:
            gate, up = self.gate_up(hidden).chunk(2, -1)
            return self.down(gate.tanh() * up)
        return self.down(self.up(hidden).tanh())


def gate_up_slices():
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    return {"gate_up.*": ucx.Slice.column(group.rank, group.nranks, fused=2)}


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        tokens = paddle.to_tensor([[0, 3, 5, 6, 8, 11]])
        loss = (model(tokens) - tokens.unsqueeze(-1).astype("float32") / 10).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
        losses.append(loss.item())
    return losses


def trained(fused):
    paddle.seed(1)
    model = Network(fused)
    groups.broadcast_from_first_replica(model)
    optimizer = adamw(model)
    train(model, optimizer, 4)
    return model, optimizer


def continue_alone(folder, fused, expected):
    """Also saves the state again, as whole tensors."""
    model = Network(fused)
    optimizer = adamw(model)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        assert ucx.resume(folder, model, optimizer) == {"step": 4}
    ucx.save(folder.with_name("whole"), model, optimizer)
    np.testing.assert_allclose(train(model, optimizer, 4), expected, 1e-5)


@runs_on(TWO, slow=[job("tensor", mlu=True), job("tensor", ranks=4, replicas=2)])
@pytest.mark.parametrize("fused", [False, True])
def test_tensor_parallel_2_resumes_in_one_process_and_back(tmp_path, fused):
    model, optimizer = trained(fused)
    slices = gate_up_slices() if fused else None
    ucx.save(tmp_path / "c", model, optimizer, {"step": 4}, slices=slices)
    expected = train(model, optimizer, 4)
    in_one_process(continue_alone, tmp_path / "c", fused, expected)
    for part in "model", "optimizer":
        assert_same(ucx.load(tmp_path / "c", part), weights(ucx.load(tmp_path / "whole", part)))

    resumed = Network(fused)
    optimizer = adamw(resumed)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(tmp_path / "whole", resumed, optimizer, slices=slices)
    assert train(resumed, optimizer, 4) == expected


def refuse_fused(folder):
    model = Network(fused=True)
    before = weights(model)
    with pytest.raises(
        ucx.CheckpointError, match=r"'gate_up.bias', 'gate_up.weight' were saved for each rank"
    ):
        ucx.resume(folder, model)
    assert_same(model.state_dict(), before)


@runs_on(TWO)
def test_a_weight_that_may_be_fused_is_never_joined_by_guess(tmp_path, caplog):
    model, optimizer = trained(fused=True)
    ucx.save(tmp_path / "c", model, optimizer)
    assert ("Declare them with slices=" in caplog.text) == (paddle.distributed.get_rank() == 0)
    expected = train(model, optimizer, 2)
    ucx.resume(tmp_path / "c", model, optimizer)
    assert train(model, optimizer, 2) == expected
    with pytest.raises(ucx.CheckpointError, match=r"gate_up\.weight.*nothing declares"):
        ucx.load(tmp_path / "c")
    assert ucx.load(tmp_path / "c", keys="down.*")["down.weight"].shape == [8, 4]
    in_one_process(refuse_fused, tmp_path / "c")


def column(width):
    return ColumnParallelLinear(4, width, has_bias=False, gather_output=False)


def row(width):
    return RowParallelLinear(width, 4, input_is_parallel=True)


@runs_on(TWO)
def test_a_fused_weight_is_not_taken_for_plain_by_another_rows_width_or_in_a_wrapper(tmp_path):
    model = nn.LayerDict(
        {
            "flat": nn.Sequential(column(16), nn.GLU(), row(8), column(16), nn.GELU(), row(16)),
            "attention": nn.LayerDict({"q": column(8), "kv": nn.Sequential(column(8)), "out": row(8)}),
        }
    )
    ucx.save(tmp_path / "c", model)
    fused = ["attention.kv.0.weight", "flat.0.weight"]
    with pytest.raises(ucx.CheckpointError, match=f"tensors {fused[0]!r}, {fused[1]!r} were saved for each"):
        ucx.load(tmp_path / "c")


@runs_on(TWO)
def test_a_weight_that_was_declared_fused_is_never_cut_as_a_plain_one(tmp_path):
    model = nn.Sequential(column(8), row(8))
    slices = {"0.weight": ucx.Slice.column(paddle.distributed.get_rank(), 2, fused=2)}
    ucx.save(tmp_path / "c", model, slices=slices)
    saved = weights(model)
    with mock.patch("paddle_ucx.state.checkpoint_reader.ranks"):  # so that it finds another layout
        with pytest.raises(ucx.CheckpointError, match=r"'0.weight' were saved as fused weights"):
            ucx.resume(tmp_path / "c", model)
        ucx.resume(tmp_path / "c", model, slices=slices)
    assert_same(model.state_dict(), saved)


@runs_on(TWO)
def test_a_slice_may_be_made_of_numpy_integers(tmp_path):
    rank = np.int64(paddle.distributed.get_rank())
    slices = {"w": ucx.Slice.row(rank, np.int64(2), np.array([1, 1]))}
    ucx.save(tmp_path / "c", {"w": paddle.to_tensor([rank, rank + 2])}, slices=slices)
    assert ucx.load(tmp_path / "c")["w"].tolist() == [0, 1, 2, 3]


@runs_on(TWO)
def test_a_buffer_that_differs_among_tensor_parallel_ranks_is_not_taken_for_whole(tmp_path):
    model = Network()
    model.register_buffer("slopes", paddle.full([2], paddle.distributed.get_rank(), "float32"))
    ucx.save(tmp_path / "c", model)
    with pytest.raises(ucx.CheckpointError, match="'slopes' were saved for each rank"):
        ucx.load(tmp_path / "c")


@runs_on(TWO)
@pytest.mark.parametrize("version", [1, 2])
def test_stored_samples_resume_at_their_layout(version):
    assert_continues_sample(version)


@runs_on(slow=[job("tensor", ranks=4)])
@pytest.mark.filterwarnings("ignore:.*world size changed")
def test_tensor_parallel_2_resumes_at_4():
    assert_continues_sample(2, slices=gate_up_slices())


@pytest.mark.filterwarnings("ignore:.*world size changed")
def test_only_version_2_says_how_shards_join():
    assert_continues_sample(2)
    with pytest.raises(ucx.CheckpointError, match="on model 2, and its manifest does not say"):
        assert_continues_sample(1)


def assert_continues_sample(version, slices=None):
    folder, model = DATA / "training" / f"tensor-parallel-v{version}", Network(fused=True)
    optimizer = adamw(model)
    next_losses = ucx.resume(folder, model, optimizer, slices=slices)
    np.testing.assert_allclose(train(model, optimizer, 3), next_losses, 1e-5)
