"""Broadcasts and reductions of plain bytes and integers, on the process groups that the job has already."""

import threading
from typing import Any

import numpy as np
import paddle
from paddle.distributed import ReduceOp, fleet
from paddle.distributed.communication.group import _get_global_group

from paddle_ucx.backend import copies, groups, places, ranks, tensors
from paddle_ucx.backend.protocols import Array, internals
from paddle_ucx.backend.tensors import Memory

# The axes along which ranks may hold the same tensors. Those of a sharding group have the least in common.
_AXES = "sharding", "moe_sharding", "sep", "dp", "mp"


class Collectives:
    """One process group. Its members must make the same calls, with arrays of the same size.

    Only uint8 and int32 travel, since each back end lacks some other dtype.
    """

    def __init__(self, group: groups.Group) -> None:
        self._group = group
        self.size, self.index = len(group.ranks), group.ranks.index(ranks.rank())
        self.device = places.HOST if internals(group).backend.lower() == "gloo" else places.current_device()

    def broadcast(self, memory: Memory, sender: int) -> None:
        """Of bytes on `device`. Later work on the current stream waits for it, and the host may not."""
        paddle.distributed.broadcast(internals(memory.tensor), self._group.ranks[sender], self._group)

    def broadcast_array(self, data: Array, sender: int) -> Array:
        memory = self._uploaded(data.view(np.uint8))
        self.broadcast(memory, sender)
        return _downloaded(memory).view(data.dtype)

    def sum(self, numbers: Array) -> Array:
        return self._reduce(numbers, ReduceOp.SUM)

    def min(self, numbers: Array) -> Array:
        return self._reduce(numbers, ReduceOp.MIN)

    def _reduce(self, numbers: Array, operation: Any) -> Array:
        memory = self._uploaded(numbers.astype(np.int32))
        paddle.distributed.all_reduce(internals(memory.tensor), operation, self._group)
        return _downloaded(memory).astype(np.int64)

    def _uploaded(self, data: Array) -> Memory:
        memory = tensors.allocate(data.shape, data.dtype.name, self.device)
        if self.device == places.HOST:
            memory.array()[:] = data
        else:
            places.finish_computing()  # queued work may still use the memory that was handed out again
            copies.upload(memory, (0,), data.view(np.uint8))
        return memory


def of_replicas() -> list[Collectives]:
    """Fleet's groups in which ranks may be replicas, or without fleet the group of all ranks.

    No group is made: a communicator stays for good, and takes up to 400 MB of a device.
    """
    # On another thread, collectives could interleave with the script's differently on each rank.
    if not ranks.have_group() or threading.current_thread() is not threading.main_thread():
        return []
    if not groups.is_gloo() and places.current_device() == places.HOST:
        return []
    hcg = getattr(fleet.fleet, "_hcg", None)
    if not hasattr(hcg, "topology"):
        return [Collectives(_get_global_group())]
    of_axes = (getattr(hcg, f"_{axis}_comm_group", None) for axis in _AXES)
    return [Collectives(group) for group in of_axes if group and group.nranks > 1]


def _downloaded(memory: Memory) -> Array:
    if memory.device == places.HOST:
        return memory.array()
    return copies.download(memory, (0,), np.empty(memory.nbytes, np.uint8)).view(memory.dtype)
