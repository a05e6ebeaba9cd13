"""A small model in each parallel layout."""

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import (
    ColumnParallelLinear,
    LayerDesc,
    PipelineLayer,
    RowParallelLinear,
    get_rng_state_tracker,
)
from paddle.distributed.sharding import group_sharded_parallel

from paddle_ucx.backend import groups
from paddle_ucx.distributed.coordinator import current_coordinator
from tests import gloo_support
from tests.launching import Job
from tests.processes import python
from tests.state.jobs import adamw, weights

DEGREES = {
    "data": "dp_degree",
    "sharding": "sharding_degree",
    "split_param": "sharding_degree",
    "tensor": "mp_degree",
    "pipeline": "pp_degree",
}


def start(layout, replicas, tensor=1):
    if paddle.get_device() == "cpu":
        gloo_support.enable_hybrid_parallel()
        groups.give_gloo_groups_own_stores()  # else fleet.init fails now and then on more than two ranks
    strategy = fleet.DistributedStrategy()
    degree = paddle.distributed.get_world_size() // (replicas * tensor)
    strategy.hybrid_configs = {"dp_degree": replicas, "mp_degree": tensor} | {DEGREES[layout]: degree}
    strategy.hybrid_configs["sharding_configs"].split_param = layout == "split_param"
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 3}
    fleet.init(is_collective=True, strategy=strategy)


def job(layout, ranks=2, mlu=False, replicas=1, tensor=1):
    name = f"{layout}{ranks // replicas}{f'x{replicas}' * (replicas > 1)}{'-mlu' * mlu}"
    arguments = {"layout": layout, "replicas": replicas, "tensor": tensor}
    return Job(ranks, start, arguments, mlu=mlu, name=name + f"-tensor{tensor}" * (tensor > 1))


DATA_PARALLEL = job("data")


def in_one_process(function, folder, *arguments):
    """Call it in a new process that is no rank. Rank 0 gets its log, and the others wait for it."""
    call = f"{function.__name__}(Path({str(folder)!r}), *{arguments!r})"
    script = f"from pathlib import Path; from {function.__module__} import {function.__name__}; {call}"
    return current_coordinator().run(
        "test", lambda: None if paddle.distributed.get_rank() else python("-c", script).stderr
    )


class LocalDropout(nn.Layer):
    def forward(self, inputs):
        with get_rng_state_tracker().rng_state():
            return nn.functional.dropout(inputs, 0.3)


def stack():
    return [
        LayerDesc(nn.Linear, 4, 8),
        LayerDesc(nn.Dropout, 0.3),
        LayerDesc(nn.Linear, 8, 8),
        LayerDesc(nn.Linear, 8, 4),
    ]


def network(layout):
    if layout == "tensor":
        column = ColumnParallelLinear(4, 8, has_bias=True, gather_output=False)
        return nn.Sequential(column, LocalDropout(), RowParallelLinear(8, 4, input_is_parallel=True))
    if layout == "pipeline":
        return PipelineLayer(stack(), num_stages=2, loss_fn=nn.MSELoss())
    # Each replica has batch statistics of its own.
    norm = nn.BatchNorm1D(512) if layout == "data" else nn.Identity()
    return nn.Sequential(nn.Linear(4, 512), norm, nn.Dropout(0.3), nn.Linear(512, 4))


def build(layout, seed):
    paddle.seed(seed)
    np.random.seed(seed + (0 if layout in ("tensor", "pipeline") else paddle.distributed.get_rank()))
    model = network(layout)
    if layout in ("os_g", "p_g_os"):
        return group_sharded_parallel(model, adamw(model), layout, segment_size=1024)[:2]
    return fleet.distributed_model(model), fleet.distributed_optimizer(adamw(model))


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        inputs = paddle.to_tensor(np.random.randn(6, 4).astype("float32"))
        if hasattr(model, "train_batch"):
            loss = model.train_batch([inputs, inputs], optimizer)
        else:
            loss = (model(inputs) - inputs).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
        optimizer._learning_rate.step()
        losses.append(loss.item())
    return losses


def local_weights(model):
    state = model.state_dict().items()
    return weights(
        {key.removeprefix("_layers."): getattr(tensor, "fw_storage", tensor) for key, tensor in state}
    )
