"""One of two ranks that train, save, train on, and then do the same again from the checkpoint."""

import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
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

import paddle_ucx as ucx
from tests import gloo_gaps
from tests.plugin_device import fused_buffers
from tests.samples import assert_same
from tests.training.jobs import adamw, weights

LAYOUTS = {
    "data": {"dp_degree": 2},
    "sharding": {"sharding_degree": 2},
    "split_param": {"sharding_degree": 2},
    "os_g": {"sharding_degree": 2},
    "p_g_os": {"sharding_degree": 2},
    "tensor": {"mp_degree": 2},
    "pipeline": {"pp_degree": 2},
}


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


def resident_weights(model):
    state = model.state_dict().items()
    return weights({key.removeprefix("_layers."): getattr(one, "fw_storage", one) for key, one in state})


def load_a_backbone(model, folder):
    """The last stage finds nothing of its own there, and that is right. Other keys are wrong for both."""
    backbone = {"0.weight": paddle.ones([4, 8])}
    ucx.save(folder / "backbone", backbone)
    ucx.save(folder / "prefixed", {f"backbone.{key}": tensor for key, tensor in backbone.items()})
    report = ucx.load_into(model, folder / "backbone", strict=False)
    assert report.loaded_keys == ([] if paddle.distributed.get_rank() else ["0.weight"])
    with pytest.raises(ucx.CheckpointError, match="nothing would be loaded"):
        ucx.load_into(model, folder / "prefixed", strict=False)


def main(layout, folder):
    if paddle.get_device() == "cpu":
        gloo_gaps.fill()
    else:
        fused_buffers.support()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1} | LAYOUTS[layout]
    strategy.hybrid_configs["sharding_configs"].split_param = layout == "split_param"
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 3}
    fleet.init(is_collective=True, strategy=strategy)
    rank = paddle.distributed.get_rank()

    model, optimizer = build(layout, 1)
    train(model, optimizer, 3)
    ucx.save(folder, model, optimizer, {"rank": rank})
    np.savez(folder.with_name(f"weights{rank}"), **resident_weights(model))
    expected = train(model, optimizer, 3)

    resumed, optimizer = build(layout, 50)
    assert ucx.resume(folder, resumed, optimizer) == {"rank": rank}
    assert train(resumed, optimizer, 3) == expected
    assert_same(resident_weights(resumed), resident_weights(model))
    if layout == "pipeline":
        load_a_backbone(resumed, folder.parent)
    print("resumed exactly")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
