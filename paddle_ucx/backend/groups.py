"""Process groups."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import collective, fleet
from paddle.distributed.parallel import sync_params_buffers

from paddle_ucx.backend import network, ranks, store, tensors
from paddle_ucx.patching import around

_STORE_SECONDS = 900
_PORT_TRIES = 5
# Each backend lacks some of the others, and gloo then ends the process.
_SENT_AS_THEY_ARE = {"bfloat16", "float16", "float32", "int32", "int64"}


def backend() -> str:
    return str(collective._default_backend)


def is_gloo() -> bool:
    return backend() == "gloo"


def broadcast_from_first_replica(model: Any) -> None:
    """Its parameters and buffers, along the axes of data parallelism and of sharding."""
    grid = getattr(fleet.fleet, "_hcg", None)
    if grid is None:
        replicas = [None] if ranks.world_size() > 1 else []
    else:
        axes = grid.get_sharding_parallel_group(), grid.get_data_parallel_group()
        replicas = [group for group in axes if group.nranks > 1]
    for group in replicas:
        sync_params_buffers(model, group, group.ranks[0] if group else 0, fuse_params=False)


class OneWay:
    """A group of two ranks that carries bytes from one to the other. Every rank of the job must make it."""

    def __init__(self, sender: int, receiver: int) -> None:
        self._group = paddle.distributed.new_group([sender, receiver])
        self.is_sender = ranks.rank() == sender
        self.peer = receiver if self.is_sender else sender
        self._peer_in_group = int(self.peer > ranks.rank())

    def post(self, memory: tensors.Memory) -> Any:
        """Send or receive. On gloo this blocks. On a card it returns a task on the group's stream."""
        group = self._group.process_group
        tensor = memory.tensor if memory.dtype in _SENT_AS_THEY_ARE else tensors.as_bytes(memory)
        return (group.send if self.is_sender else group.recv)(tensor, self._peer_in_group, False)


@cache
def give_gloo_groups_own_stores() -> None:
    """They all meet under the same keys, so in one store a rank can read the last group's addresses."""
    collective._new_process_group_impl = around(collective._new_process_group_impl, _with_own_store)


def _with_own_store(
    create: Callable[..., Any],
    backend: str,
    given: Any,
    rank: int,
    size: int,
    name: str,
    *more: Any,
    **named: Any,
) -> Any:
    if backend != "gloo":
        return create(backend, given, rank, size, name, *more, **named)
    with own_store(name, rank, size) as meeting_place:
        return create(backend, meeting_place, rank, size, name, *more, **named)


@contextmanager
def own_store(name: str, rank: int, size: int) -> Iterator[Any]:
    """For the members of one group, served by its first until all have met."""
    key, server, shared = f"paddle_ucx/store/{name}", None, store.shared().client
    if rank == 0:
        server, port = _serve()
        shared.set(key, f"{network.own_host()}:{port}")
    host, _, port_text = shared.get(key).decode().rpartition(":")
    client = core.TCPStore(host, int(port_text), False, 0, _STORE_SECONDS)
    network.send_without_delay(int(port_text))
    yield client
    if shared.add(f"{key}/met", 1) == size:
        shared.set(f"{key}/all", "met")
    if server:
        # One that lived on could abort its process at exit: see `store._Exit`.
        shared.wait(f"{key}/all")


def _serve(tries: int = _PORT_TRIES) -> tuple[Any, int]:
    """The store cannot tell which port it got, so it is given one that was free a moment ago."""
    with network.listen() as probe:
        port = probe.getsockname()[1]
    try:
        return core.TCPStore("127.0.0.1", port, True, 0, _STORE_SECONDS), port
    except (OSError, RuntimeError, ValueError):
        if tries == 1:
            raise
        return _serve(tries - 1)
