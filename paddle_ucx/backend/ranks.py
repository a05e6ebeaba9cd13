"""This process's place among the ranks."""

import paddle
from paddle.distributed import fleet

Topology = tuple[tuple[str, int], ...]


def rank() -> int:
    return int(paddle.distributed.get_rank())


def world_size() -> int:
    return int(paddle.distributed.get_world_size())


def topology() -> Topology:
    """Fleet's axes that have several ranks, outermost first. Without fleet all ranks are replicas."""
    if groups := getattr(fleet.fleet, "_hcg", None):
        grid = groups.topology()
        axes = [(name, int(grid.get_dim(name))) for name in grid.get_hybrid_group_names()]
    else:
        axes = [("data", world_size())]
    return tuple((name, size) for name, size in axes if size > 1)


def first_of_tensor_parallel_group() -> int:
    if "model" not in dict(topology()):
        return rank()
    return int(fleet.get_hybrid_communicate_group().get_model_parallel_group_src_rank())


def true_on_all(holds: bool) -> bool:
    """A collective call, once the ranks have a process group."""
    if world_size() == 1 or not paddle.distributed.is_initialized():
        return holds
    with paddle.base.dygraph.guard():
        failures = paddle.to_tensor([0 if holds else 1], "int32")
        paddle.distributed.all_reduce(failures)
        return not failures.item()
