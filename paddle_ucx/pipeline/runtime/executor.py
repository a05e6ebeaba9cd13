"""Working through a rank's list of actions."""

import time
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

from paddle_ucx.backend import groups, ranks
from paddle_ucx.pipeline.runtime.control_plane import Timeouts
from paddle_ucx.pipeline.runtime.group import PipelineGroup, reduce_over_job
from paddle_ucx.pipeline.runtime.overlapped import OverlappedStages
from paddle_ucx.pipeline.runtime.p2p.stream_transport import StreamTransport
from paddle_ucx.pipeline.runtime.p2p.thread_transport import ThreadTransport
from paddle_ucx.pipeline.runtime.profile import Trace
from paddle_ucx.pipeline.runtime.stage import Stages
from paddle_ucx.pipeline.schedule.actions import Action, CommOp, Message, OverlappedFB, Schedule, passes_of
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.planner import plan_step


class ScheduleKey(NamedTuple):
    """All that a rank's actions depend on."""

    position: int
    ranks: int
    micro_batches: int
    training: bool
    early_send: bool
    overlapped: bool
    max_activations: int | None
    costs: CostModel | None


class _RankPlan(NamedTuple):
    """One rank's part of a schedule, as the executor runs it."""

    layout: Schedule  # without any actions
    actions: list[Action]  # without the waits that an overlapped pair makes itself
    receives_after: dict[OverlappedFB, list[Message]]  # those that directly follow each pair


class Executor:
    """A rank's connections and transport, which run the schedules of all its models."""

    def __init__(self) -> None:
        self.current_action: Action | str = ""  # for error messages
        self.model_numbers = count(1)
        self.group = PipelineGroup()
        # Making the process groups waits for the peers, so a rank that ends meanwhile has failed.
        with self.group.control.in_step(Timeouts()):
            self._transport = (ThreadTransport if groups.is_gloo() else StreamTransport)(self.group)

    def run(self, key: ScheduleKey, stages: Stages, trace: Trace | None, model_number: int) -> None:
        plan = _rank_plan(key, not groups.is_gloo())
        self._transport.begin_step((model_number, key.training), trace)
        for action in plan.actions:
            self.current_action = action
            self.group.control.check()
            if isinstance(action, CommOp):
                self._communicate(action, plan.layout, stages, trace)
                continue
            start = trace and trace.mark()
            if isinstance(action, OverlappedFB):
                self._run_overlapped(action, plan, stages)
            else:
                stages.run(action)
            if trace and start:
                trace.add_passes(action, start, stages.buffers)

    def time_transfers(self, sizes: list[int]) -> list[float]:
        """The ms that a message of each size takes from the rank before this one. All ranks call it."""
        with self.group.control.in_step(Timeouts()):
            return list(map(self._transport.time_transfer, sizes))

    def _communicate(self, op: CommOp, layout: Schedule, stages: Stages, trace: Trace | None) -> None:
        (kind, message), start = op, time.time()
        if kind == "send":
            self._transport.send(message, layout.channel_of(message), stages.buffers.pop(message))
        elif kind == "receive":
            self._transport.receive(message, layout.channel_of(message))
        elif kind != "wait":
            self._transport.post_overflow(message)
        elif not (transfer := self._transport.wait(message)).endpoint.is_sender:
            stages.buffers[message] = transfer.received()
        if trace and kind != "send overflow":
            trace.add_comm_op(op, start)

    def _run_overlapped(self, action: OverlappedFB, plan: _RankPlan, stages: Stages) -> None:
        assert isinstance(stages, OverlappedStages)
        self._transport.reserve(plan.receives_after[action])
        incoming = plan.layout.received_for(action.backward)
        fetch = partial(self._transport.fetch_gradients, incoming[0]) if incoming else None
        stages.run_overlapped(action, fetch)
        for message in incoming:
            self._transport.wait(message)


_shared: Executor | None = None


def shared_executor() -> Executor:
    """The executor of all models, since communicators cost device memory. Every rank must call this."""
    global _shared
    if ranks.world_size() == 1:
        return Executor()
    if reduce_over_job("connecting", lambda: bool(_shared and _shared.group.control.failure), any):
        forget_shared_executor()
    _shared = _shared or Executor()
    return _shared


def forget_shared_executor() -> None:
    """The next model gets new connections and process groups."""
    global _shared
    _shared = None


@lru_cache(maxsize=16)
def _rank_plan(key: ScheduleKey, on_device: bool) -> _RankPlan:
    options = {name: value for name, value in key._asdict().items() if name != "position"}
    rules = groups.transfer_rules()
    posts_block = on_device and not rules.has_own_streams
    schedule = plan_step(
        **options, on_device=on_device, communicators=rules.communicators, posts_block=posts_block
    )
    actions = list(schedule.actions[key.position])
    receives_after = {
        action: _next_receives(actions, index + 1)
        for index, action in enumerate(actions)
        if isinstance(action, OverlappedFB)
    }
    fetched = set(schedule.received_for(*(pair.backward for pair in receives_after)))
    kept = [
        action
        for action in actions
        if not (isinstance(action, CommOp) and action.kind != "receive" and action.message in fetched)
    ]
    return _RankPlan(schedule._replace(actions=[]), kept, receives_after)


def _next_receives(actions: list[Action], start: int) -> list[Message]:
    """Up to the next pass. A dW does not count: it is empty for a model that computes its dW itself."""
    messages = []
    for action in map(actions.__getitem__, range(start, len(actions))):
        if isinstance(action, CommOp) and action.kind == "receive":
            messages.append(action.message)
        elif any(compute.kind != "dW" for compute in passes_of(action)):
            break
    return messages
