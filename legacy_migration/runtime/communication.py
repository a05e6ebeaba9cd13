"""Joining the ranks, and the communicators of static programs, which Paddle does not create on the CPU."""

import secrets
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.auto_parallel.static.process_group import ProcessGroup, get_all_process_groups

from legacy_migration.errors import MigrationError
from paddle_ucx._util import patching
from paddle_ucx.backend import groups, ranks


def join() -> None:
    if ranks.world_size() > 1:
        groups.give_gloo_groups_own_stores()
        if not dist.is_initialized():
            dist.init_parallel_env()


@cache
def job_id() -> int:
    """A random number that all ranks share. The first call is a collective."""
    number = secrets.randbits(63)
    if ranks.world_size() == 1:
        return number
    tensor = paddle.to_tensor([number], "int64")
    dist.broadcast(tensor, 0)
    return int(tensor.item())


def gloo_communicators() -> AbstractContextManager[None]:
    """Paddle's `instantiate` knows only accelerators, and raises on the CPU."""
    if not groups.is_gloo():
        return nullcontext()
    return patching.replaced(ProcessGroup, instantiate=_instantiate_on_gloo)


def _instantiate_on_gloo(group: ProcessGroup) -> None:
    _require_one_collective_group()
    if not group._is_instantiate and _needs_communicator(group):
        position = group.local_rank(ranks.rank()), group.nranks
        # Each rank numbers its groups by itself, so in one store different groups would use the same keys.
        with groups.own_store(f"static {group.ranks}", *position) as store:
            core.CommContextManager.create_gloo_comm_context(store, str(group.id), *position)
    group._is_instantiate = True


def _require_one_collective_group() -> None:
    # Point-to-point groups are left out: their operators have no CPU kernel, and Paddle says so.
    collective_groups = [
        group.ranks
        for group in get_all_process_groups()
        if _needs_communicator(group) and group._group_type != "p2p"
    ]
    if len(collective_groups) > 1:
        raise MigrationError(
            "process_mesh",
            f"it needs the groups {collective_groups}, and on the CPU Paddle would use one of them for all",
            "Use GPUs or XPUs, or a mesh with one axis",
        )


def _needs_communicator(group: ProcessGroup) -> bool:
    """Group 0 is the world, which has one already."""
    return bool(group.id and group.nranks > 1 and ranks.rank() in group.ranks)
