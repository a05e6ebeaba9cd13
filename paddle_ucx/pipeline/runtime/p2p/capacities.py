"""The sizes of the buffers that a receive posts before it knows what comes. Both ends compute the same."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import zip_longest

# One long sample stops costing bandwidth after this many steps.
_REMEMBERED_STEPS = 4


class Capacities:
    """The buffer sizes for each stage's activations: enough for any that it sent in the last few steps."""

    def __init__(self) -> None:
        self._history: deque[dict[int, list[int]]] = deque(maxlen=_REMEMBERED_STEPS)
        self._current: dict[int, list[int]] = {}

    def begin_step(self) -> None:
        """Update the capacities. Within a step one end has seen more messages, so they would disagree."""
        stages = {stage for step in self._history for stage in step}
        self._current = {stage: _covering(step[stage] for step in self._history) for stage in stages}
        self._history.append(defaultdict(list))

    def of(self, stage: int) -> list[int]:
        return self._current.get(stage, [])

    def record(self, stage: int, sizes: Sequence[int]) -> None:
        self._history[-1][stage] = _covering([self._history[-1][stage], exact_capacities(sizes)])


def exact_capacities(sizes: Iterable[int]) -> list[int]:
    """The capacities that tensors of these sizes fill, largest first."""
    return sorted(filter(None, sizes), reverse=True)


def assign_buffers(sizes: Sequence[int], capacities: Sequence[int]) -> list[int | None]:
    """For each tensor the index of its buffer, or None if it is empty or overflows."""
    slots: list[int | None] = [None] * len(sizes)
    free = 0
    for tensor in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if free < len(capacities) and 0 < sizes[tensor] <= capacities[free]:
            slots[tensor], free = free, free + 1
    return slots


def _covering(capacities: Iterable[list[int]]) -> list[int]:
    return [max(sizes) for sizes in zip_longest(*capacities, fillvalue=0)]
