"""A tied weight that one process holds once, and that two pipeline stages each have a copy of."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

import paddle_ucx as ucx
from tests.launching import runs_on
from tests.samples import assert_same, noise, values
from tests.state.layouts import in_one_process, job

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(world size|topology) changed"),
    runs_on(job("pipeline")),
]


class Table(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Linear(4, 8)

    @property
    def table(self):
        return self.words.weight

    def forward(self, inputs):
        return self.words(inputs)


class Head(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = self.create_parameter([4, 8])

    def forward(self, hidden):
        return paddle.matmul(hidden, self.table, transpose_y=True)


def plain(is_tied=True):
    model = nn.Sequential(Table(), nn.Linear(8, 8), nn.Linear(8, 8), Head())
    if is_tied:
        model[3].table = model[0].table
    return model, paddle.optimizer.AdamW(0.01, parameters=model.parameters())


def pipeline():
    ends = [SharedLayerDesc("tie", kind, shared_weight_attr="table") for kind in (Table, Head)]
    middle = [LayerDesc(nn.Linear, 8, 8) for _ in range(2)]
    model = PipelineLayer([ends[0], *middle, ends[1]], num_stages=2, loss_fn=nn.MSELoss())
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)


def train(model, optimizer, steps):
    losses, inputs = [], paddle.to_tensor(noise(6, 4))
    for _ in range(steps):
        if hasattr(model, "train_batch"):
            losses.append(model.train_batch([inputs, inputs], optimizer).item())
            continue
        (loss := nn.functional.mse_loss(model(inputs), inputs)).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def continue_alone(folder, expected):
    (model, optimizer), (loaded, _) = plain(), plain()
    ucx.resume(folder, model, optimizer)
    ucx.load_into(loaded, folder)
    assert_same(loaded.state_dict(), {key: values(weight) for key, weight in model.state_dict().items()})
    moment = optimizer._accumulators["moment1"][model[0].table.name]
    assert_same(moment, values(ucx.load(folder, "optimizer")["shared_layers.tie.table/moment1_0"]))
    np.testing.assert_allclose(train(model, optimizer, 3), expected, 1e-5)
    with pytest.raises(ucx.CheckpointError, match="lacks"):
        ucx.resume(folder, *plain(is_tied=False))


def save_alone(folder, is_tied):
    model, optimizer = plain(is_tied)
    train(model, optimizer, 2)
    twin, other = plain(is_tied)
    ucx.save(folder, model, optimizer)
    ucx.resume(folder, twin, other)
    ucx.save(folder, model, optimizer, train(twin, other, 6))


def test_it_moves_to_two_stages_and_back(tmp_path):
    in_one_process(save_alone, tmp_path / "plain", True)
    model, optimizer = pipeline()
    expected = ucx.resume(tmp_path / "plain", model, optimizer)
    np.testing.assert_allclose(train(model, optimizer, 3), expected[:3], 1e-5)
    ucx.save(tmp_path / "stages", model, optimizer)
    in_one_process(continue_alone, tmp_path / "stages", expected[3:])


def test_weights_that_were_trained_apart_are_not_tied(tmp_path):
    in_one_process(save_alone, tmp_path / "plain", False)
    with pytest.raises(ucx.CheckpointError, match="their stored values differ"):
        ucx.resume(tmp_path / "plain", *pipeline())
