"""Judging two runs. They are equal only if nothing differs, and nothing stood in the way of seeing that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from legacy_migration.compare.arrays import Tolerance
from legacy_migration.compare.recorder.recording import (
    BUFFER,
    DROPOUT,
    ENGINE,
    LOSS,
    NAME_REUSED,
    PARAMETER,
    STOPPED,
    TRAIN,
    UNCONFINED,
    UPDATES,
)
from legacy_migration.compare.recorder.settings import Settings
from legacy_migration.compare.records import Run
from legacy_migration.compare.steps import BATCH, OUTPUT, Difference, StepComparison, compare_steps
from paddle_ucx._util.console import counted
from paddle_ucx.errors import some_of

EQUAL, DIFFERENT, INCONCLUSIVE = "equal", "different", "inconclusive"
_ROUNDING = 1e-3  # a relative difference that rounding can grow to


@dataclass(frozen=True)
class Verdict:
    """The outcome of a comparison. Its lists hold whole sentences."""

    steps: StepComparison
    is_whole_job: bool
    problems: list[str]  # why the runs cannot be called equal
    causes: list[str]  # what may explain the difference
    notes: list[str]

    @property
    def result(self) -> str:
        return DIFFERENT if self.steps.first else INCONCLUSIVE if self.problems else EQUAL


def judge(old: Run, new: Run | None, settings: Settings, tolerance: Tolerance) -> Verdict:
    """There is no new run if the old one gave nothing to compare it with."""
    if new is None:
        problems = list(_failures(old)) or [
            "No step was seen in the old run. A step is a run of an Engine or an Executor, or a call of "
            "`backward`, in the script's own process."
        ]
        return Verdict(StepComparison(), False, problems, [], [])
    steps = compare_steps(old, new, tolerance)
    if steps.first and steps.first.kind in (LOSS, OUTPUT) and (names := _not_copied(old, new)):
        problem = (
            f"The results differ at step {steps.first.step}, which shows nothing: the new run could not be "
            f"given the old values of {some_of(names)}."
        )
        return Verdict(StepComparison(), False, [*_failures(old), *_failures(new), problem], [], [])
    is_whole_job = not any(
        rank.has_failed or (rank.end and rank.end.how == STOPPED) for rank in old.ranks + new.ranks
    )
    return Verdict(
        steps,
        is_whole_job,
        [*_failures(old), *_failures(new), *_blind_spots(old, new, steps), *_unlike_starts(old, new, steps)],
        list(_causes(old, new, steps, steps.first, settings)) if steps.first else [],
        list(_notes(old, new, steps, settings)),
    )


def _failures(run: Run) -> Iterator[str]:
    failed = [(number, rank) for number, rank in enumerate(run.ranks) if rank.has_failed]
    # When one rank fails, the others lose their connections or are ended by the launcher.
    for number, rank in sorted(failed, key=lambda item: item[1].end.time if item[1].end else math.inf)[:1]:
        who = f"Rank {number} of the {run.side} run" if len(run.ranks) > 1 else f"The {run.side} run"
        steps = counted(rank.step_count, "step")
        if rank.end:
            place = f" at {rank.end.place}" * bool(rank.end.place)
            yield f"{who} failed{place} after {steps}, with {rank.end.error.rstrip('.')}. See {rank.log}"
        else:
            yield f"{who} {run.exit}. It had done {steps}. See {rank.log}"
        if rank.end and rank.end.error == "PermissionError":
            yield "Only Python code and Paddle may write files here. For other programs, see --writable."


def _blind_spots(old: Run, new: Run, steps: StepComparison) -> Iterator[str]:
    if steps.not_finite:
        yield f"From step {min(steps.not_finite)} on both runs give NaN or infinity, which shows nothing."
    if steps.without_results:
        yield f"No loss or output of step {min(steps.without_results)} was seen in both runs."
    if old.fact(UPDATES) and not (steps.modes[TRAIN] or steps.first or new.has_failed):
        yield "The job trains, but no loss was seen: its main thread never calls `backward`."
    if steps.without_batch and old.fact(ENGINE):
        yield f"The batch of step {min(steps.without_batch)} was not seen in both runs."
    counts = [[rank.step_count for rank in run.ranks] for run in (old, new)]
    if counts[0] != counts[1] and not (steps.first or old.has_failed or new.has_failed):
        yield f"The runs reached the limit after other numbers of steps: {counts[0]} and {counts[1]}."


def _unlike_starts(old: Run, new: Run, steps: StepComparison) -> Iterator[str]:
    if not new.step_count:
        return
    # A run that has failed or gone another way may not have come to a later model.
    is_complete = not (steps.first or old.has_failed or new.has_failed)
    if unmatched := _unmatched_parameters(old, new, is_complete):
        yield f"The runs did not start from the same weights: {some_of(unmatched)} could not be matched."
    if is_complete and (rates := [sorted(run.fact(DROPOUT)) for run in (old, new)])[0] != rates[1]:
        first, second = (", ".join(values) or "none" for values in rates)
        yield f"The rates of dropout are {first} in the old run, and {second} in the new one."


def _unmatched_parameters(old: Run, new: Run, is_complete: bool) -> list[str]:
    old_weights, new_weights = _weights(old), _weights(new)
    created, stored = {weight["key"] for weight in old_weights}, _keys(old_weights, "stored")
    # One that the old run made and never initialized is in none of its programs.
    unmatched = [
        weight
        for weight in new_weights
        if weight["state"] == "unmatched" and (weight["key"] in stored or weight["key"] not in created)
    ]
    if is_complete:
        taken = _keys(new_weights, "taken")
        unmatched += [
            weight for weight in old_weights if weight["key"] in stored and weight["key"] not in taken
        ]
    return _names([weight for weight in unmatched if weight["kind"] == PARAMETER])


def _not_copied(old: Run, new: Run) -> list[str]:
    """The parameters that both runs create, and whose values the recorder never reached in the new one."""
    weights = _weights(new)
    keys = _keys(_weights(old), "stored") - _keys(weights, "taken") - _keys(weights, "unmatched")
    return _names([weight for weight in weights if weight["key"] in keys and weight["kind"] == PARAMETER])


def _causes(
    old: Run, new: Run, steps: StepComparison, first: Difference, settings: Settings
) -> Iterator[str]:
    if first.kind == BATCH:
        yield (
            "Both runs had the same seeds. Look for a changed call in the data's code (`check` finds those), "
            "for a seed from the clock, or for a random generator that a loader's thread shares."
        )
    if first.kind not in (LOSS, OUTPUT):
        return
    resets = [reset for rank in old.ranks for reset in rank.resets if not reset.was_undone]
    for reset in [reset for reset in resets if reset.before_step == first.step][:1]:
        yield (
            f"Paddle 2.6 put the initial weights back when it prepared the mode {reset.mode!r}, just "
            "before this step. That was a bug, and the new run keeps the trained ones. To compare the rest, "
            "add --keep-trained-weights."
        )
    if reused := sorted(old.fact(NAME_REUSED)):
        yield (
            f"On Paddle 2.6 two Engines' models shared the weights {some_of(reused)}, whose names are "
            "the same. In the new run each has its own."
        )
    if settings.keep_dropout and old.fact(DROPOUT):
        yield "Dropout draws other masks on the two versions. Leave out --keep-dropout."
    if kept := _names([weight for weight in _weights(new) if weight["state"] == "kept"]):
        yield f"The job computes other values for the buffers {some_of(kept)}."
    if steps.difference_at_first < _ROUNDING:
        yield (
            f"The relative difference is only {steps.difference_at_first:.1e}, and at most "
            f"{steps.largest_difference:.1e} in any step. If that is rounding, raise --rtol."
        )


def _notes(old: Run, new: Run, steps: StepComparison, settings: Settings) -> Iterator[str]:
    copied = [weight for weight in _weights(new) if weight["state"] == "taken" and not weight["was_equal"]]
    if unlike := _names([weight for weight in copied if not weight["is_alike"]]):
        yield (
            f"By itself the new run would initialize {some_of(unlike)} from another distribution than the "
            "old one. Here it was given the old values, so check that before you train from scratch."
        )
    if buffers := _names([weight for weight in copied if weight["kind"] == BUFFER]):
        yield f"The random buffers {some_of(buffers)} were copied from the old run."
    if old.fact(DROPOUT) and not settings.keep_dropout:
        yield "Dropout was off in both runs, since its masks depend on the version."
    if any(reset.was_undone for rank in old.ranks for reset in rank.resets):
        yield "The old run kept its trained weights where Paddle 2.6 by itself resets them."
    if steps.without_batch and not old.fact(ENGINE):
        yield f"No batch was seen in {counted(len(steps.without_batch), 'step')}, only results."
    if not settings.stand_ins:
        yield "The new run was started with plain Python, and not with `legacy-migration run`."
    if old.fact(UNCONFINED):
        yield "This kernel has no Landlock, so files that native code or other programs wrote are real."


def _weights(run: Run) -> list[dict[str, Any]]:
    return [weight for rank in run.ranks for weight in rank.weights.values()]


def _keys(weights: list[dict[str, Any]], state: str) -> set[str]:
    return {weight["key"] for weight in weights if weight["state"] == state}


def _names(weights: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(weight["name"] for weight in weights))
