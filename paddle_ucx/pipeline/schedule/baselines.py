"""Fleet's schedules, for comparison, as they run by default: a rank computes nothing during a transfer.

Both are written on DualPipeV's stages, two to a rank, so that one cost model serves all.
"""

from collections.abc import Sequence

from paddle_ucx.pipeline.schedule.actions import (
    Action,
    CommOp,
    Compute,
    ComputeType,
    Message,
    Schedule,
    input_of,
    output_of,
)


def one_f_one_b(ranks: int, micro_batches: int) -> Schedule:
    layout = Schedule([stage // 2 for stage in range(2 * ranks)], [])

    def actions_of(rank: int) -> list[Action]:
        def passes(kind: ComputeType, micro_batch: int) -> list[Action]:
            stages = (2 * rank, 2 * rank + 1) if kind == "F" else (2 * rank + 1, 2 * rank)
            return [Compute(kind, stage, micro_batch) for stage in stages if 0 <= micro_batch < micro_batches]

        def receive(block: list[Action]) -> list[Action]:
            return _exchange([], layout.received_for(*block))

        def send(block: list[Action]) -> list[Action]:
            return _exchange(layout.sent_after(*block), [])

        warmup = ranks - 1 - rank
        actions = receive(passes("F", 0))
        for micro_batch in range(micro_batches + warmup):
            forward, backward = passes("F", micro_batch), passes("B", micro_batch - warmup)
            actions += [*forward, *send(forward), *receive(backward), *backward]
            actions += [*receive(passes("F", micro_batch + 1)), *send(backward)]
        return actions

    return layout._replace(actions=[actions_of(rank) for rank in range(ranks)])


def can_interleave(ranks: int, micro_batches: int) -> bool:
    """For other sizes fleet refuses, or runs variants that are not modeled here."""
    return ranks > 2 and micro_batches >= 2 * ranks and micro_batches % ranks == 0


def interleaved(ranks: int, micro_batches: int) -> Schedule:
    layout = Schedule([*range(ranks)] * 2, [])
    count = 2 * micro_batches

    def nth_pass(kind: ComputeType, rank: int, index: int) -> list[Compute]:
        """A rank alternates between its two stages, with `ranks` micro-batches at a time."""
        round_, chunk = divmod(index // ranks, 2)
        stage = rank + ranks * (chunk if kind == "F" else 1 - chunk)
        return [Compute(kind, stage, round_ * ranks + index % ranks)] if 0 <= index < count else []

    def arriving(kind: ComputeType, rank: int, index: int) -> list[Message]:
        """The input of that pass. Where the ring closes, it is what the other end has just produced."""
        if rank != (0 if kind == "F" else ranks - 1):
            return list(map(input_of, nth_pass(kind, rank, index)))
        produced = map(output_of, nth_pass(kind, ranks - 1 - rank, index - ranks))
        return list(filter(layout.is_between_stages, produced))

    def actions_of(rank: int) -> list[Action]:
        warmup = 2 * (ranks - 1 - rank) + ranks
        actions = _exchange([], arriving("F", rank, 0))
        for index in range(count + warmup):
            block = nth_pass("F", rank, index) + nth_pass("B", rank, index - warmup)
            next_inputs = arriving("F", rank, index + 1) + arriving("B", rank, index + 1 - warmup)
            actions += [*block, *_exchange(layout.sent_after(*block), next_inputs)]
        return actions

    return layout._replace(actions=[actions_of(rank) for rank in range(ranks)])


def _exchange(sent: Sequence[Message], received: Sequence[Message]) -> list[Action]:
    posts = [CommOp("send", message) for message in sent]
    posts += [CommOp("receive", message) for message in received]
    return [*posts, *(CommOp("wait", post.message) for post in posts)]
