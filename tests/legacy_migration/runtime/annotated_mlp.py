"""An MLP with annotations for two ranks. As a script, with FOLDER CASE..., it trains the references.

A case is a key of LAYOUTS. With `-amp` it scales the loss, and with `-mixed-amp` for gradients of two dtypes.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import auto

import legacy_migration
from tests.legacy_migration.runtime.cpu_collectives import gradients_in_two_dtypes
from tests.legacy_migration.runtime.old_models import Mlp, adamw, float16, points, strategy

RANKS = paddle.distributed.get_world_size()


class Annotated(Mlp):
    def __init__(self, annotate):
        super().__init__()
        self.annotate = annotate

    def forward(self, x):
        self.annotate(self, x)
        return super().forward(x)


def shard_weights(model, x):
    mesh = auto.ProcessMesh(np.arange(RANKS).reshape(-1, 2).tolist(), dim_names=["data", "model"])
    auto.shard_tensor(x, mesh, ["data", None])
    auto.shard_tensor(model.first.weight, mesh, [None, "model"])
    auto.shard_tensor(model.second.weight, mesh, ["model", None])


def two_stages(model, x, order=(0, 1)):
    meshes = [auto.ProcessMesh([rank], dim_names=["data"]) for rank in order]
    auto.shard_tensor(x, meshes[0], ["data", None])
    auto.shard_tensor(model.first.weight, meshes[0], [None, None])
    auto.shard_tensor(model.second.weight, meshes[1], [None, None])


class ShardedByShardOp(Mlp):
    def forward(self, x):
        with auto.ProcessMesh([0, 1], dim_names=["model"]):
            hidden = auto.shard_op(self.first, None, [[None, None]], [[None, "model"]])(x)
        return self.second(paddle.tanh(hidden))


def pipeline(schedule, micro_batches, annotate=two_stages):
    return Annotated(annotate), {"pipeline": {"accumulate_steps": micro_batches, "schedule_mode": schedule}}


LAYOUTS = {
    "tensor": lambda: (Annotated(shard_weights), {}),
    "shard_op": lambda: (ShardedByShardOp(), {}),
    "stages": lambda: (Annotated(two_stages), {}),
    "pipeline": lambda: pipeline("FThenB", 2),
    "1F1B": lambda: pipeline("1F1B", 4),
    "eager_and_descending": lambda: pipeline("Eager1F1B", 4, lambda model, x: two_stages(model, x, (1, 0))),
    "short_1F1B": lambda: pipeline("1F1B", 1),
    "data": lambda: (Mlp(), {}),
    **{f"sharding{n}": lambda n=n: (Mlp(), {"sharding": {"stage": n, "degree": RANKS}}) for n in (1, 2, 3)},
}


def overflow_in_one_corner(model, rows):
    """Make a corner of the first weight's gradient overflow in the first step. Only one rank sees it."""
    with paddle.no_grad():
        model.first.weight[0], model.second.weight[6:] = 0, 0
    rows.columns[0][0, 0] = 1e37


def _train(case, folder, load):
    (model, fields), rows = LAYOUTS[case.split("-")[0]](), points(24)
    if case.endswith("-amp"):
        fields["amp"] = float16(level="o2", decr_every_n_nan_or_inf=1)
        if not load:
            overflow_in_one_corner(model, rows)
    model.second.bias.optimize_attr["learning_rate"] = 0.5
    engine = auto.Engine(model, nn.MSELoss(), adamw(model), strategy=strategy(**fields), new_executor=False)
    if load:
        engine.load(folder / "first")
    engine.fit(rows, batch_size=8, verbose=0)
    logs = engine.evaluate(points(8), batch_size=8, verbose=0)
    engine.save(folder / ("second" if load else "first"))
    return np.mean(logs["loss"]).item() if "loss" in logs else None


def train_save_and_continue(case, folder):
    """Returns the evaluation loss before and after continuing. A stage without the loss gives None."""
    losses = []
    for load in False, True:
        with (
            paddle.utils.unique_name.guard(),
            gradients_in_two_dtypes() if "mixed" in case else nullcontext(),
        ):
            losses.append(_train(case, folder, load))
        if RANKS > 1:
            paddle.distributed.barrier()
    return losses


if __name__ == "__main__":
    legacy_migration.install()
    for case in sys.argv[2:]:
        folder = Path(sys.argv[1], case)
        (folder / "losses.json").write_text(json.dumps(train_save_and_continue(case, folder)))
