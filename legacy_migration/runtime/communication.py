"""The communicators of static programs, which Paddle does not make on the CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.auto_parallel.static.process_group import ProcessGroup, get_all_process_groups

from legacy_migration.errors import MigrationError
from paddle_ucx.backend import groups, ranks


def join() -> None:
    if ranks.world_size() > 1:
        groups.give_gloo_groups_own_stores()
        if not dist.is_initialized():
            dist.init_parallel_env()


def while_building() -> AbstractContextManager[Any]:
    return patch.object(ProcessGroup, "instantiate", _on_gloo) if groups.is_gloo() else nullcontext()


def _on_gloo(group: Any) -> None:
    # Sends and receives have no kernel here, and say so.
    reducing = [one.ranks for one in get_all_process_groups() if _is_own(one) and one._group_type != "p2p"]
    if len(reducing) > 1:
        raise MigrationError(
            "process_mesh",
            f"it needs the groups {reducing}, and on the CPU Paddle would use one of them for all",
            "Use GPUs or XPUs, or a mesh with one axis",
        )
    if not group._is_instantiate and _is_own(group):
        position = group.local_rank(ranks.rank()), group.nranks
        # Each rank numbers its groups by itself, so different ones would meet under the same keys.
        with groups.own_store(f"static {group.ranks}", *position) as store:
            core.CommContextManager.create_gloo_comm_context(store, str(group.id), *position)
    group._is_instantiate = True


def _is_own(group: Any) -> bool:
    """Group 0 is the world's, which has its communicator."""
    return bool(group.id and group.nranks > 1 and ranks.rank() in group.ranks)
