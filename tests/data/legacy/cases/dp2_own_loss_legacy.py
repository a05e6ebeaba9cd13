"""Paddle 2.6.2: two replicas, and a model that returns its own loss. Each rank prints its losses."""
import json
import os

from common import *
from paddle.distributed.fleet import auto

if paddle.__version__.startswith("2."):  # CPU-only workaround for 2 ranks
    from paddle.distributed.auto_parallel.static.process_group import ProcessGroup

    os.environ.pop("POD_NAME", None)
    ProcessGroup.instantiate = lambda self: None
    paddle.distributed.gloo_init_parallel_env(paddle.distributed.get_rank(), 2, "127.0.0.1:" + os.environ["JOB_GLOO_PORT"])
paddle.enable_static()


class Scoring(Net):
    def forward(self, x, y):
        auto.shard_tensor(x, auto.ProcessMesh([0, 1], dim_names=["dp"]), ["dp", None])
        auto.shard_tensor(y, auto.ProcessMesh([0, 1], dim_names=["dp"]), ["dp", None])
        return paddle.mean(paddle.square(super().forward(x) - y))


model = Scoring()
engine = auto.Engine(model, lambda loss: loss, paddle.optimizer.SGD(0.05, parameters=model.parameters()), cluster=cluster)
print(json.dumps(fit(engine, train_sample_split=2)))
