"""One small model, cut by each kind of parallelism. All ranks train on the same batch, so all cuts agree."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear
from paddle.distributed.sharding import group_sharded_parallel
from paddle.incubate.distributed.models.moe import MoELayer

import paddle_ucx as ucx
from tests.samples import noise

WIDTH, HIDDEN, EXPERTS = 6, 36, 4


class Network(nn.Layer):
    """Its sizes leave flat ranges that end within rows, and ranks that hold only padding."""

    def __init__(self, is_parallel=False):
        super().__init__()
        self.first = nn.Linear(4, WIDTH)
        if is_parallel:
            self.gate_up = ColumnParallelLinear(WIDTH, 2 * HIDDEN, has_bias=True, gather_output=False)
            self.down = RowParallelLinear(HIDDEN, 4, input_is_parallel=True)
        else:
            self.gate_up, self.down = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, 4)

    def forward(self, inputs):
        gate, up = self.gate_up(self.first(inputs)).chunk(2, -1)
        return self.down(gate.tanh() * up)


class SumOfRanks(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, values):
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient.clone()


class Mixture(MoELayer):
    """Paddle's layer with a forward pass for the CPU, which lacks its kernels. Experts get all tokens."""

    def __init__(self, group):
        count = EXPERTS // (group.nranks if group else 1)
        experts = nn.LayerList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count))
        super().__init__(4, experts, {"type": "naive", "top_k": 1}, group)
        for parameter in self.gate.parameters():
            parameter.stop_gradient = True

    def forward(self, inputs):
        first, scores = len(self.experts) * (self.group.rank if self.group else 0), self.gate.gate(inputs)
        own = sum(scores[:, [first + index]] * expert(inputs) for index, expert in enumerate(self.experts))
        return SumOfRanks.apply(own) if self.group else own


def tensor_group():
    is_fleet = hasattr(fleet.fleet, "_hcg")
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group() if is_fleet else None
    return group if group and group.nranks > 1 else None


def slices(kind):
    group = tensor_group() if kind != "whole" else None
    return {"gate_up.*": ucx.Slice.column(group.rank, group.nranks, fused=2)} if group else None


def on_mesh(model, shape, placements):
    """`placements` has those of the two linear weights that are cut."""
    mesh = dist.ProcessMesh(np.arange(dist.get_world_size()).reshape(shape), [*"xy"][: len(shape)])
    for name, layer in model.named_children():
        for kind, parameter in list(layer.named_parameters()):
            chosen = placements.get(f"{name}.{kind}", [dist.Replicate()] * len(shape))
            setattr(layer, kind, dist.shard_tensor(parameter, mesh, chosen))
    return mesh


def build(kind, seed=0, dtype="float32"):
    """The model and its optimizer, as a script has them."""
    paddle.seed(seed)
    ranks = dist.get_world_size()
    if kind in ("experts", "all experts"):
        paddle.base.core.nccl_version = lambda: 22000  # the layer asks for it on any device
        model = nn.Sequential(Mixture(dist.get_group() if kind == "experts" else None), nn.Linear(4, 4))
    else:
        model = Network(is_parallel=kind == "fleet" and tensor_group() is not None)
    model.to(dtype=dtype)
    if kind == "mesh":
        cuts = [dist.Shard(0), dist.Shard(1)] if ranks == 4 else [dist.Shard(1)]
        on_mesh(model, [2, 2] if ranks == 4 else [ranks], {"gate_up.weight": cuts, "down.weight": cuts[::-1]})
    elif kind == "mesh with sharding":
        mesh = on_mesh(model, [ranks], {})
    optimizer = paddle.optimizer.AdamW(
        0.01, parameters=model.parameters(), multi_precision=dtype != "float32"
    )
    if kind in ("os_g", "p_g_os"):
        return group_sharded_parallel(model, optimizer, kind, segment_size=16)[:2]
    if kind == "mesh with sharding":
        return model, dist.shard_optimizer(optimizer, dist.ShardingStage1("x", mesh))
    if kind == "fleet":
        return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    return model, optimizer


def whole_kind(kind):
    return "all experts" if kind == "experts" else "whole"


def train(model, optimizer, steps):
    losses, inputs = [], paddle.to_tensor(noise(6, 4)).astype(model.parameters()[0].dtype)
    for _ in range(steps):
        loss = (model(inputs).astype("float32") - inputs.astype("float32")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses
