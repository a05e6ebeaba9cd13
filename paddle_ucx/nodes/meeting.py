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

WAIT_SECONDS = 30.0

_MEETINGS = "latest/meetings"  # how many are over
_TOGETHER, _ALONE = "together", "alone"


def searches_together(output_dir: Path) -> bool:
    """True on all ranks or on none. It waits only in a job on several hosts, for a folder on a local disk."""
    if storage.is_networked(output_dir):
        return False
    is_required = inventory.has_node_local(output_dir)
    on_this_host = os.environ.get("PADDLE_LOCAL_SIZE", "")
    if not (is_required or (on_this_host.isdecimal() and int(on_this_host) < ranks.world_size())):
        return False
    try:
        with store.temporary() as connection, connection.watched():
            return _meet(connection, is_required) == _TOGETHER
    except ConnectionError as error:
        raise UnavailableError(
            output_dir, f"the other nodes cannot be asked ({error})", "See rank 0's log"
        ) from None


def _meet(connection: store.Store, is_required: bool) -> str:
    """Together once all have come, or one has seen a node-local checkpoint. Alone if the time is up first."""
    key = f"{_MEETINGS}/{connection.add(_MEETINGS, 0)}"

    def propose(verdict: str) -> None:
        if connection.add(f"{key}/proposals", 1) == 1:
            connection.add(_MEETINGS, int(verdict == _ALONE))
            connection.set(f"{key}/verdict", verdict)

    is_last = connection.add(f"{key}/callers", 1) == ranks.world_size()
    if is_last or is_required:
        propose(_TOGETHER)
    elif not connection.wait(f"{key}/verdict", WAIT_SECONDS):
        propose(_ALONE)
    verdict = connection.get(f"{key}/verdict")
    connection.add(_MEETINGS, int(is_last and verdict == _TOGETHER))
    return verdict
