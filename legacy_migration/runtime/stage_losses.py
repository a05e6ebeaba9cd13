"""The training loss on the pipeline stages that do not compute it."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from legacy_migration.runtime.cpu_sends import channel_between
from legacy_migration.runtime.layout import Layout
from paddle_ucx.backend import groups, ranks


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
            _send(np.mean(np.array(logs["loss"]), dtype="float32"), stage[last.index(ranks.rank())])
        elif ranks.rank() in stage:
            logs.mean_loss = _receive(last[stage.index(ranks.rank())])


def _send(loss: np.float32, receiver: int) -> None:
    """Gloo numbers a group's messages, so in the job's group all ranks would have to send equally often."""
    if groups.is_gloo():
        channel_between(ranks.rank(), receiver).send(paddle.to_tensor([loss])).result()
    else:
        dist.send(paddle.to_tensor([loss]), receiver)


def _receive(sender: int) -> np.float32:
    if groups.is_gloo():
        return np.float32(channel_between(sender, ranks.rank()).receive(np.zeros(1, "float32"))[0])
    dist.recv(loss := paddle.zeros([1], "float32"), sender)
    return np.float32(loss.item())
