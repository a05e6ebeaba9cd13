"""Process groups."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple, Protocol

import paddle
from paddle.distributed import collective, fleet
from paddle.distributed.parallel import sync_params_buffers

from paddle_ucx._util import patching
from paddle_ucx.backend import places, ranks, store, tensors
from paddle_ucx.backend.protocols import Layer, internals


class Group(Protocol):
    """A `paddle.distributed` process group."""

    ranks: list[int]


class CommTask(Protocol):
    """A send or a receive that has been posted."""

    def is_completed(self) -> bool: ...
    def wait(self) -> object: ...


def backend() -> str:
    return str(collective._default_backend)


def is_gloo() -> bool:
    return backend() == "gloo"


class TransferRules(NamedTuple):
    """How a back end carries sends and receives."""

    communicators: int  # that two neighbors get. With 0 they use fleet's pipeline group.
    has_own_streams: bool


def transfer_rules() -> TransferRules:
    if backend() in ("gloo", "nccl"):
        return TransferRules(4, has_own_streams=not is_gloo())
    if backend() == "bkcl":
        return TransferRules(0, has_own_streams=False)
    # These make the host wait for one communicator before it uses another. HCCL reserves 400 MB for each.
    return TransferRules(0 if device_kind() in ("mlu", "sdaa") else 1, has_own_streams=True)


def device_kind() -> str:
    return places.kind_of(places.current_device())


def broadcast_from_first_replica(model: Layer) -> None:
    """Broadcast the parameters and buffers along the axes of data parallelism and of sharding."""
    hcg = getattr(fleet.fleet, "_hcg", None)
    if hcg is None:
        replicas = [None] if ranks.world_size() > 1 else []
    else:
        axes = hcg.get_sharding_parallel_group(), hcg.get_data_parallel_group()
        replicas = [group for group in axes if group.nranks > 1]
    for group in replicas:
        sync_params_buffers(model, group, group.ranks[0] if group else 0, fuse_params=False)


def new_pair(first: int, second: int) -> Group:
    """A group of two ranks. Every rank of the job must make it."""
    group: Group = paddle.distributed.new_group([first, second])
    return group


class P2PEndpoint:
    """This rank's end of one direction between two ranks of a group."""

    def __init__(self, group: Group, sender: int, receiver: int) -> None:
        self._group = internals(group)
        self.is_sender = ranks.rank() == sender
        self.peer = receiver if self.is_sender else sender
        self._peer_in_group = group.ranks.index(self.peer)

    def post(self, memory: tensors.Memory) -> CommTask:
        """Send or receive. On gloo this blocks. On a device it returns a task on the group's stream."""
        group = self._group.process_group
        # As bytes: each back end lacks some dtypes, and then ends the process or sends the wrong amount.
        if not (is_gloo() and memory.dtype == "float32"):
            memory = tensors.view(memory, (memory.nbytes,), "uint8")
        post = group.send if self.is_sender else group.recv
        task: CommTask = post(memory.tensor, self._peer_in_group, False)
        return task


@cache
def give_gloo_groups_own_stores() -> None:
    """All gloo groups use the same keys, so in one store a rank can read an earlier group's addresses."""
    patching.wrap(collective, _new_process_group_impl=_with_own_store)


def _with_own_store(
    create: Callable[..., object],
    backend: str,
    default_store: object,
    rank: int,
    size: int,
    name: str,
    *more: object,
    **named: object,
) -> object:
    if backend != "gloo":
        return create(backend, default_store, rank, size, name, *more, **named)
    with own_store(name, rank, size) as group_store:
        return create(backend, group_store, rank, size, name, *more, **named)


def own_store(name: str, rank: int, size: int) -> AbstractContextManager[object]:
    """A TCPStore in which the members of one group meet, and no others. It is a part of the job's store."""
    group = f"groups/{name}/{size}"
    # A name comes again after destroy_process_group, and keys cannot be deleted.
    meeting = store.shared().add(f"{group}/meetings/{rank}", 1)
    return store.prefixed(f"{group}/{meeting}")
