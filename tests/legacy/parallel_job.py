"""Annotated jobs, which 2.6.2 cannot run on a CPU. They must train as they do on one rank.

Usage: parallel_job.py RESULTS CASE...  A rank writes RESULTS/CASE.RANK.json.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from old_models import Mlp, adamw, points, strategy
from paddle import nn
from paddle.distributed.fleet import auto

from tests import gloo_gaps

gloo_gaps.fill_static_sends()
RANKS = paddle.distributed.get_world_size()


class Annotated(Mlp):
    def __init__(self, annotate):
        super().__init__()
        self.annotate = annotate if RANKS > 1 else None

    def forward(self, x):
        if self.annotate:
            self.annotate(self, x)
        return super().forward(x)


def cut_weights(model, x):
    mesh = auto.ProcessMesh(np.arange(RANKS).reshape(-1, 2).tolist(), dim_names=["data", "model"])
    auto.shard_tensor(x, mesh, ["data", None])
    auto.shard_tensor(model.first.weight, mesh, [None, "model"])
    auto.shard_tensor(model.second.weight, mesh, ["model", None])


def two_stages(model, x):
    meshes = [
        auto.ProcessMesh(ranks, dim_names=["data"]) for ranks in np.arange(RANKS).reshape(2, -1).tolist()
    ]
    auto.shard_tensor(x, meshes[0], ["data", None])
    auto.shard_tensor(model.first.weight, meshes[0], [None, None])
    auto.shard_tensor(model.second.weight, meshes[1], [None, None])


def cut_by_shard_op():
    class Wrapped(Mlp):
        def forward(self, x):
            if RANKS == 1:
                return super().forward(x)
            with auto.ProcessMesh([0, 1], dim_names=["model"]):
                hidden = auto.shard_op(self.first, None, [[None, None]], [[None, "model"]])(x)
            return self.second(paddle.tanh(hidden))

    return Wrapped()


CASES = {
    "tensor": lambda: (Annotated(cut_weights), {}),
    "shard_op": lambda: (cut_by_shard_op(), {}),
    "stages": lambda: (Annotated(two_stages), {}),
    "pipeline": lambda: (
        Annotated(two_stages),
        {"pipeline": {"accumulate_steps": 2, "schedule_mode": "FThenB"}},
    ),
    "data": lambda: (Mlp(), {}),
    "merge": lambda: (Mlp(), {"gradient_merge": {"k_steps": 2}}),
    **{f"sharding{n}": lambda n=n: (Mlp(), {"sharding": {"stage": n, "degree": RANKS}}) for n in (1, 2)},
}


def trained(case, folder, load):
    model, fields = CASES[case]()
    model.second.bias.optimize_attr["learning_rate"] = 0.5
    engine = auto.Engine(model, nn.MSELoss(), adamw(model), strategy=strategy(**fields), new_executor=False)
    if load:
        engine.load(folder / f"{case}-first")
    engine.fit(points(24), batch_size=8, verbose=0)
    logs = engine.evaluate(points(8), batch_size=8, verbose=0)
    engine.save(folder / f"{case}-{'second' if load else 'first'}")
    return np.mean(logs["loss"]).item() if "loss" in logs else None


for case in sys.argv[2:]:
    losses = []
    for load in False, True:
        with paddle.utils.unique_name.guard():
            losses.append(trained(case, Path(sys.argv[1]), load))
        if RANKS > 1:
            paddle.distributed.barrier()
    Path(sys.argv[1], f"{case}.{paddle.distributed.get_rank()}.json").write_text(json.dumps(losses))
