"""The pipeline beside data, sharding, tensor and sequence parallelism."""

import random
import time
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet, get_rank
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

import paddle_ucx as ucx
from paddle_ucx.backend import groups
from tests import gloo_support
from tests.launching import runs_on
from tests.pipeline import emulator_support, models
from tests.pipeline.back_ends import RULES, back_end
from tests.pipeline.comparing import (
    Comparison,
    ReferenceModel,
    hcg,
    local_layers,
    pp_config,
    stage_count,
    v_shaped,
)
from tests.pipeline.jobs import DATA, DATA_MLUS, SHARDING, TENSOR, TENSOR_MLUS
from tests.pipeline.models import WIDTH, rows, squared_error, vectors, word_loss

# Each back end, and NCCL with passes that synchronize the device.
each_back_end = pytest.mark.parametrize(
    ("name", "synchronizes"), [*((name, False) for name in RULES), ("nccl", True)]
)


@pytest.fixture
def _without_fallback():
    """A kernel that falls back to the CPU makes the host wait, which keeps the ranks in step."""
    paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
    yield
    paddle.set_flags({"FLAGS_enable_api_kernel_fallback": True})


def _disturb(layers, synchronizes):
    """Make each rank come to its passes at different times."""
    pauses = random.Random(get_rank())

    def pause(*_):
        time.sleep(0.01 * pauses.random())
        if synchronizes:
            paddle.device.synchronize()

    def in_both_directions(layer, inputs, output):
        pause()
        output.register_hook(pause)

    for layer in local_layers(layers).values():
        layer.register_forward_post_hook(in_both_directions)


@runs_on(DATA)
def test_dp_comm_overlap():
    gloo_support.enable_hybrid_parallel()
    with pp_config("dp_comm_overlap", True):
        comparison = Comparison(models.dense(stage_count()), squared_error, vectors)
        comparison.step(4)


@pytest.mark.slow
@pytest.mark.usefixtures("_without_fallback")
@runs_on(DATA_MLUS)
@each_back_end
def test_dp_comm_overlap_on_each_back_end(name, synchronizes):
    emulator_support.enable_device_features()
    # On a custom device Paddle adds a gradient into new memory, outside the fused buffer.
    with back_end(name), pp_config("dp_comm_overlap", True), pp_config("release_gradients", True):
        comparison = Comparison(models.dense(stage_count()), squared_error, rows)
        _disturb(comparison.layers, synchronizes)
        for _ in range(2):
            comparison.step(4)


@runs_on(SHARDING)
def test_sharding_stage_1():
    comparison = Comparison(models.dense(stage_count()), squared_error, vectors)
    for _ in range(2):
        comparison.step(5, gradients=False)


class ParallelMlp(nn.Layer):
    def __init__(self, parallel, fused):
        super().__init__()
        options = {"has_bias": True, "fuse_matmul_bias": fused}
        column = partial(fleet.meta_parallel.ColumnParallelLinear, gather_output=False, **options)
        row = partial(fleet.meta_parallel.RowParallelLinear, input_is_parallel=True, **options)
        self.up, self.down = (
            (column if parallel else nn.Linear)(WIDTH, 24),
            (row if parallel else nn.Linear)(24, WIDTH),
        )

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(x)))


def shard_of(parameter, full):
    rank = hcg().get_model_parallel_rank()
    return np.split(full, 2, parameter.split_axis)[rank] if parameter.is_distributed else full


def copy_shards(comparison):
    for ours, theirs in comparison.pairs:
        ours.set_value(shard_of(ours, theirs.numpy()))


def _tensor_parallel(data, fused, **options):
    plain, parallel = (
        models.dense(stage_count(), ParallelMlp, parallel=is_parallel, fused=fused)
        for is_parallel in (False, True)
    )
    return Comparison(
        parallel, squared_error, data, reference=ReferenceModel(plain), prepare=copy_shards, **options
    )


def _gradient_order(comparison):
    """A list that gets the names of the last local layer's parameters, as their gradients are computed."""
    last, order = local_layers(comparison.layers)[stage_count() - 1 - hcg().get_stage_id()], []
    for name, parameter in last.named_parameters():
        parameter.register_hook(lambda _, name=name: order.append(name))
    return order


@runs_on(TENSOR_MLUS, slow=[TENSOR])
def test_tensor_parallel_linears_are_split(current_job):
    emulator_support.enable_device_features() if current_job.mlu else gloo_support.enable_hybrid_parallel()
    comparison = _tensor_parallel(vectors, fused=current_job.mlu)  # only a device has the fused kernel
    order = _gradient_order(comparison)
    for _ in range(2):
        comparison.step(5, shard=shard_of)
    assert order[:2] == ["down.bias", "up.bias"], "the weights' gradients were not deferred"


@pytest.mark.slow
@pytest.mark.usefixtures("_without_fallback")
@runs_on(TENSOR_MLUS)
@each_back_end
@pytest.mark.parametrize("max_activations", [None, 10])
def test_tensor_parallel_on_each_back_end(name, synchronizes, max_activations):
    with back_end(name):
        comparison = _tensor_parallel(rows, fused=False, max_activations=max_activations)
        _disturb(comparison.layers, synchronizes)
        for _ in range(4):
            comparison.step(6, shard=shard_of)


@runs_on(TENSOR_MLUS)
def test_tensor_parallel_peers_post_in_one_order():
    """Different orders would hang only now and then, so the orders themselves are compared."""

    def recording(endpoint, memory, post=groups.P2PEndpoint.post):
        orders[-1].append("send" if endpoint.is_sender else "receive")
        return post(endpoint, memory)

    layers, orders, of_peers = v_shaped(models.dense(stage_count()), squared_error), [], []
    _disturb(layers, False)
    for layer in local_layers(layers).values():
        layer.register_forward_pre_hook(lambda *_: orders[-1].append("pass"))
    model = ucx.pipeline.distributed_model(layers)
    with mock.patch.object(groups.P2PEndpoint, "post", recording):
        for _ in range(4):
            orders.append([])
            model.forward_backward_pipeline(vectors(0, 4))
    paddle.distributed.all_gather_object(of_peers, orders, hcg().get_model_parallel_group())
    assert of_peers[0] == of_peers[1]
    assert orders[1] == orders[2] == orders[3]
    assert Counter(orders[1]) == {"send": 8, "receive": 8, "pass": 8}


class SequenceMlp(nn.Layer):
    """In parallel, the stages hand on their ranks' halves of the rows. The gate is also used directly."""

    def __init__(self, parallel, is_first, is_last, fused):
        super().__init__()
        options = {"has_bias": True, "fuse_matmul_bias": fused}
        column = partial(sequence.ColumnSequenceParallelLinear, gather_output=False, **options)
        row = partial(sequence.RowSequenceParallelLinear, input_is_parallel=True, **options)
        self.gate = nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.up = (column if parallel else nn.Linear)(WIDTH, 24)
        self.down = (row if parallel else nn.Linear)(24, WIDTH)
        self.scatters, self.gathers = parallel and is_first, parallel and is_last
        if parallel:
            sequence.mark_as_sequence_parallel_parameter(self.gate.weight)

    def forward(self, x):
        x = sequence.ScatterOp.apply(x) if self.scatters else x
        x = x + self.down(paddle.tanh(self.up(self.gate(x) + self.gate.weight.mean(0))))
        return sequence.GatherOp.apply(x) if self.gathers else x


@runs_on(TENSOR_MLUS)
@pytest.mark.parametrize("fused", [False, True])
def test_sequence_parallel_linears_are_split(fused):
    def prepare(comparison):
        copy_shards(comparison)
        sequence.register_sequence_parallel_allreduce_hooks(comparison.layers, 5, False)

    emulator_support.enable_device_features()
    ends = [(stage == 0, stage == stage_count() - 1) for stage in range(stage_count())]
    plain, parallel = (
        [LayerDesc(SequenceMlp, is_parallel, *end, fused) for end in ends] for is_parallel in (False, True)
    )
    comparison = Comparison(
        parallel, squared_error, vectors, reference=ReferenceModel(plain), prepare=prepare
    )
    order = _gradient_order(comparison)
    for _ in range(2):
        comparison.step(5, shard=shard_of)
    assert set(order[3:5]) == {"up.weight", "down.weight"}, "the weights' gradients were not deferred"


@runs_on(TENSOR_MLUS)
def test_a_tied_sequence_parallel_weight_is_refused():
    layers = v_shaped(models.transformer(stage_count()), word_loss)
    for parameter in layers.parameters():
        sequence.mark_as_sequence_parallel_parameter(parameter)
    with pytest.raises(ucx.PipelineError, match="hooks of a sequence parallel one expect one"):
        ucx.pipeline.distributed_model(layers)
