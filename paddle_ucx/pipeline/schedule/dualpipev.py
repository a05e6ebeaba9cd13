"""The order in which DualPipeV computes.

The model is cut into twice as many stages as there are ranks, laid out as a V: each rank holds one stage of
the way down and one of the way up. The algorithm is DeepSeek's DualPipe, halved as Sea AI Lab proposed.
"""

from collections import Counter, deque
from collections.abc import Iterator

from paddle_ucx.pipeline.schedule.actions import (
    Action,
    Compute,
    ComputeType,
    OverlappedFB,
    Schedule,
    passes_of,
)


def dualpipev(
    ranks: int, micro_batches: int, *, early_send: bool = True, overlapped: bool = False
) -> Schedule:
    """With `early_send` every backward pass is split, and not only those whose dW fills a bubble.

    `overlapped` joins the forward and backward passes that a model may run at once.
    """
    # Fewer micro-batches cannot fill the V. They run as the first ones of a step that does.
    planned = max(micro_batches, 2 * ranks)
    actions_by_rank: list[list[Action]] = [[] for _ in range(ranks)]
    for rank, actions in enumerate(actions_by_rank):
        for group in _RankOrder(rank, ranks, early_send).groups(planned):
            kept = [compute for compute in group if compute.micro_batch < micro_batches]
            if overlapped and len(kept) > 1 and kept[0].kind == "F":
                actions += [OverlappedFB(kept[0], kept[1]), *kept[2:]]
            else:
                actions += kept
    return Schedule([*range(ranks), *reversed(range(ranks))], actions_by_rank)


def forward_only(schedule: Schedule) -> Schedule:
    forwards = [
        [compute for action in actions for compute in passes_of(action) if compute.kind == "F"]
        for actions in schedule.actions
    ]
    return schedule._replace(actions=forwards)


class _RankOrder:
    """The generator of one rank's passes, in groups that may overlap."""

    def __init__(self, rank: int, ranks: int, early_send: bool) -> None:
        self._rank, self._ranks, self._early_send = rank, ranks, early_send
        self._forwards, self._backwards = Counter[int](), Counter[int]()
        self._deferred: deque[Compute] = deque()

    def groups(self, micro_batches: int) -> Iterator[list[Compute]]:
        down, up = self._rank, 2 * self._ranks - 1 - self._rank
        below, above = self._ranks - 1 - self._rank, self._rank + 1  # `above` counts this rank

        # Warm-up, until the first gradient comes back.
        for stage in [down] * 2 * below + [down, up] * above:
            yield self._forward(stage)
        for _ in range(below):
            yield from (self._input_gradient(up), self._oldest_deferred(), self._forward(up))

        # Steady state: each micro-batch that enters a stage replaces one that leaves the other.
        for _ in range(micro_batches - 2 * below - above):
            yield self._forward(down) + self._backward(up)
            yield self._forward(up) + self._backward(down)

        # Cool-down. More and more dW is deferred, to fill the bubbles at the end.
        for _ in range(below):
            yield self._backward(up)
            yield self._forward(up) + self._backward(down)
        for index, stage in enumerate([up, down] * above):
            yield self._backward(stage) if index < above else self._input_gradient(stage)
        for _ in range(below):
            yield from (self._oldest_deferred(), self._input_gradient(down))
        while self._deferred:
            yield self._oldest_deferred()

    def _forward(self, stage: int) -> list[Compute]:
        return [_next_pass("F", stage, self._forwards)]

    def _backward(self, stage: int) -> list[Compute]:
        full = _next_pass("B", stage, self._backwards)
        return [full._replace(kind="dX"), full._replace(kind="dW")] if self._early_send else [full]

    def _input_gradient(self, stage: int) -> list[Compute]:
        compute = _next_pass("dX", stage, self._backwards)
        self._deferred.append(compute._replace(kind="dW"))
        return [compute]

    def _oldest_deferred(self) -> list[Compute]:
        return [self._deferred.popleft()]


def _next_pass(kind: ComputeType, stage: int, done: Counter[int]) -> Compute:
    done[stage] += 1
    return Compute(kind, stage, done[stage] - 1)
