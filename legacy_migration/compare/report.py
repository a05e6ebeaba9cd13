"""A verdict as text and as JSON."""

import math
from collections.abc import Iterator, Sequence

from legacy_migration.compare.recorder.recording import DATA, FAILED, INPUT
from legacy_migration.compare.records import Run
from legacy_migration.compare.steps import BATCH, Difference
from legacy_migration.compare.verdict import EQUAL, Verdict
from paddle_ucx._util.console import counted


def as_text(verdict: Verdict, runs: Sequence[Run]) -> Iterator[str]:
    steps, ranks = verdict.steps, len(runs[0].ranks)
    modes = _modes(verdict)
    compared = counted(sum(modes.values()), "step")
    if modes:
        compared += f" ({', '.join(f'{count:,} {mode}' for mode, count in modes.items())})"
    compared += f" on {ranks} ranks" * (ranks > 1)
    if steps.first:
        yield from _difference_lines(steps.first, ranks)
    elif verdict.result == EQUAL:
        yield f"Equal: the batches and the results agree in {compared}."
        yield f"The largest relative difference is {steps.largest_difference:.1e}."
        yield (
            "That is the whole job."
            if verdict.is_whole_job
            else "The job goes on. To see more, raise --steps."
        )
    else:
        yield "Inconclusive." + f" No difference was found in {compared}, but:" * bool(modes)
    yield from verdict.problems
    yield from (f"Possible cause: {cause}" for cause in verdict.causes)
    yield from (f"Note: {note}" for note in verdict.notes)
    for run in runs:
        others = " and the files beside it" * (ranks > 1)
        yield f"Output of the {run.side} run (Paddle {run.paddle}): {run.ranks[0].log}{others}"


def as_json(verdict: Verdict, runs: Sequence[Run]) -> dict[str, object]:
    first = verdict.steps.first
    return {
        "result": verdict.result,
        "steps": sum(_modes(verdict).values()),
        "modes": _modes(verdict),
        "whole_job": verdict.is_whole_job,
        "largest_relative_difference": _finite(verdict.steps.largest_difference),
        "difference": first and {name: _finite(value) for name, value in first._asdict().items()},
        "problems": verdict.problems,
        "possible_causes": verdict.causes,
        "notes": verdict.notes,
        "runs": {
            run.side: {
                "paddle": run.paddle,
                "ranks": [
                    {
                        "steps": rank.step_count,
                        "end": rank.end.how if rank.end else FAILED,
                        "log": str(rank.log),
                    }
                    for rank in run.ranks
                ],
            }
            for run in runs
        },
    }


def _modes(verdict: Verdict) -> dict[str, int]:
    return {mode: count for mode, count in verdict.steps.modes.items() if mode != DATA}


def _difference_lines(difference: Difference, ranks: int) -> Iterator[str]:
    step, rank, kind, mode, field, where, old, new, place = difference
    details = [mode] * (mode != DATA) + [f"rank {rank}"] * (ranks > 1) + [place] * bool(place)
    when = f"{'before' if mode == DATA else 'at'} step {step}" + f" ({', '.join(details)})" * bool(details)
    subject = f"the batch's {field}" if kind == BATCH and not field.startswith((BATCH, INPUT)) else field
    yield f"Different {when}: {subject} differs{f' {where}' * bool(where)}."
    yield f"  old: {_shown(old)}"
    yield f"  new: {_shown(new)}"
    if step > 1:
        yield "Step 1 agrees." if step == 2 else f"Steps 1 to {step - 1} agree."


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity, so those become text."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
