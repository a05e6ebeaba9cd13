"""The order in which DualPipeV computes.

The model is cut into twice as many stages as there are ranks, and folded into a V: each rank holds one stage
of the way down and one of the way up. The algorithm is DeepSeek's DualPipe, halved as Sea AI Lab proposed.
"""

from collections import Counter, deque
from collections.abc import Iterator

from paddle_ucx.pipeline.actions import Action, Compute, Kind, Pair, Schedule, passes_of


def dualpipev(ranks: int, micro_batches: int, *, early_send: bool = True, paired: bool = False) -> Schedule:
    """With `early_send` every backward pass is split, and not only those whose dW fills a bubble.

    `paired` joins the forward and backward passes that a model may overlap.
    """
    # Fewer micro-batches cannot fill the V. They run as the first ones of a step that does.
    planned = max(micro_batches, 2 * ranks)
    actions: list[list[Action]] = [[] for _ in range(ranks)]
    for rank, own in enumerate(actions):
        for group in _Order(rank, ranks, early_send).groups(planned):
            kept = [one for one in group if one.micro_batch < micro_batches]
            if paired and len(kept) > 1 and kept[0].kind == "F":
                own += [Pair(kept[0], kept[1]), *kept[2:]]
            else:
                own += kept
    return Schedule([*range(ranks), *reversed(range(ranks))], actions)


def forward_only(schedule: Schedule) -> Schedule:
    passes = [[one for action in own for one in passes_of(action)] for own in schedule.actions]
    return schedule._replace(actions=[[one for one in own if one.kind == "F"] for own in passes])


class _Order:
    def __init__(self, rank: int, ranks: int, early_send: bool) -> None:
        self._rank, self._ranks, self._early_send = rank, ranks, early_send
        self._forwards, self._backwards = Counter[int](), Counter[int]()
        self._owed: deque[Compute] = deque()

    def groups(self, micro_batches: int) -> Iterator[list[Compute]]:
        down, up = self._rank, 2 * self._ranks - 1 - self._rank
        below, above = self._ranks - 1 - self._rank, self._rank + 1  # `above` counts this rank

        # Fill, until the first gradient comes back.
        for stage in [down] * 2 * below + [down, up] * above:
            yield self._forward(stage)
        for _ in range(below):
            yield from (self._input_gradient(up), self._oldest_weights(), self._forward(up))

        # Each micro-batch that enters a stage replaces one that leaves the other.
        for _ in range(micro_batches - 2 * below - above):
            yield self._forward(down) + self._backward(up)
            yield self._forward(up) + self._backward(down)

        # Drain. More and more dW is put off, to fill the waits at the end.
        for _ in range(below):
            yield self._backward(up)
            yield self._forward(up) + self._backward(down)
        for position, stage in enumerate([up, down] * above):
            yield self._backward(stage) if position < above else self._input_gradient(stage)
        for _ in range(below):
            yield from (self._oldest_weights(), self._input_gradient(down))
        while self._owed:
            yield self._oldest_weights()

    def _forward(self, stage: int) -> list[Compute]:
        return [self._next("F", stage, self._forwards)]

    def _backward(self, stage: int) -> list[Compute]:
        whole = self._next("B", stage, self._backwards)
        return [whole._replace(kind="dX"), whole._replace(kind="dW")] if self._early_send else [whole]

    def _input_gradient(self, stage: int) -> list[Compute]:
        first_half = self._next("dX", stage, self._backwards)
        self._owed.append(first_half._replace(kind="dW"))
        return [first_half]

    def _oldest_weights(self) -> list[Compute]:
        return [self._owed.popleft()]

    @staticmethod
    def _next(kind: Kind, stage: int, done: Counter[int]) -> Compute:
        done[stage] += 1
        return Compute(kind, stage, done[stage] - 1)
