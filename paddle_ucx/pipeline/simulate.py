"""Running a schedule on paper, by NCCL's rules.

A transfer starts when both ends have posted it and the one before it on that communicator has ended.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.actions import (
    Action,
    Compute,
    Lane,
    Message,
    Schedule,
    Traffic,
    Verb,
    input_of,
    output_of,
    passes_of,
)


class Costs(NamedTuple):
    """The times of one stage on one micro-batch, and of one message."""

    forward: float
    input_gradient: float
    weight_gradients: float
    transfer: float
    shared_link: bool = False  # activations and gradients to one rank take turns

    def of(self, compute: Compute) -> float:
        if compute.kind == "F":
            return self.forward
        return self.input_gradient * (compute.kind != "dW") + self.weight_gradients * (compute.kind != "dX")


class Span(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    passes: Sequence[dict[Compute, Span]]  # of each rank
    transfers: dict[Message, Span]

    @property
    def duration(self) -> float:
        return max(span.end for own in self.passes for span in own.values())

    @property
    def bubble(self) -> float:
        """The share of the step in which the average rank computes nothing."""
        busy = sum(span.end - span.start for own in self.passes for span in own.values())
        return max(0.0, 1 - busy / len(self.passes) / self.duration)


def simulate(schedule: Schedule, costs: Costs, *, serial: bool = False) -> Timeline:
    """Raises PipelineError unless every rank comes to its end, with each input there before it is used.

    With `serial` a rank stands still in each send and receive, as when its streams share one hardware queue.
    """
    return _Simulation(schedule, costs, serial).run()


def peak_activations(actions: Sequence[Action]) -> int:
    """How many forward passes a rank holds at once. Each counts whole until its dW is done."""
    change = {"F": 1, "dX": 0, "dW": -1, "B": -1}
    return max(accumulate(change[one.kind] for action in actions for one in passes_of(action)))


def peak_transfers(actions: Sequence[Action]) -> int:
    """How many messages a rank has posted and not yet waited for, each with a buffer."""
    changes = (-1 if one.verb == "wait" else 1 for one in actions if isinstance(one, Traffic))
    return max(accumulate(changes), default=0)


class _Simulation:
    def __init__(self, schedule: Schedule, costs: Costs, serial: bool) -> None:
        self._schedule, self._costs, self._serial = schedule, costs, serial
        self._left = [deque(own) for own in schedule.actions]
        self._clocks = [0.0 for _ in schedule.actions]
        self._at_hand: list[set[Message]] = [set() for _ in schedule.actions]
        self._posted: dict[tuple[Lane, Verb], deque[tuple[Message, float]]] = defaultdict(deque)
        self._free_at: dict[Lane, float] = defaultdict(float)
        self._runnable = set(range(len(schedule.actions)))
        self._timeline = Timeline([{} for _ in schedule.actions], {})

    def run(self) -> Timeline:
        while self._runnable:
            self._advance(self._runnable.pop())
        for rank, left in enumerate(self._left):
            if left:
                raise _fault(rank, f"it would {left[0]} for ever")
        for (lane, _), unmatched in self._posted.items():
            if unmatched:
                raise _fault(lane.sender, f"only one end posts the {unmatched[0][0]}")
        return self._timeline

    def _advance(self, rank: int) -> None:
        left = self._left[rank]
        while left:
            action = left.popleft()
            if not isinstance(action, Traffic):
                self._compute(rank, passes_of(action))
            elif action.verb != "wait":
                self._post(rank, action)
                if self._serial:
                    left.appendleft(action._replace(verb="wait"))
            elif span := self._timeline.transfers.get(action.message):
                self._clocks[rank] = max(self._clocks[rank], span.end)
                self._at_hand[rank].add(action.message)
            else:
                left.appendleft(action)
                return

    def _compute(self, rank: int, passes: Sequence[Compute]) -> None:
        for one in passes:
            if one.kind != "F":
                earlier = one._replace(kind="dX" if one.kind == "dW" else "F")
                if earlier not in self._timeline.passes[rank]:
                    raise _fault(rank, f"the {one} comes before the {earlier}")
            if one.kind != "dW" and self._schedule.is_between_stages(input_of(one)):
                self._require(rank, input_of(one))
        for one in passes:
            span = Span(self._clocks[rank], self._clocks[rank] + self._costs.of(one))
            self._timeline.passes[rank][one], self._clocks[rank] = span, span.end
            if one.kind != "dW":
                self._at_hand[rank].add(output_of(one))

    def _post(self, rank: int, action: Traffic) -> None:
        lane = self._schedule.lane_of(action.message)
        if self._costs.shared_link:
            lane = lane._replace(for_gradients=False)
        if action.verb == "send":
            self._require(rank, action.message)
        self._posted[lane, action.verb].append((action.message, self._clocks[rank]))
        sends, receives = self._posted[lane, "send"], self._posted[lane, "receive"]
        if sends and receives:
            (sent, sent_at), (expected, expected_at) = sends.popleft(), receives.popleft()
            if sent != expected:
                raise _fault(lane.receiver, f"it would take the {sent} for the {expected}")
            start = max(sent_at, expected_at, self._free_at[lane])
            self._free_at[lane] = start + self._costs.transfer
            self._timeline.transfers[sent] = Span(start, self._free_at[lane])
            self._runnable.update((lane.sender, lane.receiver))

    def _require(self, rank: int, message: Message) -> None:
        if message not in self._at_hand[rank]:
            raise _fault(rank, f"it would use the {message} before it has it")


def _fault(rank: int, cause: str) -> PipelineError:
    return PipelineError(f"rank {rank} of the schedule", cause, "Reorder its actions")
