"""Working through a rank's list of actions."""

import time
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

from paddle_ucx.agreement import together
from paddle_ucx.backend import places, ranks
from paddle_ucx.pipeline.actions import Action, Compute, Pair, Schedule, Traffic
from paddle_ucx.pipeline.communication import add_communication
from paddle_ucx.pipeline.overlapped import OverlappedStages
from paddle_ucx.pipeline.schedule import dualpipev, forward_only
from paddle_ucx.pipeline.stage import Stages
from paddle_ucx.pipeline.team import Team
from paddle_ucx.pipeline.trace import Trace
from paddle_ucx.pipeline.transport import transport_for


class Shape(NamedTuple):
    """All that a rank's actions depend on."""

    position: int
    ranks: int
    micro_batches: int
    training: bool
    early_send: bool
    paired: bool


class Runner:
    def __init__(self) -> None:
        self.doing: Action | str = ""
        self.model_numbers = count(1)
        self.team = Team()
        self._transport = transport_for(self.team)

    def run(self, shape: Shape, stages: Stages, trace: Trace | None) -> None:
        schedule = _own_schedule(shape)
        for action in schedule.actions[0]:
            self.doing, start = action, time.time()
            self.team.links.check()
            self._transport.attend()
            if isinstance(action, Traffic):
                self._communicate(action, schedule, stages, trace)
            else:
                _compute(action, stages)
                if trace:
                    places.finish_computing()
            if trace:
                trace.add_action(action, start, time.time())

    def _communicate(self, action: Traffic, schedule: Schedule, stages: Stages, trace: Trace | None) -> None:
        verb, message = action
        if verb == "send":
            self._transport.send(message, schedule.lane_of(message), stages.at_hand.pop(message))
        elif verb == "receive":
            self._transport.receive(message, schedule.lane_of(message))
        else:
            transfer = self._transport.wait(message)
            if not transfer.route.is_sender:
                stages.at_hand[message] = transfer.parcel()
            if trace:
                trace.add_transfer(transfer)


def shared_runner() -> Runner:
    """A process's models share one, as communicators cost memory on a card. Every rank must call this."""
    if ranks.world_size() == 1:
        return Runner()
    if together(
        "connecting", lambda: bool(_runner.cache_info().currsize and _runner().team.links.failure), any
    ):
        _runner.cache_clear()
    return _runner()


@cache
def _runner() -> Runner:
    return Runner()


def _compute(action: Compute | Pair, stages: Stages) -> None:
    if isinstance(action, Compute):
        stages.run(action)
    else:
        assert isinstance(stages, OverlappedStages)
        stages.run_pair(action)


@lru_cache(maxsize=16)
def _own_schedule(shape: Shape) -> Schedule:
    order = dualpipev(shape.ranks, shape.micro_batches, early_send=shape.early_send, paired=shape.paired)
    whole = add_communication(order if shape.training else forward_only(order))
    return whole._replace(actions=[whole.actions[shape.position]])
