"""Timing passes before there are any posts: each transfer starts as soon as its link is free.

Ranks advance together in time, so that a scheduler can choose each pass by what has arrived. With the costs
that `add_communication` was given, `simulate` finds the same times in its result, several times more slowly.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from typing import cast

from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import Compute, Message, OverlappedFB, Schedule, passes_of
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.simulate import Span, Timeline

# Given an idle rank and the time, it gives the rank's next action, or None to wait for another message.
Chooser = Callable[[int, float], Compute | OverlappedFB | None]
# The receiver, the time of a transfer, and when the link is free at each end, in a list that routes share.
_Route = tuple[int, float, list[float], list[float]]


class Clock:
    """One run of a step. `on_device` starts no transfer during a pass that its receiver has begun."""

    def __init__(self, layout: Schedule, micro_batches: int, costs: CostModel, on_device: bool) -> None:
        stages, ranks = len(layout.rank_of_stage), max(layout.rank_of_stage) + 1
        self._layout, self._on_device = layout, on_device
        self._times = costs.pass_times(stages)
        # When the input of each stage's passes is there, by micro-batch. A last entry stands for none.
        forward, backward, weights = ([[inf] * (micro_batches + 1) for _ in range(stages)] for _ in range(3))
        forward[0][:-1] = [0.0] * micro_batches
        self.ready_at = {"F": forward, "dX": backward, "B": backward, "dW": weights}
        self.actions: list[list[Compute | OverlappedFB]] = [[] for _ in range(ranks)]
        self.starts: list[list[float]] = [[] for _ in range(ranks)]
        self._ends = [0.0] * ranks  # of each rank's latest action
        self._transfers: list[tuple[Compute, float, float]] = []
        self._routes = self._routes_between_ranks(costs)

    @property
    def duration(self) -> float:
        return max(self._ends)

    def run(self, choose: Chooser) -> "Clock":
        times, ends, routes, transfers = self._times, self._ends, self._routes, self._transfers
        forward, backward, weights = (self.ready_at[kind] for kind in ("F", "dX", "dW"))
        last_stage, actions, starts = len(forward) - 1, self.actions, self.starts
        running: list[tuple[Compute, ...]] = [()] * len(ends)
        events = [(0.0, rank) for rank in range(len(ends))]
        while events:
            # All that ends now sends its output before any rank chooses.
            now, idle = events[0][0], []
            while events and events[0][0] <= now:
                rank = heappop(events)[1]
                if ends[rank] > now or rank in idle:
                    continue
                idle.append(rank)
                for compute in running[rank]:
                    kind, stage, micro_batch = compute
                    if kind == "dW":
                        continue
                    arrival = now
                    if route := routes[kind != "F"][stage]:
                        receiver, transfer, link, peer_link = route
                        start = max(now, link[0], peer_link[0], ends[receiver] if self._on_device else 0)
                        link[0] = peer_link[0] = arrival = start + transfer
                        transfers.append((compute, start, arrival))
                        if arrival >= ends[receiver]:
                            heappush(events, (arrival, receiver))
                    if kind != "F":
                        weights[stage][micro_batch] = now
                        if stage:
                            backward[stage - 1][micro_batch] = arrival
                    elif stage == last_stage:
                        backward[stage][micro_batch] = now
                    else:
                        forward[stage + 1][micro_batch] = arrival
                running[rank] = ()
            for rank in idle:
                if action := choose(rank, now):
                    running[rank] = passes = (action,) if isinstance(action, Compute) else action
                    end = now
                    for kind, stage, _ in passes:
                        end += times[kind][stage]
                    ends[rank] = end
                    actions[rank].append(action)
                    starts[rank].append(now)
                    heappush(events, (end, rank))
        return self

    def order(self) -> Schedule:
        return self._layout._replace(actions=self.actions)

    def timeline(self) -> Timeline:
        """Its transfers are in the order in which they were sent."""
        passes: list[dict[Compute, Span]] = [{} for _ in self.actions]
        for spans, actions, starts in zip(passes, self.actions, self.starts, strict=True):
            for action, start in zip(actions, starts, strict=True):
                end = start
                for compute in passes_of(action):
                    spans[compute] = Span(end, end := end + self._times[compute.kind][compute.stage])
        transfers = {
            Message(stage, stage + 1 if kind == "F" else stage - 1, micro_batch): Span(start, end)
            for (kind, stage, micro_batch), start, end in self._transfers
        }
        return Timeline(passes, transfers)

    def _routes_between_ranks(self, costs: CostModel) -> list[list[_Route | None]]:
        """By stage, for activations and for gradients. None stands for a message that stays on its rank."""
        stages = len(self._layout.rank_of_stage)
        count = min(self._layout.communicators, 2 if costs.shared_link else 4)
        free_at: dict[object, list[float]] = {}
        routes: list[list[_Route | None]] = [[None] * stages for _ in "FB"]
        for stage, time in enumerate(costs.transfer_times(stages)):
            for message in Message(stage, stage + 1, 0), Message(stage + 1, stage, 0):
                channel = self._layout.channel_of(message)
                if channel.sender != channel.receiver:
                    link, peer_link = (
                        free_at.setdefault((rank, channel.communicator(count)), [0.0]) for rank in channel[:2]
                    )
                    routes[message.is_gradient][message.from_stage] = channel.receiver, time, link, peer_link
        return routes


def replay(order: Schedule, costs: CostModel, on_device: bool = False) -> Clock:
    """Time a schedule that only computes."""
    actions = cast(list[list[Compute | OverlappedFB]], order.actions)
    remaining = [list(reversed(of_rank)) for of_rank in actions]
    clock = Clock(order, order.micro_batches, costs, on_device)
    ready_at = clock.ready_at

    def choose(rank: int, now: float) -> Compute | OverlappedFB | None:
        if not (stack := remaining[rank]):
            return None
        action = stack[-1]
        for kind, stage, micro_batch in (action,) if isinstance(action, Compute) else action:
            if ready_at[kind][stage][micro_batch] > now:
                return None
        return stack.pop()

    clock.run(choose)
    for rank, stack in enumerate(remaining):
        if stack:
            cause = f"it would wait to begin the {stack[-1]} forever"
            raise PipelineError(f"rank {rank} of the schedule", cause, "Reorder its actions")
    return clock
