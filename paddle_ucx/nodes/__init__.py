"""Checkpoints on node-local disks: each node keeps some of the files, and a resume gathers what it needs."""

from paddle_ucx.nodes.commit import collect, commit, connect
from paddle_ucx.nodes.disks import Disks, disks_of
from paddle_ucx.nodes.inventory import checkpoints_in, disks_holding, entries, locate
from paddle_ucx.nodes.meeting import searches_together
from paddle_ucx.nodes.working_copy import WorkingCopy, fetch, gathered

__all__ = [
    "Disks",
    "WorkingCopy",
    "checkpoints_in",
    "collect",
    "commit",
    "connect",
    "disks_holding",
    "disks_of",
    "entries",
    "fetch",
    "gathered",
    "locate",
    "searches_together",
]
