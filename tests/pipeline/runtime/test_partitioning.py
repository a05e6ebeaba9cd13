"""`partition`, on a clock that only the layers advance."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import WeightGradStore

import paddle_ucx as ucx
from paddle_ucx.backend import descriptions
from paddle_ucx.pipeline.runtime import layer_costs
from paddle_ucx.pipeline.runtime.microbatches import Batch
from tests.launching import runs_on
from tests.pipeline import models
from tests.pipeline.comparing import Comparison, stage_count
from tests.pipeline.jobs import ONE, TENSOR_MLUS, TWO, TWO_MLUS
from tests.pipeline.models import WIDTH, Dense, sentences, squared_error, vectors, word_loss
from tests.processes import ROOT

SAMPLE = np.ones((2, 1024, WIDTH), "float32")
clock = SimpleNamespace(seconds=0.0)


@pytest.fixture(autouse=True)
def _own_clock(monkeypatch):
    monkeypatch.setattr(layer_costs, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))


def spend(seconds):
    clock.seconds += seconds


class Spending(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, costs):
        context.costs = costs
        spend(costs[0])
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        costs = context.costs
        spend(costs[1])
        WeightGradStore.put(lambda: spend(costs[2]))
        return gradient


class Costly(Dense):
    def __init__(self, *costs):
        super().__init__()
        self.costs = costs or (1, 1, 1)

    def forward(self, x):
        return Spending.apply(super().forward(x), self.costs)


def dear_loss(outputs, targets):
    return squared_error(Spending.apply(outputs, (4, 4, 4)), targets)


def loads(cut):
    sizes = np.diff(cut)
    return [sizes[0] + sizes[3], sizes[1] + sizes[2]]


@runs_on(ONE, slow=[TWO_MLUS])
def test_each_layers_passes_and_memory_are_measured():
    frozen = Dense()
    frozen.linear.weight.stop_gradient = frozen.linear.bias.stop_gradient = True
    layers = [frozen, LayerDesc(Costly, 1, 2, 3), paddle.tanh, LayerDesc(Costly, 5, 0, 1)]
    sample = Batch(*map(paddle.to_tensor, SAMPLE))
    measured = layer_costs.measure_layers(layers, sample, [dear_loss])
    assert [layer[:3] for layer in measured] == [(0, 0, 0), (1e3, 2e3, 3e3), (0, 0, 0), (9e3, 4e3, 5e3)]
    parameters, activation = WIDTH * WIDTH + WIDTH, SAMPLE[0].nbytes
    assert [layer.state_bytes for layer in measured] == [4 * parameters, 16 * parameters, 0, 16 * parameters]
    assert [layer.output_bytes for layer in measured] == [activation] * 3 + [4]
    # In activations: an output, and with gradients the input of the linear layer and of tanh's derivative.
    assert [round(layer.activation_bytes / activation) for layer in measured[:3]] == [1, 2, 1]


@runs_on(TWO, slow=[TWO_MLUS, TENSOR_MLUS])
def test_the_first_rank_gets_fewer_layers_for_its_dear_loss_and_all_ranks_agree():
    layers = [LayerDesc(Costly, *[1 + paddle.distributed.get_rank() / 100] * 3)] * 12
    cut = ucx.pipeline.partition(layers, list(SAMPLE), loss_fn=dear_loss, micro_batches=16)
    paddle.distributed.all_gather_object(cuts := [], cut)
    assert cuts == [cut] * paddle.distributed.get_world_size()
    assert loads(cut) == [4, 8]
    assert loads(ucx.pipeline.partition(layers, SAMPLE[0], micro_batches=16)) == [6, 6]


@runs_on(TWO)
def test_a_memory_limit_outranks_speed():
    layers = [LayerDesc(Costly)] * 12
    options = {"loss_fn": dear_loss, "micro_batches": 16}
    with pytest.raises(ucx.PipelineError, match="the cut that needs least has"):
        ucx.pipeline.partition(layers, list(SAMPLE), memory_limit=1000, **options)
    assert (
        loads(ucx.pipeline.partition(layers, list(SAMPLE), memory_limit=34 * SAMPLE[0].nbytes, **options))[1]
        < 8
    )


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_transformer_trains_at_its_measured_cut():
    layers = models.transformer(stage_count() + 3, head=models.tied(models.Head))
    cut = ucx.pipeline.partition(layers, next(sentences(0, 1)), loss_fn=word_loss, max_activations=8)
    Comparison(layers, word_loss, sentences, layer_options={"seg_method": cut}, max_activations=8).step(5)


@runs_on(ONE)
def test_measuring_leaves_no_trace():
    first, calls = nn.Linear(WIDTH, WIDTH), []
    first.weight._register_backward_hook(lambda: calls.append(1))
    normed = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))
    given = nn.Sequential(first, nn.BatchNorm1D(WIDTH), nn.Dropout(), normed)
    layers = [given, LayerDesc(nn.Linear, WIDTH, WIDTH), lambda x: x @ first.weight]
    before = {key: tensor.numpy() for key, tensor in given.state_dict().items()}
    with paddle.utils.unique_name.guard(), ucx.rng.fork():
        expected = paddle.rand([2]).tolist(), nn.Linear(2, 2).weight.name
    with paddle.utils.unique_name.guard(), paddle.no_grad():
        ucx.pipeline.partition(layers, next(vectors(0, 1)), loss_fn=nn.MSELoss())
        assert (paddle.rand([2]).tolist(), nn.Linear(2, 2).weight.name) == expected
    assert [parameter.grad for parameter in given.parameters()] == [None] * len(given.parameters())
    assert not calls
    np.testing.assert_equal({key: tensor.numpy() for key, tensor in given.state_dict().items()}, before)


@runs_on(ONE)
def test_layers_that_share_a_weight_stay_on_ranks_that_keep_it_equal():
    local, shared, layer = LocalSharedLayerDesc("a", Dense), SharedLayerDesc("a", Dense), Dense()
    other = LayerDesc(Dense)
    assert descriptions.on_one_rank([shared, other, shared, shared]) == []
    assert descriptions.on_one_rank([shared, local, shared, layer, shared, local, layer, other]) == [
        [2, 4],
        [1, 5],
        [3, 6],
    ]


@runs_on(TWO)
def test_a_stored_cut_is_kept_until_the_job_changes(tmp_path):
    def cut(loss_fn, count=12, **options):
        layers, path = [LayerDesc(Costly)] * count, tmp_path / "output" / "cut.json"
        return ucx.pipeline.partition(layers, list(SAMPLE), loss_fn=loss_fn, path=path, **options)

    first, measured_until = cut(dear_loss, micro_batches=16), clock.seconds
    assert cut(squared_error, micro_batches=16) == first
    assert clock.seconds == measured_until
    assert loads(cut(squared_error, micro_batches=15)) == [6, 6] != loads(first)
    assert len(cut(dear_loss, ranks=3)) == 7
    assert cut(dear_loss, 5)[-1] == 5
    assert json.loads((tmp_path / "output" / "cut.json").read_text())["layers"] == ["Costly"] * 5


STORED = ROOT / "tests" / "data" / "cuts" / "version_1.json"


def _from_file(path):
    return ucx.pipeline.partition([LayerDesc(Costly)] * 6, SAMPLE[0], path=path, ranks=2, micro_batches=8)


@runs_on(ONE)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_read(tmp_path, encoding):
    (tmp_path / "cut.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert _from_file(tmp_path / "cut.json") == [0, 1, 2, 3, 6]


@runs_on(ONE)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "holds no cut"),
        ({"version": 2}, "version 2.*Upgrade"),
        ({"seg_method": [0, 2, 2, 3, 6]}, "not 5 rising indices from 0 to 6"),
        ({"seg_method": [0, "1", 2, 3, 6]}, "not 5 rising"),
        ({"seg_method": None}, "not 5 rising"),
        (None, "JSON"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, change, message):
    path = shutil.copy(STORED, tmp_path / "cut.json")
    content = json.dumps(json.loads(path.read_text()) | change) if change else "{"
    path.write_text(content)
    with pytest.raises(ucx.PipelineError, match=message):
        _from_file(path)
    assert path.read_text() == content


@runs_on(TWO)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample": SAMPLE[0]}, r"sample.*\[inputs, labels\]"),
        ({"sample": [SAMPLE[0, :, :3], SAMPLE[1]]}, "layer 0, Dense.*fails on the sample"),
        ({"layers": models.dense(3)}, "3 layers"),
        ({"max_activations": 1}, "max_activations"),
        ({"memory_limit": "80GB"}, "memory_limit"),
        ({"ranks": 0}, "ranks"),
    ],
)
def test_bad_arguments_are_refused_on_all_ranks(arguments, message):
    with pytest.raises(ucx.PipelineError, match=message):
        ucx.pipeline.partition(
            **{"layers": models.dense(4), "sample": list(SAMPLE), "loss_fn": dear_loss} | arguments
        )
