"""Times that no order of a V can beat."""

from itertools import accumulate
from math import inf

from paddle_ucx.pipeline.schedule.costs import CostModel


def lower_bound(ranks: int, micro_batches: int, costs: CostModel, max_activations: float = inf) -> float:
    """No step is shorter than this, in ms."""
    stages = 2 * ranks
    times, transfers = costs.pass_times(stages), _transfer_times(costs, stages)
    forward, lifetimes = times["F"], activation_lifetimes(costs, stages)
    first_starts = [0.0, *accumulate(map(sum, zip(forward, transfers, strict=True)))]
    # All micro-batches pass through the slowest stage or link in turn, and the last goes the whole way.
    bounds = [lifetimes[0] + (micro_batches - 1) * max(*forward, *transfers)]
    for down, up in enumerate(range(stages - 1, ranks - 1, -1)):
        work = micro_batches * sum(times[kind][stage] for kind in ("F", "B") for stage in (down, up))
        bounds.append(first_starts[down] + work)
        if max_activations < inf:
            # Until its first gradient comes, a rank can only fill its memory.
            first_gradient = first_starts[up] + lifetimes[up] - times["B"][up]
            bounds.append(first_gradient + work - max_activations * max(forward[down], forward[up]))
            held = micro_batches * (lifetimes[down] + lifetimes[up])
            bounds.append(first_starts[down] + held / max_activations)
    return max(bounds)


def activation_lifetimes(costs: CostModel, stages: int) -> list[float]:
    """The least time from the start of each stage's forward pass to the end of its dW."""
    times, transfers = costs.pass_times(stages), _transfer_times(costs, stages)
    round_trips = [times["F"][stage] + times["dX"][stage] + 2 * transfers[stage] for stage in range(stages)]
    to_the_end = list(accumulate(reversed(round_trips)))[::-1]
    return [time + dw for time, dw in zip(to_the_end, times["dW"], strict=True)]


def _transfer_times(costs: CostModel, stages: int) -> list[float]:
    """After each stage. Nothing leaves the rank at the bottom of the V, or after the last stage."""
    return [
        *(time * (stage != stages // 2 - 1) for stage, time in enumerate(costs.transfer_times(stages))),
        0,
    ]
