"""Simulating a schedule, for its timeline and to find deadlocks.

A transfer starts when both ends have posted it and the one before it on that communicator has ended. NCCL has
no other rule. `Blocking` lists the rules under which a posted transfer also holds up its rank.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import (
    Action,
    Channel,
    CommOp,
    Compute,
    ComputeType,
    Message,
    Schedule,
    input_of,
    output_of,
    passes_of,
)
from paddle_ucx.pipeline.schedule.costs import CostModel

ACTIVATIONS_CHANGE = {"F": 1, "dX": 0, "dW": -1, "B": -1}


class Blocking(Enum):
    """The point at which a rank must wait for the transfers that it has posted."""

    NEVER = "never"
    AT_PASS = "a pass synchronizes the device"
    AT_OTHER_QUEUE = "one communication queue is drained before another is used, as on an MLU"
    AT_POST = "sends and receives run on the compute stream, as with BKCL"


class Span(NamedTuple):
    """An interval of simulated time."""

    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """The times of a simulated step's passes and transfers."""

    passes: Sequence[dict[Compute, Span]]  # of each rank
    transfers: dict[Message, Span]

    @property
    def duration(self) -> float:
        return max(span.end for spans in self.passes for span in spans.values())

    @property
    def bubble(self) -> float:
        """The fraction of the step in which the average rank computes nothing."""
        busy = sum(span.end - span.start for spans in self.passes for span in spans.values())
        return max(0.0, 1 - busy / len(self.passes) / self.duration)


def simulate(
    schedule: Schedule,
    costs: CostModel,
    blocking: Blocking = Blocking.NEVER,
    replicas: Sequence[Schedule] = (),
) -> Timeline:
    """Raises PipelineError unless every rank comes to its end, with each input there before it is used.

    `replicas` are the pipelines of the tensor or data parallel peers. Each pass is a collective with them.
    """
    return _Simulation([schedule, *replicas], costs, blocking).run()


def peak_activations(actions: Sequence[Action]) -> int:
    """How many forward passes' activations a rank holds at once. Each counts in full until its dW is done."""
    passes = (compute for action in actions for compute in passes_of(action))
    return max(accumulate(ACTIVATIONS_CHANGE[compute.kind] for compute in passes))


@dataclass(slots=True)
class _Post:
    """A posted send or receive. Its end is known once its peer has posted too."""

    op: CommOp
    communicator: Channel
    peer: int
    start: float
    end: float | None = None


class _Rank:
    """The state of one simulated rank."""

    def __init__(self, schedule: Schedule, position: int) -> None:
        self.schedule, self.position = schedule, position
        self.remaining = deque(schedule.actions[position])
        self.clock = 0.0
        self.available: set[Message] = set()
        self.passes: dict[Compute, Span] = {}
        self.posts: dict[Message, list[_Post]] = defaultdict(list)
        self.recent_posts: list[_Post] = []  # since the device was last synchronized
        self.unmatched: dict[Channel, deque[_Post]] = defaultdict(deque)
        self.free_at: dict[Channel, float] = defaultdict(float)

    def require(self, message: Message) -> None:
        if message not in self.available:
            raise self.fault(f"it would use the {message} before it has it")

    def compute(self, passes: Sequence[Compute], times: Mapping[ComputeType, Sequence[float]]) -> None:
        for compute in passes:
            if compute.kind != "F":
                earlier = Compute("dX" if compute.kind == "dW" else "F", compute.stage, compute.micro_batch)
                if earlier not in self.passes:
                    raise self.fault(f"the {compute} comes before the {earlier}")
            if compute.kind != "dW" and self.schedule.is_between_stages(message := input_of(compute)):
                self.require(message)
        for compute in passes:
            span = Span(self.clock, self.clock + times[compute.kind][compute.stage])
            self.passes[compute], self.clock = span, span.end
            if compute.kind != "dW":
                self.available.add(output_of(compute))

    def fault(self, cause: str) -> PipelineError:
        return PipelineError(f"rank {self.position} of the schedule", cause, "Reorder its actions")


class _Simulation:
    """One step of pipelines that run side by side. The first one's timeline is the result."""

    def __init__(self, schedules: Sequence[Schedule], costs: CostModel, blocking: Blocking) -> None:
        self._costs, self._blocking = costs, blocking
        stages = len(schedules[0].rank_of_stage)
        self._pass_times, self._transfer_times = costs.pass_times(stages), costs.transfer_times(stages)
        self._routes: dict[tuple[int, int], tuple[Channel, Channel]] = {}
        positions = range(len(schedules[0].actions))
        self._pipelines = [[_Rank(schedule, position) for position in positions] for schedule in schedules]
        self._runnable = set(positions)
        self._transfers: dict[Message, Span] = {}

    def run(self) -> Timeline:
        while self._runnable:
            self._advance(self._runnable.pop())
        ranks = [rank for pipeline in self._pipelines for rank in pipeline]
        for rank in ranks:
            if rank.remaining:
                action = rank.remaining[0]
                what = action if isinstance(action, CommOp) else f"wait to begin the {action}"
                raise rank.fault(f"it would {what} forever")
        for rank in ranks:
            for unmatched in filter(None, rank.unmatched.values()):
                raise rank.fault(f"only one end posts the {unmatched[0].op.message}")
        return Timeline([rank.passes for rank in self._pipelines[0]], self._transfers)

    def _advance(self, position: int) -> None:
        """Run the ranks at one position of all pipelines as far as they can go."""
        peers = [pipeline[position] for pipeline in self._pipelines]
        while True:
            are_at_pass = [self._run_to_pass(pipeline, pipeline[position]) for pipeline in self._pipelines]
            if not all(are_at_pass):
                return
            start = max(rank.clock for rank in peers)
            for rank in peers:
                rank.clock = start
                rank.compute(passes_of(rank.remaining.popleft()), self._pass_times)

    def _run_to_pass(self, pipeline: list[_Rank], rank: _Rank) -> bool:
        can_block = self._blocking is not Blocking.NEVER
        while rank.remaining:
            action = rank.remaining[0]
            is_wait = isinstance(action, CommOp) and action.kind == "wait"
            for post in self._blocking_posts(rank, action) if can_block or is_wait else ():
                if post.end is None:
                    return False
                rank.clock = max(rank.clock, post.end)
            if not isinstance(action, CommOp):
                if self._blocking is Blocking.AT_PASS:
                    rank.recent_posts.clear()
                return True
            if action.kind == "wait":
                rank.available.add(action.message)
            else:
                self._post(pipeline, rank, action)
            rank.remaining.popleft()
        return False

    def _blocking_posts(self, rank: _Rank, action: Action) -> list[_Post]:
        """The transfers that must end before the rank can take the action."""
        last = rank.recent_posts[-1:]
        on_compute_stream = last if self._blocking is Blocking.AT_POST else []
        if not isinstance(action, CommOp):
            if self._blocking is Blocking.AT_PASS:
                return rank.recent_posts
            has_collective = len(self._pipelines) > 1
            return last if self._blocking is Blocking.AT_OTHER_QUEUE and has_collective else on_compute_stream
        if action.kind == "wait":
            if action.message not in rank.posts:
                raise rank.fault(f"it would wait for the {action.message} before posting it")
            return [*on_compute_stream, *rank.posts[action.message]]
        if self._blocking is Blocking.AT_OTHER_QUEUE:
            return [post for post in last if post.communicator != self._route(rank, action.message)[1]]
        return on_compute_stream

    def _route(self, rank: _Rank, message: Message) -> tuple[Channel, Channel]:
        """The message's channel, and its communicator."""
        if not (route := self._routes.get(message[:2])):
            channel = rank.schedule.channel_of(message)
            count = min(rank.schedule.communicators, 2 if self._costs.shared_link else 4)
            route = self._routes[message[:2]] = channel, channel.communicator(count)
        return route

    def _post(self, pipeline: list[_Rank], rank: _Rank, op: CommOp) -> None:
        if is_send := op.is_send:
            rank.require(op.message)
        channel, communicator = self._route(rank, op.message)
        post = _Post(op, communicator, channel.receiver if is_send else channel.sender, rank.clock)
        rank.posts[op.message].append(post)
        rank.recent_posts.append(post)
        rank.unmatched[post.communicator].append(post)
        candidates = [rank]
        while candidates:
            candidates += self._match(pipeline, candidates.pop(), post.communicator)

    def _match(self, pipeline: list[_Rank], rank: _Rank, communicator: Channel) -> list[_Rank]:
        """Run the rank's oldest post on the communicator if it is its peer's oldest too, and return both."""
        if not (queue := rank.unmatched[communicator]):
            return []
        peer = pipeline[queue[0].peer]
        if not (peer_queue := peer.unmatched[communicator]) or peer_queue[0].peer != rank.position:
            return []
        post, peer_post = queue.popleft(), peer_queue.popleft()
        if (peer_post.op.message, peer_post.op.is_overflow) != (post.op.message, post.op.is_overflow):
            raise rank.fault(f"it would {post.op} while its peer would {peer_post.op}")
        start = max(post.start, peer_post.start, rank.free_at[communicator], peer.free_at[communicator])
        end = start + self._transfer_times[min(post.op.message[:2])]
        post.end = peer_post.end = rank.free_at[communicator] = peer.free_at[communicator] = end
        if pipeline is self._pipelines[0]:
            self._transfers[post.op.message] = Span(start, end)
        self._runnable.update((rank.position, peer.position))
        return [rank, peer]
