"""Annotated jobs, which 2.6.2 cannot run on a CPU. They must train as they do on one rank.

Usage: parallel_job.py RESULTS CASE...  A rank writes RESULTS/CASE.RANK.json.
CASE-amp scales the loss, and CASE-mixed-amp does so for gradients of two dtypes.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle
from old_models import Mlp, adamw, float16, points, strategy
from paddle import nn
from paddle.distributed.fleet import auto

from tests.legacy import static_gaps

static_gaps.fill(Path(sys.argv[1]), several_groups=False)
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


def two_stages(model, x, order=(0, 1)):
    meshes = [auto.ProcessMesh([rank], dim_names=["data"]) for rank in order]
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


def pipeline(schedule, micro_batches, annotate=two_stages):
    return Annotated(annotate), {"pipeline": {"accumulate_steps": micro_batches, "schedule_mode": schedule}}


CASES = {
    "tensor": lambda: (Annotated(cut_weights), {}),
    "shard_op": lambda: (cut_by_shard_op(), {}),
    "stages": lambda: (Annotated(two_stages), {}),
    "pipeline": lambda: pipeline("FThenB", 2),
    "1F1B": lambda: pipeline("1F1B", 4),
    "eager_and_descending": lambda: pipeline("Eager1F1B", 4, lambda model, x: two_stages(model, x, (1, 0))),
    "short_1F1B": lambda: pipeline("1F1B", 1),
    "data": lambda: (Mlp(), {}),
    "merge": lambda: (Mlp(), {"gradient_merge": {"k_steps": 2}}),
    **{f"sharding{n}": lambda n=n: (Mlp(), {"sharding": {"stage": n, "degree": RANKS}}) for n in (1, 2, 3)},
}


def overflow_in_one_corner(model, rows):
    """Of the first weight's gradient, in the first step. One stage, share or shard alone sees it."""
    with paddle.no_grad():
        model.first.weight[0], model.second.weight[6:] = 0, 0
    rows.columns[0][0, 0] = 1e37


def trained(case, folder, load):
    (model, fields), rows = CASES[case.split("-")[0]](), points(24)
    if case.endswith("-amp"):
        fields["amp"] = float16(level="o2", decr_every_n_nan_or_inf=1)
        if not load:
            overflow_in_one_corner(model, rows)
    model.second.bias.optimize_attr["learning_rate"] = 0.5
    engine = auto.Engine(model, nn.MSELoss(), adamw(model), strategy=strategy(**fields), new_executor=False)
    if load:
        engine.load(folder / f"{case}-first")
    engine.fit(rows, batch_size=8, verbose=0)
    logs = engine.evaluate(points(8), batch_size=8, verbose=0)
    engine.save(folder / f"{case}-{'second' if load else 'first'}")
    return np.mean(logs["loss"]).item() if "loss" in logs else None


for case in sys.argv[2:]:
    losses = []
    for load in False, True:
        dtypes = static_gaps.in_two_dtypes() if "mixed" in case else nullcontext()
        with paddle.utils.unique_name.guard(), dtypes:
            losses.append(trained(case, Path(sys.argv[1]), load))
        if RANKS > 1:
            paddle.distributed.barrier()
    Path(sys.argv[1], f"{case}.{paddle.distributed.get_rank()}.json").write_text(json.dumps(losses))
