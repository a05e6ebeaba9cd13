"""Comparing the steps of two runs."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from legacy_migration.compare.arrays import Mismatch, Tolerance, find_mismatch, relative_difference
from legacy_migration.compare.recorder.recording import DATA, ENGINE, FINISHED, INPUT, LOSS, OWN_PROGRAMS
from legacy_migration.compare.recorder.summaries import Summary
from legacy_migration.compare.records import RankRecord, Run, Step

BATCH, OUTPUT, STEPS = "batch", "output", "steps"  # with LOSS, the kinds of differences
# Two versions of NumPy round differently. A tolerance that is raised for losses must not hide other data.
_BATCH_TOLERANCE = Tolerance(1e-5, 0)


class Difference(NamedTuple):
    """The first thing that differs in a step."""

    step: int
    rank: int
    kind: str
    mode: str
    field: str
    where: str
    old: object
    new: object
    place: str


@dataclass
class StepComparison:
    """What is known after comparing all steps that both runs have."""

    first: Difference | None = None
    modes: Counter[str] = field(default_factory=Counter)  # of the steps compared, on the rank with most
    without_results: set[int] = field(default_factory=set)  # numbers of steps
    without_batch: set[int] = field(default_factory=set)
    not_finite: set[int] = field(default_factory=set)  # in both runs
    largest_difference: float = 0.0  # of results, relative
    difference_at_first: float = math.inf  # likewise, in the step of `first`


def compare_steps(old: Run, new: Run, tolerance: Tolerance) -> StepComparison:
    comparer = _Comparer(old, tolerance)
    for rank, records in enumerate(zip(old.ranks, new.ranks, strict=True)):
        comparer.compare_rank(rank, *records)
    return comparer.finish()


class _Comparer:
    def __init__(self, old: Run, tolerance: Tolerance) -> None:
        self._tolerance, self._result = tolerance, StepComparison()
        self._has_engine = bool(old.fact(ENGINE))
        # A static job's batches are in its feeds, and only one version's loader gives tensors.
        self._is_static = self._has_engine or bool(old.fact(OWN_PROGRAMS))
        self._differences: list[tuple[Difference, float]] = []
        self._with_results: set[int] = set()  # in a pipeline only some ranks have them
        self._with_batch: set[int] = set()

    def compare_rank(self, rank: int, old: RankRecord, new: RankRecord) -> None:
        modes, first = Counter[str](), None
        steps = (
            [step for step in side.steps if step.mode != DATA or not self._is_static] for side in (old, new)
        )
        for old_step, new_step in zip_longest(*steps):
            if old_step and new_step:
                modes[old_step.mode] += 1
                difference, size = self._compare(rank, old_step, new_step)
                first = first or (difference and (difference, size))
                continue
            step, shorter = (old_step, new) if old_step else (new_step, old)
            if not first and shorter.end and shorter.end.how == FINISHED:
                texts = ("goes on", "has ended") if old_step else ("has ended", "goes on")
                first = (
                    Difference(
                        step.number, rank, STEPS, step.mode, "the number of steps", "", *texts, step.place
                    ),
                    math.inf,
                )
            break
        self._differences += [first] if first else []
        self._result.modes |= modes

    def finish(self) -> StepComparison:
        result = self._result
        if self._differences:
            # Another batch on one rank explains other losses on all.
            result.first, result.difference_at_first = min(
                self._differences, key=lambda item: (item[0].step, item[0].kind != BATCH)
            )
        numbers = set(range(1, sum(count for mode, count in result.modes.items() if mode != DATA) + 1))
        result.without_results |= numbers - self._with_results
        result.without_batch = numbers - self._with_batch
        return result

    def _compare(self, rank: int, old: Step, new: Step) -> tuple[Difference | None, float]:
        def difference(kind: str, name: str, mismatch: Mismatch) -> Difference:
            return Difference(old.number, rank, kind, old.mode, name, *mismatch, new.place or old.place)

        if old.mode != new.mode:
            return difference(STEPS, "the mode", Mismatch("", old.mode, new.mode)), math.inf
        size = self._note_results(old, new)
        if old.mode != DATA and old.batch.keys() & new.batch.keys():
            self._with_batch.add(old.number)
        if found := self._find_mismatch(old.batch, new.batch, _BATCH_TOLERANCE):
            return difference(BATCH, *found), math.inf
        if found := self._find_mismatch(old.results, new.results, self._tolerance):
            return difference(LOSS if found[0].startswith(LOSS) else OUTPUT, *found), size
        return None, size

    def _note_results(self, old: Step, new: Step) -> float:
        """Returns their largest relative difference."""
        result, size = self._result, 0.0
        for name, first in old.results.items():
            if (second := new.results.get(name)) is None:
                result.without_results.add(old.number)
                continue
            if math.prod(first["shape"]):
                self._with_results.add(old.number)
            size = max(size, relative_difference(first, second))
            # Masked logits are infinite, but no loss should be.
            sign = "non_finite" if name.startswith(LOSS) else "has_nan"
            if first.get(sign) and second.get(sign):
                result.not_finite.add(old.number)
        result.largest_difference = max(result.largest_difference, size)
        return size

    def _find_mismatch(
        self, old: dict[str, Summary], new: dict[str, Summary], tolerance: Tolerance
    ) -> tuple[str, Mismatch] | None:
        for name in old | new:
            if name in old and name in new:
                # A model's input may be what another has computed.
                allowed = self._tolerance if name.startswith(INPUT) else tolerance
                if mismatch := find_mismatch(old[name], new[name], allowed):
                    return name, mismatch
            # An Engine's loader may give fields that the rank or the mode does not use, such as labels.
            elif not self._has_engine:
                return name, Mismatch("", *("present" if name in side else "absent" for side in (old, new)))
        return None
