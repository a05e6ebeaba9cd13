"""Ordering the passes of a V for given costs: an idle rank takes the most urgent one that has its input.

A forward pass also needs room for its activations. The stage on the way down never takes all of it, so the
oldest micro-batch can always finish, and every limit from 2 up gives a complete order.
"""

from functools import lru_cache
from typing import NamedTuple

from paddle_ucx.pipeline.schedule.actions import Compute, ComputeType, OverlappedFB, Schedule
from paddle_ucx.pipeline.schedule.bounds import activation_lifetimes
from paddle_ucx.pipeline.schedule.clock import Clock
from paddle_ucx.pipeline.schedule.costs import CostModel

# A rank's passes other than dW, which fills the gaps. Its first stage is on the way down, its second up.
F_DOWN, F_UP, DX_DOWN, DX_UP = range(4)


class Policy(NamedTuple):
    """How a rank chooses among the passes that it could begin."""

    priority: tuple[int, ...]  # the most urgent first
    # The first stage's share of the limit follows how long it holds its activations. This is how far it may
    # reach into the second stage's share, from 0 to 1.
    borrowing: float
    makes_room: bool  # a forward pass that lacks room passes its urgency on to a dW
    frees_first: int  # the stage whose dW comes first: 0 or 1
    early_send: bool = True
    overlapped: bool = False


def list_schedule(
    layout: Schedule, micro_batches: int, costs: CostModel, limit: int, policy: Policy, on_device: bool
) -> Clock:
    """No rank holds the activations of more than `limit` forward passes."""
    stages = len(layout.rank_of_stage)
    clock = Clock(layout, micro_batches, costs, on_device)
    lifetimes = activation_lifetimes(costs, stages)
    choosers = []
    for down, up in zip(range(stages // 2), reversed(range(stages)), strict=False):
        share = lifetimes[down] / (lifetimes[down] + lifetimes[up] or 1)
        down_limit = round(limit * (share + policy.borrowing * (1 - share)))
        down_limit = max(1, min(down_limit, limit - 1))
        choosers.append(_RankChooser(clock, (down, up), micro_batches, limit, down_limit, policy).choose)
    return clock.run(lambda rank, now: choosers[rank](now))


class _RankChooser:
    """One rank's progress. Its lists have an entry for each of F_DOWN, F_UP, DX_DOWN and DX_UP."""

    def __init__(
        self, clock: Clock, stages: tuple[int, int], count: int, limit: int, down_limit: int, policy: Policy
    ) -> None:
        self._count, self._limit, self._down_limit, self._policy = count, limit, down_limit, policy
        self._ready_at = [clock.ready_at[kind][stage] for kind in ("F", "dX") for stage in stages]
        self._passes = [_passes(kind, stage, count) for kind in ("F", "dX") for stage in stages]
        self._begun = [0] * 4
        self._weight_passes = [_passes("dW", stage, count) for stage in stages]
        self._freed = [0, 0]  # each stage's dW so far
        self._held = 0
        self._is_plain = policy.early_send and not policy.overlapped

    def choose(self, now: float) -> Compute | OverlappedFB | None:
        begun, ready_at, freed = self._begun, self._ready_at, self._freed
        for choice in self._policy.priority:
            if ready_at[choice][begun[choice]] > now:
                continue
            if choice >= DX_DOWN or self._has_room(choice):
                return self._begin(choice) if self._is_plain else self._begin_joined(choice, now)
            if self._policy.makes_room:
                if choice == F_DOWN and begun[F_DOWN] - freed[0] == self._down_limit:
                    if begun[DX_DOWN] > freed[0]:
                        return self._begin_dw(0)
                elif dw := self._begin_any_dw():
                    return dw
        return self._begin_any_dw()

    def _begin_any_dw(self) -> Compute | None:
        for side in self._policy.frees_first, 1 - self._policy.frees_first:
            if self._begun[DX_DOWN + side] > self._freed[side]:
                return self._begin_dw(side)
        return None

    def _has_room(self, forward: int) -> bool:
        return self._held < self._limit and (
            forward == F_UP or self._begun[F_DOWN] - self._freed[0] < self._down_limit
        )

    def _begin(self, choice: int) -> Compute:
        self._begun[choice] += 1
        self._held += choice < DX_DOWN
        return self._passes[choice][self._begun[choice] - 1]

    def _begin_dw(self, side: int) -> Compute:
        self._freed[side] += 1
        self._held -= 1
        return self._weight_passes[side][self._freed[side] - 1]

    def _begin_joined(self, choice: int, now: float) -> Compute | OverlappedFB:
        """Passes are joined only in the steady state. Before and after it, other ranks wait for each."""
        begun = self._begun
        if not begun[DX_DOWN] or begun[F_DOWN] == self._count:
            return self._begin(choice)
        partner = DX_UP - choice  # the other direction in the other stage
        forward, backward = sorted((choice, partner))
        is_pair = self._policy.overlapped and self._ready_at[partner][begun[partner]] <= now
        if is_pair and not self._has_room(forward):
            if dw := self._begin_any_dw():
                return dw
            is_pair = False
        if choice == forward and not is_pair:
            return self._begin(choice)
        side = backward - DX_DOWN
        if self._policy.early_send:
            compute = self._begin(backward)
        elif begun[backward] > self._freed[side]:
            return self._begin_dw(side)  # a stage sums its weights' gradients in order
        else:
            self._begin_dw(side)
            compute = self._begin(backward)._replace(kind="B")
        return OverlappedFB(self._begin(forward), compute) if is_pair else compute


@lru_cache(maxsize=512)
def _passes(kind: ComputeType, stage: int, micro_batches: int) -> tuple[Compute, ...]:
    return tuple(Compute(kind, stage, micro_batch) for micro_batch in range(micro_batches))
