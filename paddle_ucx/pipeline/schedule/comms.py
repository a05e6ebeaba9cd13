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
from paddle_ucx.pipeline.schedule.clock import replay
from paddle_ucx.pipeline.schedule.costs import EVEN_COSTS, CostModel
from paddle_ucx.pipeline.schedule.simulate import Span, Timeline

# On one channel. The global order and the real costs can call for more. With nominal costs, DualPipeV comes
# within 1% of posting every receive at the start, for even passes and transfers that take up to two of them.
_MAX_OPEN_TRANSFERS = 2

# A transfer's sort key in the global order: its time in the dry run, and then what breaks ties.
_Key = tuple[float, ...]
_Keys = dict[Message, _Key]


def add_communication(
    schedule: Schedule, *, costs: CostModel | None = None, on_device: bool = False
) -> Schedule:
    """`costs` change the speed, never the outcome. With them, no transfer waits for room on its channel.

    `on_device` adds each message's overflow, and posts no receive ahead of its send. There, a waiting receive
    can hold up its rank. Posted early, it doubled a step's simulated time.
    """
    if costs:
        dry_run = replay(schedule, costs, on_device).timeline()
    else:
        # With transfers that take no time, both ends come to each at the same moment.
        nominal = EVEN_COSTS._replace(transfer=0) if on_device else EVEN_COSTS
        dry_run = replay(schedule._replace(communicators=4), nominal).timeline()
    keys = _global_order(schedule, dry_run, is_exact=costs is not None)
    incoming: list[list[Message]] = [[] for _ in schedule.actions]
    for message in keys:
        incoming[schedule.rank_of_stage[message.to_stage]].append(message)
    max_open = inf if costs else _MAX_OPEN_TRANSFERS
    with_sends = [list(_with_sends(schedule, actions)) for actions in schedule.actions]
    with_posts = [
        list(_with_receives(schedule, actions, messages, keys, max_open, spans if on_device else None))
        for actions, messages, spans in zip(with_sends, incoming, dry_run.passes, strict=True)
    ]
    if on_device:
        with_posts = _with_overflow(schedule, with_posts, keys)
    transfers = dry_run.transfers if costs else None
    return schedule._replace(
        actions=[list(_with_send_waits(schedule, actions, keys, transfers)) for actions in with_posts]
    )


def _global_order(schedule: Schedule, dry_run: Timeline, is_exact: bool) -> _Keys:
    """Real passes may take no time, so ties keep the dry run's order, which has causes before effects.

    With nominal costs, a pair's forward half is taken to send its output before the pair ends.
    """
    keys: _Keys = {}
    positions = {message: position for position, message in enumerate(dry_run.transfers)}
    for rank, (actions, spans) in enumerate(zip(schedule.actions, dry_run.passes, strict=True)):
        for passes in map(passes_of, actions):
            for compute in passes:
                if compute.kind != "dW" and (message := output_of(compute)) in positions:
                    exact = spans[passes[-1]].end, positions[message]
                    keys[message] = exact if is_exact else (spans[compute].end, rank)
    return keys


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
    max_open: float,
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
            is_early = open_receives[channel] >= max_open or key[0] > now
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


def _with_send_waits(
    schedule: Schedule, actions: list[Action], keys: _Keys, transfers: dict[Message, Span] | None
) -> Iterator[Action]:
    """A send holds its tensors until it is waited for, so only a few stay open.

    With the dry run's `transfers`, so do those that may still be under way if the link is somewhat slower.
    """
    open_sends: dict[Channel, deque[Message]] = defaultdict(deque)
    overflow_to_come = set(_messages_of(actions, "send overflow"))
    for action in actions:
        if isinstance(action, CommOp) and action.kind == "send overflow":
            overflow_to_come.remove(action.message)
        elif isinstance(action, CommOp) and action.kind == "send":
            queue = open_sends[schedule.channel_of(action.message)]
            while len(queue) >= _MAX_OPEN_TRANSFERS and queue[0] not in overflow_to_come:
                if transfers and _may_be_under_way(transfers[queue[0]], keys[action.message][0]):
                    break
                yield CommOp("wait", queue.popleft())
            queue.append(action.message)
        yield action
    yield from (CommOp("wait", message) for queue in open_sends.values() for message in queue)


def _may_be_under_way(transfer: Span, time: float) -> bool:
    return time < transfer.end + (transfer.end - transfer.start)


def _messages_of(actions: list[Action], kind: CommType) -> list[Message]:
    return [action.message for action in actions if isinstance(action, CommOp) and action.kind == kind]
