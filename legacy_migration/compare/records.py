"""Reading what the ranks of a run have recorded."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from legacy_migration.compare.recorder.recording import DATA, FAILED
from legacy_migration.compare.recorder.summaries import Summary


class Step(NamedTuple):
    """One run of an Engine or an executor, or the work up to one `backward`."""

    number: int  # from 1. A batch that no model took has the number of the next step.
    mode: str
    batch: dict[str, Summary]
    results: dict[str, Summary]
    place: str  # the job's file and line


class End(NamedTuple):
    """How a rank's record ends."""

    how: str
    time: float = 0
    error: str = ""
    place: str = ""
    module: str = ""  # that could not be imported


class Reset(NamedTuple):
    """Paddle 2.6's Engine has put the initial weights back."""

    before_step: int
    mode: str
    was_undone: bool


@dataclass
class RankRecord:
    """What one rank has seen."""

    log: Path
    steps: list[Step] = field(default_factory=list)
    step_count: int = 0  # without the batches that no model took
    weights: dict[str, dict[str, Any]] = field(default_factory=dict)  # the latest event of each key
    facts: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    resets: list[Reset] = field(default_factory=list)
    end: End | None = None  # if the process lived to write it

    @property
    def has_failed(self) -> bool:
        return self.end is None or self.end.how == FAILED


@dataclass
class Run:
    """One side of the comparison."""

    side: str
    paddle: str  # its version
    ranks: list[RankRecord]
    exit: str  # how its process ended, as a sentence's predicate

    def fact(self, name: str) -> set[str]:
        return {value for rank in self.ranks for value in rank.facts[name]}

    @property
    def step_count(self) -> int:
        return max(rank.step_count for rank in self.ranks)

    @property
    def has_failed(self) -> bool:
        return any(rank.has_failed for rank in self.ranks)


def read_record(path: Path, log: Path) -> RankRecord:
    record = RankRecord(log)
    if not path.exists():
        return record
    with path.open() as lines:
        # A process that is killed may leave half a line.
        for event in (json.loads(line) for line in lines if line.endswith("\n")):
            match event.pop("event"):
                case "step":
                    record.steps.append(Step(record.step_count + 1, **event))
                    record.step_count += event["mode"] != DATA
                case "weight":
                    record.weights[event["key"]] = event
                case "fact":
                    record.facts[event["name"]].add(event["value"])
                case "reset":
                    record.resets.append(Reset(record.step_count + 1, **event))
                case "end":
                    record.end = End(**event)
    return record
