"""The check that the replicas among which a loader deals its samples all have the same data.

A dataset that shards itself would be sharded twice, and most of it never be trained on.
"""

import threading
from contextlib import suppress

from paddle_ucx.backend import ranks, store


def differs_from_another_rank(name: str, digest: str) -> bool:
    """Whether a rank has given another digest under this name. The later of the two finds out."""
    if not ranks.have_group() or threading.current_thread() is not threading.main_thread():
        return False
    # Pipeline stages may read other datasets.
    key, connection = f"data/{ranks.pipeline_stage()}/{name}", store.shared()
    with suppress(ConnectionError):
        # In this order, equal digests can never be counted fewer than all.
        connection.add(f"{key}/{digest}", 1)
        return connection.add(key, 1) > connection.add(f"{key}/{digest}", 0)
    return False
