"""What another cut, or more memory, would give a step."""

from math import ceil, fsum
from operator import add
from typing import NamedTuple

from paddle_ucx.pipeline.schedule.actions import Schedule
from paddle_ucx.pipeline.schedule.bounds import lower_bound
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.search import best_order
from paddle_ucx.pipeline.schedule.simulate import simulate

_MORE_MEMORY = (4 / 3, 7 / 4, 3)
_NO_GAIN = 0.998


class Gain(NamedTuple):
    """A larger limit, and its step."""

    max_activations: int
    step_ms: float


class Advice(NamedTuple):
    """What could shorten a step. The names are keys of the JSON of `plan`."""

    rank_work_ms: list[float]
    even_cut_ms: float
    more_memory: list[Gain]
    lower_bound_ms: float


def advise(
    ranks: int, micro_batches: int, costs: CostModel, limit: int | None, schedule: Schedule, step: float
) -> Advice:
    """`schedule` takes `step` ms under that limit. Without one it is DualPipeV's, with its communication."""
    times = costs.pass_times(2 * ranks)
    stages = list(map(add, times["F"], times["B"]))
    even = evenly_cut(costs, 2 * ranks, 2 * ranks)
    if all(len(set(of_kind)) == 1 for of_kind in times.values()):
        even_step = step
    elif limit:
        even_step = best_order(ranks, micro_batches, even, limit, quick=True).duration
    else:
        even_step = simulate(schedule, even).duration
    return Advice(
        [micro_batches * (stages[rank] + stages[~rank]) for rank in range(ranks)],
        even_step,
        _gains_from_memory(ranks, micro_batches, costs, limit or 2 * ranks + 1, step),
        lower_bound(ranks, micro_batches, costs),
    )


def evenly_cut(costs: CostModel, stages: int, new_stages: int) -> CostModel:
    """The same work, in equal stages. Whole layers may not allow that."""
    times = costs.pass_times(stages)
    forward, dx, dw = (fsum(of_kind) / new_stages for of_kind in (times["F"], times["dX"], times["dW"]))
    return CostModel(forward, dx, dw, costs.transfer, costs.shared_link)


def _gains_from_memory(
    ranks: int, micro_batches: int, costs: CostModel, limit: int, step: float
) -> list[Gain]:
    """Of a few limits above `limit`, at which a step takes `step`, those that shorten it further."""
    gains: list[Gain] = []
    for larger in sorted({min(ceil(factor * limit), 2 * micro_batches) for factor in _MORE_MEMORY}):
        if larger > limit and is_shorter(lower_bound(ranks, micro_batches, costs, larger), step):
            duration = best_order(ranks, micro_batches, costs, larger, quick=True).duration
            if is_shorter(duration, step):
                gains.append(Gain(larger, step := duration))
    return gains


def is_shorter(step: float, other: float) -> bool:
    return step < _NO_GAIN * other
