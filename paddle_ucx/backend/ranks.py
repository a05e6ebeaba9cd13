"""This process's rank, and its position in fleet's topology."""

import os
from typing import Any

import paddle
from paddle.distributed import fleet

Topology = tuple[tuple[str, int], ...]

_SET_BY_LAUNCH = "PADDLE_TRAINER", "PADDLE_MASTER", "PADDLE_CURRENT_", "PADDLE_GLOBAL_", "PADDLE_LOCAL_"
_PROCESS = os.getpid()


def environment_without_launch() -> dict[str, str]:
    """For a new process that has this rank's device, and is not a rank of the job."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_SET_BY_LAUNCH)}


def rank() -> int:
    return int(paddle.distributed.get_rank())


def is_fork() -> bool:
    """Whether this process has only inherited the rank's connections."""
    return os.getpid() != _PROCESS


def world_size() -> int:
    return int(paddle.distributed.get_world_size())


def topology() -> Topology:
    """Fleet's axes that have several ranks, outermost first. Without fleet all ranks are replicas."""
    groups: Any = getattr(fleet.fleet, "_hcg", None)
    if hasattr(groups, "topology"):  # in static graph mode fleet keeps no grid
        grid = groups.topology()
        axes = {name: int(grid.get_dim(name)) for name in grid.get_hybrid_group_names()}
        if hasattr(groups, "get_context_parallel_world_size"):  # the grid of expert parallelism omits it
            axes.setdefault("context", int(groups.get_context_parallel_world_size()))
    else:
        axes = {"data": world_size()}
    return tuple((name, size) for name, size in axes.items() if size > 1)


def tensor_parallel_group() -> list[int]:
    if "model" not in dict(topology()):
        return [rank()]
    return list(fleet.get_hybrid_communicate_group().get_model_parallel_group().ranks)


def is_first_replica() -> bool:
    """Whether it is one of the ranks that hold the first copy of the model between them."""
    if not {"model", "pipe"} & dict(topology()).keys():
        return not rank()
    position = fleet.get_hybrid_communicate_group().topology().get_coord(rank())._asdict()
    return not any(index for axis, index in position.items() if axis not in ("model", "pipe"))


def data_replicas() -> tuple[int, int]:
    """How many groups of ranks train on different samples, and the number of this rank's."""
    groups: Any = getattr(fleet.fleet, "_hcg", None)
    if not hasattr(groups, "topology"):
        return world_size(), rank()
    # Context parallelism takes its ranks out of the sharding group, and they split one sample.
    options = {"with_context_parallel": True} if "context" in dict(topology()) else {}
    shards, shard = (
        groups.get_sharding_parallel_world_size(**options),
        groups.get_sharding_parallel_rank(**options),
    )
    return groups.get_data_parallel_world_size() * shards, groups.get_data_parallel_rank() * shards + shard


def is_pipeline() -> bool:
    return "pipe" in dict(topology())


def pipeline_stage() -> int:
    return int(fleet.get_hybrid_communicate_group().get_stage_id()) if is_pipeline() else 0


def sharding_position() -> int:
    is_sharded = "sharding" in dict(topology())
    return int(fleet.get_hybrid_communicate_group().get_sharding_parallel_rank()) if is_sharded else 0


def have_group() -> bool:
    return world_size() > 1 and bool(paddle.distributed.is_initialized())
