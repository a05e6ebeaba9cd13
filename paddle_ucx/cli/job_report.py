"""`doctor`'s report under launch, whose size does not grow with the number of ranks."""

import json
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import groupby
from statistics import median
from typing import TypedDict

from paddle_ucx._util.console import print_line, print_table
from paddle_ucx.cli.outcomes import Outcome, verdict

_MAX_GROUPS = 8
_MAX_RANGES = 16
_MAX_NAMED_FAILURES = 16


class System(TypedDict):
    """A rank's device model, package versions and environment variables."""

    device: str
    versions: dict[str, str]
    settings: dict[str, str]


class RankReport(TypedDict):
    """What one rank sends to rank 0."""

    host: str
    device: str
    system: System
    outcomes: dict[str, Outcome]


class _SystemGroup(System):
    """A system, with the ranks that have it."""

    ranks: str


class _OutcomeGroup(Outcome):
    """An outcome, with the ranks that had it."""

    ranks: str


class _Systems(TypedDict):
    """The distinct systems of a job."""

    groups: list[_SystemGroup]
    ranks_left_out: int


class _Spread(TypedDict):
    """The range of one figure among the ranks."""

    median: float
    min: float
    min_rank: int
    max: float
    max_rank: int


class _GroupedOutcomes(TypedDict):
    """The fields that every `CheckSummary` has."""

    ok: bool
    failed_ranks: str
    groups: list[_OutcomeGroup]
    ranks_left_out: int


class CheckSummary(_GroupedOutcomes, total=False):
    """All ranks' outcomes of one check. Figures are a spread, since no two ranks measure the same."""

    figures: dict[str, _Spread]


class JobReport(TypedDict):
    """The JSON that docs/commands.md describes."""

    ok: bool
    world_size: int
    hosts: int
    backend: str | None
    systems: _Systems
    checks: dict[str, CheckSummary]
    failed_on: dict[str, str]


def merge(by_rank: Sequence[RankReport]) -> JobReport:
    outcomes, systems = [report["outcomes"] for report in by_rank], [report["system"] for report in by_rank]
    failures = [sum(not outcome["ok"] for outcome in of_rank.values()) for of_rank in outcomes]
    suspects = sorted(
        (rank for rank, count in enumerate(failures) if count), key=lambda rank: -failures[rank]
    )
    groups = _group_ranks(systems)
    return {
        "ok": not suspects,
        "world_size": len(by_rank),
        "hosts": len({report["host"] for report in by_rank}),
        "backend": outcomes[0]["all_reduce"].get("backend") if "all_reduce" in outcomes[0] else None,
        "systems": {
            "groups": [{"ranks": _as_ranges(ranks), **systems[ranks[0]]} for ranks in groups],
            "ranks_left_out": len(by_rank) - sum(map(len, groups)),
        },
        "checks": {check: summarize([of_rank[check] for of_rank in outcomes]) for check in outcomes[0]},
        "failed_on": {
            str(rank): f"{by_rank[rank]['host']} {by_rank[rank]['device']}"
            for rank in suspects[:_MAX_NAMED_FAILURES]
        },
    }


def summarize(by_rank: Sequence[Outcome]) -> CheckSummary:
    outcomes, measurements = [outcome.copy() for outcome in by_rank], defaultdict(list)
    for rank, outcome in enumerate(outcomes):
        for name, value in outcome.pop("figures", {}).items():
            measurements[name].append((round(value, 2), rank))
    failed = [rank for rank, outcome in enumerate(outcomes) if not outcome["ok"]]
    groups = _group_ranks(outcomes, set(failed))
    summary: CheckSummary = {
        "ok": not failed,
        "failed_ranks": _as_ranges(failed),
        "groups": [{"ranks": _as_ranges(ranks), **outcomes[ranks[0]]} for ranks in groups],
        "ranks_left_out": len(outcomes) - sum(map(len, groups)),
    }
    if measurements:
        summary["figures"] = {name: _spread(values) for name, values in measurements.items()}
    return summary


def show(report: JobReport) -> None:
    for system in report["systems"]["groups"]:
        print_line(f"ranks {system['ranks']}: {system['device']}")
        print_table(list((system["versions"] | system["settings"]).items()), "  ")
    for check, summary in report["checks"].items():
        for group in summary["groups"]:
            print_line(f"{check:16} ranks {group['ranks']} {verdict(group)}")
            for frame in group.get("stack", ()):
                print_line(f"{'':18} in {frame}")
        if summary["ranks_left_out"]:
            print_line(f"{check:16} {summary['ranks_left_out']} more ranks have other results")
        for name, spread in summary.get("figures", {}).items():
            print_line(
                f"{'':18} {name:18} {spread['median']:g} (from {spread['min']:g} to {spread['max']:g})"
            )
    for rank, location in report["failed_on"].items():
        print_line(f"rank {rank} is {location}")


def _group_ranks(by_rank: Sequence[Mapping[str, object]], failed: Container[int] = ()) -> list[list[int]]:
    """A few groups of ranks with equal values. The rarest failure comes first, as the likeliest cause."""
    groups = defaultdict(list)
    for rank, value in enumerate(by_rank):
        groups[json.dumps(value, sort_keys=True)].append(rank)
    *others, most_common = sorted(groups.values(), key=lambda ranks: (ranks[0] not in failed, len(ranks)))
    return [*others[: _MAX_GROUPS - 1], most_common]


def _as_ranges(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    shown = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MAX_RANGES])
    return f"{shown} and {sum(map(len, runs[_MAX_RANGES:]))} more" if runs[_MAX_RANGES:] else shown


def _spread(values_and_ranks: list[tuple[float, int]]) -> _Spread:
    (lowest, min_rank), (highest, max_rank) = min(values_and_ranks), max(values_and_ranks)
    middle = round(median(value for value, _ in values_and_ranks), 2)
    return {"median": middle, "min": lowest, "min_rank": min_rank, "max": highest, "max_rank": max_rank}
