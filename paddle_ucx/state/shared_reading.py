"""Carrying out a plan so that ranks which need the same bytes read them once.

All reading ends before the first broadcast, at a meeting through the store. So a slow read trips no
collective's timeout, and one that fails is raised on all ranks.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from paddle_ucx.backend import places
from paddle_ucx.backend.collectives import Collectives
from paddle_ucx.checkpoint import load
from paddle_ucx.checkpoint.io import exchange
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.io.transfer import Transfer, fill, zero_padding
from paddle_ucx.checkpoint.planning import shared_reads
from paddle_ucx.checkpoint.planning.shared_reads import Delivery
from paddle_ucx.checkpoint.planning.strides import Array
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import RankLostError
from paddle_ucx.state.restore_plan import RestorePlan

Result = TypeVar("Result")

_TASK = "sharing reads"


class _Share(NamedTuple):
    """The rows that this rank reads, and for each group the broadcasts that bring it the others."""

    rows: list[int]
    deliveries: list[list[Delivery]]


def run(plan: RestorePlan, count: ThreadCount, groups: Sequence[Collectives]) -> None:
    """A collective call, in place of `plan.run`. The ranks' plans may differ in any way."""
    coordinator = current_coordinator()
    tied = [pair for matched, _ in plan.matches for pair in matched.tied]
    if coordinator.any(_TASK, bool(tied)):
        compared = _share(coordinator.run(_TASK, lambda: exchange.needs_of(tied)), groups).rows
        coordinator.run(_TASK, lambda: load.compare_tied([tied[row] for row in compared], count))

    with ExitStack() as writing:

        def cut() -> tuple[list[Transfer], list[Transfer], Array]:
            device = places.current_device()
            shared: list[Transfer] = []
            private: list[Transfer] = []
            for matched, part in plan.matches:
                for transfer in writing.enter_context(load.writing(matched, part)):
                    (shared if exchange.can_exchange(transfer, device) else private).append(transfer)
            for transfer in shared:
                zero_padding(transfer)
            slabs = exchange.slabs_of(shared)
            return private, slabs, exchange.needs_of([slab] for slab in slabs)

        def read() -> None:
            with Reader(count) as reader:
                fill([*private, *(slabs[row] for row in share.rows)], reader)

        def finish() -> None:
            writing.close()
            plan.finish()

        private, slabs, needs = coordinator.run(_TASK, cut)
        share = _share(needs, groups)
        coordinator.run(_TASK, read)
        for group, deliveries in zip(reversed(groups), reversed(share.deliveries), strict=True):
            _communicate(partial(exchange.exchange, slabs, deliveries, group))
        coordinator.run(_TASK, finish)


def _share(needs: Array, groups: Sequence[Collectives]) -> _Share:
    """Each group divides what the one before has left to its members."""

    def split() -> _Share:
        rows, by_group = np.arange(len(needs)), []
        for group in groups:
            rows, deliveries = shared_reads.split(needs, rows, group)
            by_group.append(deliveries)
        return _Share(rows.tolist(), by_group)

    return _communicate(split)


def _communicate(work: Callable[[], Result]) -> Result:
    """After a failure here the others may be stuck in a collective, so the job cannot try anything else."""

    def attempt() -> Result:
        try:
            return work()
        except Exception as error:
            remedy = "See the other ranks' logs. With share_reads=False each rank reads for itself"
            raise RankLostError(_TASK, f"the process group has failed ({error!r})", remedy) from error

    return current_coordinator().run(_TASK, attempt, has_collectives=True)
