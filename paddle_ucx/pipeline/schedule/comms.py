"""Adding sends, receives and waits to a schedule that only computes.

All ranks post their transfers in one global order: that in which they are sent in a dry run of the step. The
earliest open transfer then has both of its ends posted, so the step ends even if every post blocks. Each post
also has a fixed position among the passes. Tensor and data parallel peers have the same list of actions, so
their collectives fall into the same order.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from math import inf

from paddle_ucx.pipeline.schedule.actions import (
    Action,
    Channel,
    CommOp,
    CommType,
    Compute,
    Message,
    Schedule,
    output_of,
    passes_of,
)
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.simulate import Span, simulate

# Real costs change the speed, never the outcome. With this transfer time, the order is within 1% of posting
# every receive at the start, for even passes and transfers that take up to two of them.
_DRY_RUN_COSTS = CostModel(forward=1, input_gradient=1, weight_gradients=1, transfer=1.5)
# Both ends of a transfer then come to it at the same moment.
_DRY_RUN_COSTS_ON_DEVICES = _DRY_RUN_COSTS._replace(transfer=0)
# On one channel. The global order can call for a few more receives.
_MAX_OPEN_TRANSFERS = 2

# A transfer's sort key in the global order: its time in the dry run, and then what breaks ties.
_Key = tuple[float, ...]
_Keys = dict[Message, _Key]


def add_communication(schedule: Schedule, *, on_device: bool = False) -> Schedule:
    """`on_device` adds each message's overflow, and posts no receive ahead of its send.

    On a device, a waiting receive can hold up its rank. Posted early, it doubled a step's simulated time.
    """
    with_sends = [list(_with_sends(schedule, actions)) for actions in schedule.actions]
    incoming: list[list[Message]] = [[] for _ in with_sends]
    for actions in with_sends:
        for message in _messages_of(actions, "send"):
            incoming[schedule.channel_of(message).receiver].append(message)
    receives_first = [
        [*(CommOp("receive", message) for message in messages), *actions]
        for actions, messages in zip(with_sends, incoming, strict=True)
    ]
    costs = _DRY_RUN_COSTS_ON_DEVICES if on_device else _DRY_RUN_COSTS
    spans_by_rank = simulate(Schedule(schedule.rank_of_stage, receives_first), costs).passes
    keys: _Keys = {
        output_of(compute): (span.end, rank)
        for rank, spans in enumerate(spans_by_rank)
        for compute, span in spans.items()
        if compute.kind != "dW"
    }
    with_posts = [
        list(_with_receives(schedule, actions, messages, keys, spans if on_device else None))
        for actions, messages, spans in zip(with_sends, incoming, spans_by_rank, strict=True)
    ]
    if on_device:
        with_posts = _with_overflow(schedule, with_posts, keys)
    return schedule._replace(actions=[list(_with_send_waits(schedule, actions)) for actions in with_posts])


def _with_sends(schedule: Schedule, actions: Sequence[Action]) -> Iterator[Action]:
    """Wait for an input just before its use, and send an output as soon as it exists."""
    for action in actions:
        yield from (CommOp("wait", message) for message in schedule.received_for(action))
        yield action
        yield from (CommOp("send", message) for message in schedule.sent_after(action))


def _with_receives(
    schedule: Schedule,
    actions: list[Action],
    incoming: list[Message],
    keys: _Keys,
    spans: dict[Compute, Span] | None,
) -> Iterator[Action]:
    """Post each receive as early as the global order and the room on its channel allow.

    With the dry run's `spans`, it also comes after the passes that began before the message was sent.
    """
    unposted = deque(sorted(incoming, key=keys.__getitem__))
    send_keys = deque([*map(keys.__getitem__, _messages_of(actions, "send")), (inf,)])
    open_receives = Counter[Channel]()
    pass_starts = deque(spans[passes[0]].start for passes in map(passes_of, actions) if passes and spans)
    for action in actions:
        required_up_to = keys[action.message] if isinstance(action, CommOp) else (-inf,)
        now = pass_starts[0] if pass_starts else inf
        while unposted and (key := keys[unposted[0]]) < send_keys[0]:
            channel = schedule.channel_of(unposted[0])
            is_early = open_receives[channel] >= _MAX_OPEN_TRANSFERS or key[0] > now
            if is_early and key > required_up_to:
                break
            open_receives[channel] += 1
            yield CommOp("receive", unposted.popleft())
        yield action
        if not isinstance(action, CommOp):
            if pass_starts:
                pass_starts.popleft()
        elif action.kind == "send":
            send_keys.popleft()
        else:
            open_receives[schedule.channel_of(action.message)] -= 1


def _with_overflow(
    schedule: Schedule, actions_by_rank: list[list[Action]], keys: _Keys
) -> list[list[Action]]:
    """A receiver learns of an overflow only where it waits, so that is its position in the global order."""
    outgoing: list[list[Message]] = [[] for _ in actions_by_rank]
    overflow_keys: _Keys = {}
    for rank, actions in enumerate(actions_by_rank):
        latest_post: _Key = ()
        for index, action in enumerate(actions):
            if isinstance(action, CommOp) and action.kind == "wait":
                overflow_keys[action.message] = (*latest_post, rank, index)
                outgoing[schedule.channel_of(action.message).sender].append(action.message)
            elif isinstance(action, CommOp):
                latest_post = keys[action.message]

    def of_rank(actions: list[Action], sent: list[Message]) -> Iterator[Action]:
        unposted = deque(sorted(sent, key=overflow_keys.__getitem__))
        ops = [action for action in actions if isinstance(action, CommOp)]
        upcoming = deque((overflow_keys if kind == "wait" else keys)[message] for kind, message in ops)
        upcoming.append((inf,))
        for action in actions:
            if isinstance(action, CommOp) and action.kind == "wait":
                yield CommOp("receive overflow", action.message)
            yield action
            if isinstance(action, CommOp):
                upcoming.popleft()
                while unposted and overflow_keys[unposted[0]] < upcoming[0]:
                    yield CommOp("send overflow", unposted.popleft())

    return [list(of_rank(actions, sent)) for actions, sent in zip(actions_by_rank, outgoing, strict=True)]


def _with_send_waits(schedule: Schedule, actions: list[Action]) -> Iterator[Action]:
    """A send holds its tensors until it is waited for, so only a few stay open."""
    open_sends: dict[Channel, deque[Message]] = defaultdict(deque)
    overflow_to_come = set(_messages_of(actions, "send overflow"))
    for action in actions:
        if isinstance(action, CommOp) and action.kind == "send overflow":
            overflow_to_come.remove(action.message)
        elif isinstance(action, CommOp) and action.kind == "send":
            queue = open_sends[schedule.channel_of(action.message)]
            while len(queue) >= _MAX_OPEN_TRANSFERS and queue[0] not in overflow_to_come:
                yield CommOp("wait", queue.popleft())
            queue.append(action.message)
        yield action
    yield from (CommOp("wait", message) for queue in open_sends.values() for message in queue)


def _messages_of(actions: list[Action], kind: CommType) -> list[Message]:
    return [action.message for action in actions if isinstance(action, CommOp) and action.kind == kind]
