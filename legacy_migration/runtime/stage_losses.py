"""The training loss on the pipeline stages that do not compute it."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from legacy_migration.runtime.layout import Layout
from paddle_ucx.backend import ranks


class RunLogs(dict[str, Any]):
    """A run's logs. As on 2.6, only the last stage's list a loss: loops ask `"loss" in logs` to find it.

    A callback that was written for one rank reads `logs["loss"]` on every stage, and gets the run's mean.
    """

    mean_loss: np.float32 | None = None

    def __missing__(self, key: str) -> np.float32:
        if key != "loss" or self.mean_loss is None:
            raise KeyError(key)
        return self.mean_loss

    def after(self, **first: object) -> "RunLogs":
        logs = RunLogs({**first, **self})
        logs.mean_loss = self.mean_loss
        return logs


def share_loss(logs: RunLogs, layout: Layout) -> None:
    """One number from each rank of the last stage to its peers. Earlier stages end their run later anyway."""
    last = layout.last_mesh.process_ids
    others = sorted(
        {tuple(mesh.process_ids) for mesh in layout.meshes if set(mesh.process_ids).isdisjoint(last)}
    )
    for stage in others:
        if ranks.rank() in last:
            loss = paddle.to_tensor([np.mean(np.array(logs["loss"]), dtype="float32")])
            dist.send(loss, stage[last.index(ranks.rank())])
        elif ranks.rank() in stage:
            dist.recv(loss := paddle.zeros([1], "float32"), last[stage.index(ranks.rank())])
            logs.mean_loss = loss.numpy()[0]
