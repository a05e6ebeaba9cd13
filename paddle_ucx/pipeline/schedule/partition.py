"""Cutting a model's layers into the stages of a V, for the shortest simulated step."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from math import fsum, inf
from operator import sub
from typing import NamedTuple

from paddle_ucx._util.console import size_text
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import Schedule, passes_of
from paddle_ucx.pipeline.schedule.balance import Boundaries, Nesting, balanced_cut, stages_of
from paddle_ucx.pipeline.schedule.bounds import lower_bound
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.search import best_order, check_size, first_order
from paddle_ucx.pipeline.schedule.simulate import ACTIVATIONS_CHANGE

MAX_LAYERS = 2_000
# In simulated passes, of which a second has about 400,000. They are counted, since all ranks must stop alike.
_SEARCH_EFFORT, _FINAL_EFFORT = 250_000, 300_000
_RUNS_OF_A_FINALIST = 100


class LayerCost(NamedTuple):
    """What a layer takes for one micro-batch, in ms and in bytes. The last one includes the loss."""

    forward: float
    input_gradient: float
    weight_gradients: float
    transfer: float  # of its output, to another rank
    activation_bytes: int
    state_bytes: int  # its weights, their gradients and the optimizer's state


class Cut(NamedTuple):
    """A model's stages, and what its step then takes."""

    boundaries: list[int]  # the first layer of each stage, and the number of layers: Paddle's `seg_method`
    step: float  # in ms
    costs: CostModel
    peak_bytes: list[int]  # of each rank: its state, and the most activations that it holds


def evaluate_cut(
    layers: Sequence[LayerCost],
    boundaries: Sequence[int],
    micro_batches: int,
    max_activations: int | None = None,
) -> Cut:
    """The step is that of `plan_step` for the cut's costs."""
    ranks = max(1, len(boundaries) // 2)
    _check_model(layers, ranks, micro_batches)
    cut = _checked_boundaries(boundaries, len(layers), ranks)
    return _Model(layers, ranks, micro_batches, max_activations).evaluate(cut)


def find_cut(
    layers: Sequence[LayerCost],
    ranks: int,
    micro_batches: int,
    *,
    max_activations: int | None = None,
    memory_limit: int | None = None,
    together: Sequence[Sequence[int]] = (),
    start: Sequence[int] | None = None,
) -> Cut:
    """The cut with the shortest step that the search finds, and among equals that with the least memory.

    `memory_limit` is in bytes, for each rank. Each group of layers in `together` stays on one rank. The
    result is no worse than `start`, if that meets both conditions.
    """
    _check_model(layers, ranks, micro_batches)
    nesting = _checked_nesting(len(layers), ranks, together)
    known = [] if start is None else [_checked_boundaries(start, len(layers), ranks)]
    known = list(filter(nesting.allows, known))
    model = _Model(layers, ranks, micro_batches, max_activations)
    limit = inf if memory_limit is None else memory_limit

    seeds = [balanced_cut(nesting, ranks, model.work_of)]
    assert seeds[0]
    if limit < inf:
        model.evaluate(seeds[0])  # which tells what the order holds
        seeds.append(
            balanced_cut(nesting, ranks, model.work_of, lambda *stages: model.bytes_of(*stages) <= limit)
        )
        seeds.append(balanced_cut(nesting, ranks, model.bytes_of))
    ranked = _search(model, nesting, [*filter(None, seeds), *known], limit)
    finalists = ranked[: max(1, _FINAL_EFFORT // (_RUNS_OF_A_FINALIST * model.passes))]
    cuts = [model.evaluate(boundaries) for boundaries in (*finalists, *known)]
    if all(max(cut.peak_bytes) > limit for cut in cuts):
        cuts += map(model.evaluate, filter(None, seeds))
    if fitting := [cut for cut in cuts if max(cut.peak_bytes) <= limit]:
        return min(fitting, key=lambda cut: (_rounded(cut.step), max(cut.peak_bytes)))
    least = min(max(cut.peak_bytes) for cut in cuts)
    raise PipelineError(
        f"a memory limit of {size_text(limit)}",
        f"the cut that needs least has {size_text(least)} ({least} bytes) on one of its {ranks} ranks",
        "Use more ranks, smaller micro-batches, recompute or a lower max_activations",
    )


class _Model:
    """The costs of a model's cuts, for one size of step."""

    def __init__(
        self, layers: Sequence[LayerCost], ranks: int, micro_batches: int, max_activations: int | None
    ) -> None:
        self._layers, self.ranks, self._count, self._max_activations = (
            layers,
            ranks,
            micro_batches,
            max_activations,
        )
        self.passes = 6 * ranks * micro_batches
        # Sums over the layers before each boundary.
        self._forward = [0.0, *accumulate(layer.forward for layer in layers)]
        self._work = [0.0, *accumulate(sum(layer[:3]) for layer in layers)]
        self._activations = [0, *accumulate(layer.activation_bytes for layer in layers)]
        self._state = [0, *accumulate(layer.state_bytes for layer in layers)]
        self._held: list[list[tuple[int, int]]] = []  # in the order of the cut that was evaluated last
        self._cuts: dict[Boundaries, Cut] = {}

    def evaluate(self, boundaries: Boundaries) -> Cut:
        if boundaries not in self._cuts:
            costs = self.costs(boundaries)
            clock = best_order(self.ranks, self._count, costs, self._max_activations)
            self._held = _held_at_peaks(clock.order())
            self._cuts[boundaries] = Cut(list(boundaries), clock.duration, costs, self.peak_bytes(boundaries))
        return self._cuts[boundaries]

    def costs(self, boundaries: Boundaries) -> CostModel:
        stages = [self._layers[start:end] for start, end in pairwise(boundaries)]
        forward, dx, dw = (
            tuple(fsum(layer[field] for layer in stage) for stage in stages) for field in range(3)
        )
        return CostModel(forward, dx, dw, tuple(stage[-1].transfer for stage in stages[:-1]))

    def peak_bytes(self, boundaries: Boundaries) -> list[int]:
        if not self._held:
            estimate = first_order(self.ranks, self._count, self.costs(boundaries), self._max_activations)
            self._held = _held_at_peaks(estimate.order())
        return [self.bytes_of(rank, *stages_of(boundaries, rank)) for rank in range(self.ranks)]

    def work_of(self, _: int, first: int, first_end: int, second: int, second_end: int) -> float:
        return self._work[first_end] - self._work[first] + self._work[second_end] - self._work[second]

    def bytes_of(self, rank: int, first: int, first_end: int, second: int, second_end: int) -> int:
        state, activations = self._state, self._activations
        down, up = activations[first_end] - activations[first], activations[second_end] - activations[second]
        held = max([of_first * down + of_second * up for of_first, of_second in self._held[rank]])
        return held + state[first_end] - state[first] + state[second_end] - state[second]

    def guess(self, boundaries: Boundaries) -> float:
        """A step's time without simulating it: the busiest rank's, and a little for uneven or slow stages."""
        work, forward, layers, ranks = self._work, self._forward, self._layers, self.ranks
        before = [work[boundary] for boundary in boundaries]
        stages = list(map(sub, before[1:], before))
        busiest: float = max(
            [
                forward[boundaries[rank]] + self._count * (stages[rank] + stages[~rank])
                for rank in range(ranks)
            ]
        )
        unevenness: float = ranks * sum([time * time for time in stages]) / (work[-1] or 1)
        return busiest + 2 * (
            unevenness + sum([layers[boundary - 1].transfer for boundary in boundaries[1:-1]])
        )

    def simulated(self, boundaries: Boundaries, to_beat: float) -> float | None:
        """None if no order can be that short."""
        costs = self.costs(boundaries)
        if lower_bound(self.ranks, self._count, costs) > to_beat * (1 + 1e-9):
            return None
        return first_order(self.ranks, self._count, costs, self._max_activations).duration


def _search(
    model: _Model, nesting: Nesting, seeds: list[Boundaries], memory_limit: float
) -> list[Boundaries]:
    """The cuts that were simulated, the best first. In a small model that is all that could win.

    The next is always that which promises most: its guess, corrected by the error of its neighbor's.
    """
    queue = [(False, -inf, 0.0, seed) for seed in sorted(set(seeds))]
    seen, effort, shortest = set(seeds), _SEARCH_EFFORT, inf
    results: list[tuple[float, int, Boundaries]] = []
    while queue and effort > 0:
        is_ruled_out, promise, error, boundaries = heappop(queue)
        effort -= 15 * model.ranks
        if not is_ruled_out:
            peak = max(model.peak_bytes(boundaries))
            if peak > memory_limit or not nesting.allows(boundaries):
                # It may still lie on the way to other cuts.
                heappush(queue, (True, promise, error, boundaries))
                continue
            if (step := model.simulated(boundaries, shortest)) is not None:
                effort -= model.passes
                shortest, error = min(shortest, step), step - model.guess(boundaries)
                results.append((_rounded(step), peak, boundaries))
        for neighbor in _neighbors(boundaries):
            effort -= 1
            if neighbor not in seen:
                seen.add(neighbor)
                effort -= 2 + model.ranks // 2
                heappush(queue, (False, model.guess(neighbor) + error, error, neighbor))
    return [boundaries for _, _, boundaries in sorted(results)]


def _neighbors(boundaries: Boundaries) -> Iterator[Boundaries]:
    """One stage has a layer less and another has one more. The stages between them keep their sizes."""
    for change in -1, 1:
        shifted = tuple(boundary + change for boundary in boundaries)
        for first in range(1, len(boundaries) - 1):
            for end in range(first + 1, len(boundaries)):
                if boundaries[first - 1] < shifted[first] and shifted[end - 1] < boundaries[end]:
                    yield boundaries[:first] + shifted[first:end] + boundaries[end:]


def _held_at_peaks(order: Schedule) -> list[list[tuple[int, int]]]:
    """For each rank, the activations of its two stages at the moments that can be its peak."""
    peaks = []
    for rank, actions in enumerate(order.actions):
        held, moments = [0, 0], set()
        for action in actions:
            for kind, stage, _ in passes_of(action):
                held[stage != rank] += ACTIVATIONS_CHANGE[kind]
                moments.add((held[0], held[1]))
        peaks.append(
            [(down, up) for down, up in sorted(moments) if not {(down + 1, up), (down, up + 1)} & moments]
        )
    return peaks


def _rounded(step: float) -> float:
    """Sums in another order differ in their last bits, which is a tie."""
    return float(f"{step:.9g}")


def _check_model(layers: Sequence[LayerCost], ranks: int, micro_batches: int) -> None:
    check_size(ranks, micro_batches)
    if not 2 * ranks <= len(layers) <= MAX_LAYERS:
        raise PipelineError(
            f"a model of {len(layers)} layers",
            f"a cut for {ranks} ranks takes from {2 * ranks} layers, one for each stage, to {MAX_LAYERS:,}",
            "Use fewer ranks" if len(layers) < 2 * ranks else "Join neighboring layers into blocks",
        )
    for index, layer in enumerate(layers):
        if not all(0 <= value < inf for value in layer):
            raise PipelineError(f"layer {index}", f"its costs are {layer}", "Give finite numbers, from 0 up")


def _checked_boundaries(boundaries: Sequence[int], layers: int, ranks: int) -> Boundaries:
    cut = tuple(map(int, boundaries))
    if len(cut) != 2 * ranks + 1 or (cut[0], cut[-1]) != (0, layers) or any(a >= b for a, b in pairwise(cut)):
        raise PipelineError(
            f"the cut {list(cut)}",
            f"it does not divide {layers} layers into two stages for each rank",
            f"Give {2 * ranks + 1} rising numbers from 0 to {layers}",
        )
    return cut


def _checked_nesting(layers: int, ranks: int, together: Sequence[Sequence[int]]) -> Nesting:
    subject = f"the layers that share weights, {[list(group) for group in together]}"
    if not all(0 <= layer < layers for group in together for layer in group):
        raise PipelineError(subject, f"the model has {layers} layers", f"Number them from 0 to {layers - 1}")
    nesting = Nesting(layers, together)
    if (most := nesting.most_ranks(0, layers)) < ranks:
        raise PipelineError(
            subject,
            f"no cut for {ranks} ranks keeps each group on one rank",
            f"Use at most {most}, or share the weights between ranks with SharedLayerDesc",
        )
    return nesting
