"""Fleet's own schedules, for comparison, as they run by default: a rank computes nothing during a transfer.

Both are written on DualPipeV's stages, two to a rank, so that one set of costs serves all.
"""

from collections.abc import Sequence

from paddle_ucx.pipeline.actions import Action, Compute, Kind, Message, Schedule, Traffic, input_of, output_of


def one_f_one_b(ranks: int, micro_batches: int) -> Schedule:
    empty = Schedule([stage // 2 for stage in range(2 * ranks)], [])

    def actions_of(rank: int) -> list[Action]:
        def passes(kind: Kind, number: int) -> list[Action]:
            stages = (2 * rank, 2 * rank + 1) if kind == "F" else (2 * rank + 1, 2 * rank)
            return [Compute(kind, stage, number) for stage in stages if 0 <= number < micro_batches]

        def receive(block: list[Action]) -> list[Action]:
            return _exchange([], [message for one in block for message in empty.needed_by(one)])

        def send(block: list[Action]) -> list[Action]:
            return _exchange([message for one in block for message in empty.made_by(one)], [])

        lead = ranks - 1 - rank
        actions = receive(passes("F", 0))
        for number in range(micro_batches + lead):
            forward, backward = passes("F", number), passes("B", number - lead)
            actions += [*forward, *send(forward), *receive(backward), *backward]
            actions += [*receive(passes("F", number + 1)), *send(backward)]
        return actions

    return empty._replace(actions=[actions_of(rank) for rank in range(ranks)])


def can_interleave(ranks: int, micro_batches: int) -> bool:
    """Otherwise fleet refuses, or runs variants that are not modelled here."""
    return ranks > 2 and micro_batches >= 2 * ranks and micro_batches % ranks == 0


def interleaved(ranks: int, micro_batches: int) -> Schedule:
    empty = Schedule([*range(ranks)] * 2, [])
    count = 2 * micro_batches

    def nth(kind: Kind, rank: int, position: int) -> list[Compute]:
        """The micro-batches go through a rank's two stages in rounds of one for each rank."""
        round_, second = divmod(position // ranks, 2)
        stage = rank + ranks * (second if kind == "F" else 1 - second)
        return [Compute(kind, stage, round_ * ranks + position % ranks)] if 0 <= position < count else []

    def arriving(kind: Kind, rank: int, position: int) -> list[Message]:
        """The input of that pass. Where the ring closes, what the other end has just made instead."""
        if rank != (0 if kind == "F" else ranks - 1):
            return [input_of(one) for one in nth(kind, rank, position)]
        made = map(output_of, nth(kind, ranks - 1 - rank, position - ranks))
        return list(filter(empty.is_between_stages, made))

    def actions_of(rank: int) -> list[Action]:
        lead = 2 * (ranks - 1 - rank) + ranks
        actions = _exchange([], arriving("F", rank, 0))
        for position in range(count + lead):
            block = nth("F", rank, position) + nth("B", rank, position - lead)
            made = [message for one in block for message in empty.made_by(one)]
            next_inputs = arriving("F", rank, position + 1) + arriving("B", rank, position + 1 - lead)
            actions += [*block, *_exchange(made, next_inputs)]
        return actions

    return empty._replace(actions=[actions_of(rank) for rank in range(ranks)])


def _exchange(sent: Sequence[Message], received: Sequence[Message]) -> list[Action]:
    posts = [*(Traffic("send", one) for one in sent), *(Traffic("receive", one) for one in received)]
    return [*posts, *(post._replace(verb="wait") for post in posts)]
