"""The communicators of static programs, on the devices for which Paddle does not make them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.auto_parallel.static.process_group import ProcessGroup

from paddle_ucx.backend import groups, places, ranks, rendezvous


def join() -> None:
    if ranks.world_size() > 1 and not dist.is_initialized():
        groups.give_gloo_groups_own_stores()
        dist.init_parallel_env()


@contextmanager
def while_building() -> Iterator[None]:
    if ranks.world_size() == 1 or places.kind_of(places.current_device()) in ("gpu", "xpu"):
        yield
        return
    with (
        patch.object(ProcessGroup, "instantiate", _instantiate),
        patch.object(paddle._legacy_C_ops, "barrier", lambda *_: None),
    ):
        yield


def _instantiate(group: Any) -> None:
    # Group 0 is the world's, which has its communicator.
    if not group._is_instantiate and group.id and group.nranks > 1 and ranks.rank() in group.ranks:
        arguments = rendezvous.connected_store(), str(group.id), group.local_rank(ranks.rank()), group.nranks
        if groups.is_gloo():
            core.CommContextManager.create_gloo_comm_context(*arguments)
        else:
            core.CommContextManager.create_xccl_comm_context(*arguments, places.kind_of(places.current_device()))
    group._is_instantiate = True
