"""The best order of a V under a memory limit, among DualPipeV's and those of the list scheduler."""

from functools import lru_cache
from typing import Literal, NamedTuple

from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import OverlappedFB, Schedule
from paddle_ucx.pipeline.schedule.bounds import lower_bound
from paddle_ucx.pipeline.schedule.clock import Clock, replay
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev
from paddle_ucx.pipeline.schedule.list_scheduler import DX_DOWN, DX_UP, F_DOWN, F_UP, Policy, list_schedule
from paddle_ucx.pipeline.schedule.simulate import peak_activations

MIN_ACTIVATIONS = 2  # a micro-batch is in both of a rank's stages before its backward pass
# A search times about this many passes, in a second. It counts them, since all ranks must stop alike.
_EFFORT, _QUICK_EFFORT = 300_000, 100_000
# Fractions of a step that are given up: for less memory, for slack, and for pairs that the model overlaps.
_FOR_MEMORY, _FOR_SLACK, _FOR_PAIRS = 0.002, 0.01, 0.03


# The costs that a policy is shown. With rounded ones, no dW starts just before an input comes. Skewed ones
# break the ties among those, so that no pass counts on an input just in time. Delayed ones test for slack.
_View = Literal["exact", "rounded", "skewed", "delayed"]


class _Strategy(NamedTuple):
    """One way to run the list scheduler."""

    policy: Policy
    view: _View


# Each was chosen for what it adds to those before it, on pipelines of 2 to 8 ranks with varied costs.
_STRATEGIES = (
    _Strategy(Policy((F_UP, F_DOWN, DX_DOWN, DX_UP), 0, True, 0), "exact"),
    _Strategy(Policy((DX_DOWN, DX_UP, F_DOWN, F_UP), 0, False, 0), "rounded"),
    _Strategy(Policy((DX_UP, F_UP, F_DOWN, DX_DOWN), 0, True, 0), "exact"),
    _Strategy(Policy((F_DOWN, F_UP, DX_DOWN, DX_UP), 0, True, 1), "skewed"),
    _Strategy(Policy((F_UP, F_DOWN, DX_UP, DX_DOWN), 0, True, 0), "rounded"),
    _Strategy(Policy((F_UP, DX_DOWN, F_DOWN, DX_UP), 0.3, True, 1), "rounded"),
    _Strategy(Policy((F_UP, DX_UP, DX_DOWN, F_DOWN), 0, False, 0), "exact"),
    _Strategy(Policy((F_UP, F_DOWN, DX_UP, DX_DOWN), 0, True, 1), "exact"),
)


class _Candidate(NamedTuple):
    """A timed order, and what made it. DualPipeV's has no strategy."""

    clock: Clock
    limit: int
    strategy: _Strategy | None


def best_order(
    ranks: int,
    micro_batches: int,
    costs: CostModel,
    max_activations: int | None,
    *,
    early_send: bool = True,
    overlapped: bool = False,
    on_device: bool = False,
    communicators: int = 4,
    quick: bool = False,
) -> Clock:
    """The order with its times. Without a limit it is DualPipeV's.

    While the effort lasts, every smaller limit that could do as well is tried too, so more memory gives no
    slower step and none is spent for nothing. `quick` is for an estimate, at the given limit only.
    """
    fixed = replay(
        _fixed_order(ranks, micro_batches, early_send, overlapped, communicators), costs, on_device
    )
    if max_activations is None:
        return fixed
    check_limit(max_activations)
    search = _Search(fixed, costs, early_send, overlapped, on_device, quick)
    return search.run(min(max_activations, 2 * micro_batches))


def first_order(ranks: int, micro_batches: int, costs: CostModel, max_activations: int | None) -> Clock:
    """An estimate of `best_order` from a single run. With a limit, its step is about 1% longer."""
    order = _fixed_order(ranks, micro_batches, True, False, 4)
    if max_activations is None:
        return replay(order, costs)
    check_limit(max_activations)
    return list_schedule(order, micro_batches, costs, max_activations, _STRATEGIES[0].policy, False)


@lru_cache(maxsize=4)
def _fixed_order(
    ranks: int, micro_batches: int, early_send: bool, overlapped: bool, communicators: int
) -> Schedule:
    order = dualpipev(ranks, micro_batches, early_send=early_send, overlapped=overlapped)
    return order._replace(communicators=communicators)


def check_size(ranks: int, micro_batches: int) -> None:
    if ranks < 1 or micro_batches < 1:
        raise PipelineError(
            f"{ranks} ranks with {micro_batches} micro-batches",
            "that is no step",
            "Give at least one of each",
        )


def check_limit(max_activations: int) -> None:
    if not isinstance(max_activations, int) or max_activations < MIN_ACTIVATIONS:
        raise PipelineError(
            f"max_activations={max_activations!r}",
            "it counts forward passes, and a rank holds one of each of its two stages before a backward pass",
            f"Give a whole number from {MIN_ACTIVATIONS} up. On N ranks, DualPipeV's own order holds 2N + 1",
        )


class _Search:
    """The candidates for one step."""

    def __init__(
        self, fixed: Clock, costs: CostModel, early_send: bool, overlapped: bool, on_device: bool, quick: bool
    ) -> None:
        order = fixed.order()
        self._layout, self._ranks, self._count = (
            order._replace(actions=[]),
            len(order.actions),
            order.micro_batches,
        )
        self._costs, self._on_device, self._overlapped, self._quick = costs, on_device, overlapped, quick
        self._effort = _QUICK_EFFORT if quick else _EFFORT
        self._views = _views(costs, 2 * self._ranks)
        self._fixed = _Candidate(fixed, max(map(peak_activations, order.actions)), None)
        self._candidates: list[_Candidate] = []
        self._strategies = [
            _Strategy(policy._replace(early_send=early_send, overlapped=in_pairs), view)
            for policy, view in _STRATEGIES[: max(2, self._effort // (6 * self._passes * (1 + overlapped)))]
            for in_pairs in sorted({False, overlapped})
        ]

    @property
    def _passes(self) -> int:
        return 6 * self._ranks * self._count

    def run(self, max_activations: int) -> Clock:
        min_activations = max_activations if self._quick else MIN_ACTIVATIONS
        if self._fixed.limit <= max_activations:
            self._candidates.append(self._fixed)
        for limit in range(max_activations, min_activations - 1, -1):
            if not self._may_suffice(limit):
                break
            before = self._effort
            self._candidates.append(latest := self._best_at(limit))
            if limit > min_activations and self._effort < before - self._effort:
                self._bisect(latest)
                break
        # What a model gains from its pairs is not simulated, and DualPipeV's order has the most.
        if self._overlapped and self._fixed in _near_the_shortest(self._candidates, _FOR_PAIRS):
            return self._fixed.clock
        longest = self._longest_acceptable()
        acceptable = (candidate for candidate in self._candidates if candidate.clock.duration <= longest)
        return min(acceptable, key=lambda candidate: (candidate.limit, candidate.clock.duration)).clock

    def _longest_acceptable(self) -> float:
        return min(
            candidate.clock.duration * (1 + _FOR_MEMORY * (candidate is not self._fixed))
            for candidate in self._candidates
        )

    def _may_suffice(self, limit: int) -> bool:
        bound = lower_bound(self._ranks, self._count, self._costs, limit)
        return not self._candidates or bound <= self._longest_acceptable() * (1 + 1e-9)

    def _best_at(self, limit: int) -> _Candidate:
        candidates = [self._candidate(limit, strategy) for strategy in self._strategies]
        if self._overlapped:
            candidates = _near_the_shortest(candidates, _FOR_PAIRS)
            most = max(map(_pairs, candidates))
            candidates = [candidate for candidate in candidates if _pairs(candidate) >= 0.8 * most]
        candidates = _near_the_shortest(candidates, _FOR_SLACK)
        if len(candidates) == 1 or self._quick:
            return candidates[0]
        return min(
            candidates,
            key=lambda candidate: self._replay(candidate.clock, self._views["delayed"]).duration,
        )

    def _bisect(self, candidate: _Candidate) -> None:
        """Look for the least memory with which that candidate's strategy is as fast."""
        assert candidate.strategy
        too_small, enough = MIN_ACTIVATIONS - 1, candidate.limit
        while enough - too_small > 1:
            limit = (too_small + enough) // 2
            if self._may_suffice(limit):
                self._candidates.append(self._candidate(limit, candidate.strategy))
                if self._candidates[-1].clock.duration <= self._longest_acceptable():
                    enough = limit
                    continue
            too_small = limit

    def _candidate(self, limit: int, strategy: _Strategy) -> _Candidate:
        costs = self._views[strategy.view]
        clock = list_schedule(self._layout, self._count, costs, limit, strategy.policy, self._on_device)
        self._effort -= self._passes
        return _Candidate(
            clock if costs is self._costs else self._replay(clock, self._costs), limit, strategy
        )

    def _replay(self, clock: Clock, costs: CostModel) -> Clock:
        self._effort -= self._passes
        return replay(clock.order(), costs, self._on_device)


def _views(costs: CostModel, stages: int) -> dict[_View, CostModel]:
    times, transfers = costs.pass_times(stages), costs.transfer_times(stages)
    mean_pass = sum(times["F"] + times["B"]) / (3 * stages) or 1
    exact = times["F"], times["dX"], times["dW"], transfers

    def in_half_passes(*factors: float) -> CostModel:
        forward, dx, dw, transfer = (
            tuple(factor * round(2 * time / mean_pass) for time in of_kind)
            for factor, of_kind in zip(factors, exact, strict=True)
        )
        return CostModel(forward, dx, dw, transfer, costs.shared_link)

    return {
        "exact": costs,
        "rounded": in_half_passes(1, 1, 1, 1),
        "skewed": in_half_passes(100, 102, 98, 101),
        "delayed": costs._replace(transfer=tuple(1.1 * time + 0.1 * mean_pass for time in transfers)),
    }


def _near_the_shortest(candidates: list[_Candidate], fraction: float) -> list[_Candidate]:
    """The shortest first."""
    by_duration = sorted(candidates, key=lambda candidate: candidate.clock.duration)
    longest = by_duration[0].clock.duration * (1 + fraction)
    return [candidate for candidate in by_duration if candidate.clock.duration <= longest]


def _pairs(candidate: _Candidate) -> int:
    return sum(isinstance(action, OverlappedFB) for actions in candidate.clock.actions for action in actions)
