"""Which member of a process group reads the bytes that several of them need.

The members compare digests with each other, so each handles data in proportion to its own tensors, and
nothing passes through rank 0. Nothing is assumed about who is whose replica.
"""

from typing import NamedTuple, Protocol

import numpy as np

from paddle_ucx.checkpoint.planning.strides import Array

# A row for each slab that a rank needs, in the order of the files.
NEEDS = np.dtype([("digest", "V16"), ("nbytes", "<i8")])
# Two readers both read the checksummed MiB in which their runs meet, so runs are much longer than that.
RUN_BYTES = 8 << 20
# A broadcast reaches every member, so it carries only what at least one in so many needs.
_MAX_SUBSETS = 4


class Group(Protocol):
    """A process group, in which this rank is member `index`. The calls are collective."""

    size: int
    index: int

    def broadcast_array(self, data: Array, sender: int) -> Array: ...
    def sum(self, numbers: Array) -> Array: ...
    def min(self, numbers: Array) -> Array: ...


class Delivery(NamedTuple):
    """The slabs that one member broadcasts, end to end."""

    sender: int
    sizes: list[int]
    rows: list[int]  # each one's row among this rank's needs, or -1 if it needs none such


def split(needs: Array, rows: Array, group: Group) -> tuple[Array, list[Delivery]]:
    """A collective call. Of these rows, those that this rank must still get itself, and the broadcasts.

    Members take turns to offer what they need and nobody has offered yet. For replicas one turn is enough.
    """
    unoffered = dict(zip(needs["digest"][rows].tolist(), rows.tolist(), strict=True))
    is_kept = np.zeros(len(needs), bool)
    is_kept[rows] = True
    shared: list[Array] = []
    for _ in range(_MAX_SUBSETS):
        if (offer := _next_offer(needs[list(unoffered.values())], group)) is None:
            break
        own_rows = np.array([unoffered.pop(digest, -1) for digest in offer["digest"].tolist()])
        holders = group.sum(own_rows >= 0)
        is_shared = (holders > 1) & (holders * _MAX_SUBSETS >= group.size)
        if not is_shared.any():
            continue
        own_rows, sizes = own_rows[is_shared], offer["nbytes"][is_shared]
        senders = _balanced(sizes, group.size)
        if holders[is_shared].min() < group.size:
            senders = _next_holders(senders, own_rows >= 0, group)
        is_kept[own_rows[(own_rows >= 0) & (senders != group.index)]] = False
        shared.append(np.stack([senders, sizes, own_rows], axis=1))
    deliveries: dict[int, Delivery] = {}
    for sender, size, row in np.concatenate(shared).tolist() if shared else ():
        delivery = deliveries.get(sender) or deliveries.setdefault(sender, Delivery(sender, [], []))
        delivery.sizes.append(size)
        delivery.rows.append(row)
    return np.flatnonzero(is_kept), list(deliveries.values())


def _next_offer(unoffered: Array, group: Group) -> Array | None:
    """That of the member with the most bytes left, if another has any."""
    own = np.zeros((2, group.size), np.int64)
    own[:, group.index] = len(unoffered), -(-int(unoffered["nbytes"].sum()) // 2**20)
    counts, mebibytes = group.sum(own.ravel()).reshape(own.shape)
    if np.count_nonzero(counts) < 2:
        return None
    member = int(mebibytes.argmax())
    return group.broadcast_array(
        unoffered if member == group.index else np.zeros(counts[member], NEEDS), member
    )


def _balanced(sizes: Array, members: int) -> Array:
    """A member for each slab, so that each gets one run of about the same length."""
    total = int(sizes.sum())
    readers = max(1, min(members, total // RUN_BYTES))
    runs = (sizes.cumsum() - (sizes + 1) // 2) * readers // total
    spread: Array = runs * members // readers  # over the hosts, which each have a link of their own
    return spread


def _next_holders(preferred: Array, is_held: Array, group: Group) -> Array:
    """For each slab, the first member from the preferred one on that needs it. No other has memory for it."""
    distances = np.where(is_held, (group.index - preferred) % group.size, group.size)
    holders: Array = (preferred + group.min(distances)) % group.size
    return holders
