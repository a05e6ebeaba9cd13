"""The pass that adds sends, receives and waits to an order of computation.

All ranks post their transfers in one common order: that in which they are sent in a rehearsal of the step.
The earliest open transfer then has both of its ends posted, so the step ends even if every post blocks. On a
card one can: a receive that waits for its sender holds up whatever synchronises the device.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from math import inf

from paddle_ucx.pipeline.actions import Action, Lane, Message, Schedule, Traffic, output_of
from paddle_ucx.pipeline.simulate import Costs, simulate

# Real costs change the speed, never the outcome. Rehearsed with this link, the order is within 1% of posting
# every receive at the start, for even passes and transfers that take up to two of them.
_REHEARSAL = Costs(forward=1, input_gradient=1, weight_gradients=1, transfer=1.5)
# On one lane. The common order can call for a few more receives.
_OPEN_TRANSFERS = 2

_Turns = dict[Message, tuple[float, int]]


def add_communication(order: Schedule) -> Schedule:
    with_sends = [list(_with_sends(order, own)) for own in order.actions]
    incoming: list[list[Message]] = [[] for _ in with_sends]
    for own in with_sends:
        for message in _sent_in(own):
            incoming[order.lane_of(message).receiver].append(message)
    ranks = list(zip(with_sends, incoming, strict=True))
    unbounded = [[*(Traffic("receive", one) for one in messages), *own] for own, messages in ranks]
    turns = {
        output_of(one): (span.end, rank)
        for rank, passes in enumerate(simulate(order._replace(actions=unbounded), _REHEARSAL).passes)
        for one, span in passes.items()
        if one.kind != "dW"
    }
    complete = (_with_receives(order, own, messages, turns) for own, messages in ranks)
    return order._replace(actions=[list(_with_sends_closed(order, list(own))) for own in complete])


def _with_sends(order: Schedule, computes: Sequence[Action]) -> Iterator[Action]:
    """Wait for an input just before its use, and send an output as soon as it exists."""
    for action in computes:
        yield from (Traffic("wait", message) for message in order.needed_by(action))
        yield action
        yield from (Traffic("send", message) for message in order.made_by(action))


def _with_receives(
    order: Schedule, own: list[Action], incoming: list[Message], turns: _Turns
) -> Iterator[Action]:
    """Post each receive as early as the common order and the room on its lane allow."""
    due = deque(sorted(incoming, key=turns.__getitem__))
    send_turns = deque([*map(turns.__getitem__, _sent_in(own)), (inf, 0)])
    posted = Counter[Lane]()
    for action in own:
        is_due_by = turns[action.message] if isinstance(action, Traffic) else (-inf, 0)
        while due and turns[due[0]] < send_turns[0]:
            if posted[order.lane_of(due[0])] >= _OPEN_TRANSFERS and turns[due[0]] > is_due_by:
                break
            posted[order.lane_of(due[0])] += 1
            yield Traffic("receive", due.popleft())
        yield action
        if isinstance(action, Traffic) and action.verb == "send":
            send_turns.popleft()
        elif isinstance(action, Traffic):
            posted[order.lane_of(action.message)] -= 1


def _with_sends_closed(order: Schedule, own: list[Action]) -> Iterator[Action]:
    """A send holds its tensors until it is waited for."""
    open_sends: dict[Lane, deque[Message]] = defaultdict(deque)
    for action in own:
        if isinstance(action, Traffic) and action.verb == "send":
            on_lane = open_sends[order.lane_of(action.message)]
            if len(on_lane) == _OPEN_TRANSFERS:
                yield Traffic("wait", on_lane.popleft())
            on_lane.append(action.message)
        yield action
    yield from (Traffic("wait", message) for on_lane in open_sends.values() for message in on_lane)


def _sent_in(own: list[Action]) -> list[Message]:
    return [action.message for action in own if isinstance(action, Traffic) and action.verb == "send"]
