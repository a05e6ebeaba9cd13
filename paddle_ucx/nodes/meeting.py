"""Whether the callers of `latest` search together, which they must on node-local disks.

A rank cannot tell that alone. An empty local folder may be that of a new node, or one that its host exports
to the others, and on shared storage a script may call `latest` on some ranks only.
"""

import os
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.backend import ranks, store
from paddle_ucx.errors import UnavailableError
from paddle_ucx.nodes import inventory

# A lone caller's peers may wait for it in gloo, which gives up after 30 s.
WAIT_SECONDS = 20.0
# With checkpoints of its own, a rank waits only in case its job has grown from one node.
BRIEF_SECONDS = 3.0

_MEETINGS = "latest/meetings"  # how many are over
_TOGETHER, _ALONE = "together", "alone"


def searches_together(output_dir: Path) -> bool:
    """True on all ranks or on none. It waits only in a job on several hosts, for a folder on a local disk."""
    if storage.is_networked(output_dir):
        return False
    is_required = inventory.has_node_local(output_dir)
    if not (is_required or _has_several_hosts()):
        return False
    seconds = None if is_required else BRIEF_SECONDS if inventory.checkpoints_in(output_dir) else WAIT_SECONDS
    try:
        with store.temporary() as connection, connection.watched():
            return _meet(connection, seconds) == _TOGETHER
    except ConnectionError as error:
        raise UnavailableError(
            output_dir, f"the other nodes cannot be asked ({error})", "See rank 0's log"
        ) from None


def _has_several_hosts() -> bool:
    on_this_host, endpoints = (
        os.environ.get("PADDLE_LOCAL_SIZE", ""),
        os.environ.get("PADDLE_TRAINER_ENDPOINTS", ""),
    )
    if on_this_host.isdecimal():
        return int(on_this_host) < ranks.world_size()
    return len({endpoint.rpartition(":")[0] for endpoint in endpoints.split(",")}) > 1


def _meet(connection: store.Store, seconds: float | None) -> str:
    """Together once all have come, or one insists by giving no `seconds`. Alone if a wait ends first."""
    key = f"{_MEETINGS}/{connection.add(_MEETINGS, 0)}"

    def propose(verdict: str) -> None:
        if connection.add(f"{key}/proposals", 1) == 1:
            connection.add(_MEETINGS, int(verdict == _ALONE))
            connection.set(f"{key}/verdict", verdict)

    is_last = connection.add(f"{key}/callers", 1) == ranks.world_size()
    if is_last or seconds is None:
        propose(_TOGETHER)
    elif not connection.wait(f"{key}/verdict", seconds):
        propose(_ALONE)
    verdict = connection.get(f"{key}/verdict")
    connection.add(_MEETINGS, int(is_last and verdict == _TOGETHER))
    return verdict
