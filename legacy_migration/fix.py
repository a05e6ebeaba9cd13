"""Making the rules' fixes: in memory and in rounds, until none is left, and only then on disk."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from legacy_migration import diffs, sources
from legacy_migration.check import check
from legacy_migration.discovery import Found
from legacy_migration.findings import Rule
from legacy_migration.project import Project
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Edit, Source, Unparsed
from paddle_ucx import disk

_MAX_ROUNDS = 30


class Change(NamedTuple):
    before: Source
    after: Source
    rounds: tuple[diffs.Round, ...]


@dataclass
class Plan:
    changes: dict[str, Change] = field(default_factory=dict)  # by real path
    refusals: dict[Path, str] = field(default_factory=dict)

    def project(self, paths: Sequence[Path]) -> Project:
        """As it will be."""
        return Project(paths, {real: change.after for real, change in self.changes.items()})


def plan(paths: Sequence[Path], files: Sequence[Found], rules: Collection[Rule]) -> Plan:
    """One fix can allow another, in another file too."""
    planned, roots = Plan(), {Path(os.path.realpath(path)) for path in paths}
    for _ in range(_MAX_ROUNDS):
        project, fixes = planned.project(paths), defaultdict(list)
        findings = check(files, rules, project).findings
        for finding in findings:
            if finding.fix and Path(finding.path) not in planned.refusals:
                fixes[Path(finding.path)].append(finding.fix)
        if not fixes:
            break
        for path, own in fixes.items():
            real = Path(os.path.realpath(path))
            try:
                if roots.isdisjoint((real, *real.parents)):
                    raise Unparsed("a link leads to it from the folders that were named")
                earlier = planned.changes.get(str(real))
                planned.changes[str(real)] = _changed(project.read(path), own, earlier)
            except Unparsed as failure:
                planned.refusals[path] = str(failure)
                planned.changes.pop(str(real), None)
        concerned = {finding.path for finding in findings} | set(map(str, fixes))
        files = [one for one in files if str(one.path) in concerned]
    return planned


def write(planned: Plan) -> None:
    """What cannot be written becomes a refusal."""
    for real, (before, after, _) in list(planned.changes.items()):
        try:
            if Path(real).read_bytes() != before.content:
                raise Unparsed("it has changed since it was read")
            disk.replace(Path(real), after.content, like=os.stat(real))
        except (OSError, Unparsed) as error:
            planned.refusals[before.path] = getattr(error, "strerror", None) or str(error)
            del planned.changes[real]


def diff(change: Change) -> Iterator[bytes]:
    return diffs.unified(change.rounds, change.after)


def _changed(source: Source, fixes: Iterable[Fix], earlier: Change | None) -> Change:
    edits = sorted(_compatible(fixes, len(source.text)))
    after = source.edited(edits)
    if failure := sources.parse(after).failure:
        raise Unparsed(f"the fix would break it: {failure}")
    rounds = *(earlier.rounds if earlier else ()), diffs.Round(source, edits)
    return Change(rounds[0].before, after, rounds)


def _compatible(fixes: Iterable[Fix], length: int) -> set[Edit]:
    """The edits of those that can be made at once. The others wait for the next round."""
    edits: set[Edit] = set()
    removed: Counter[int] = Counter()
    taken = bytearray(2 * length + 1)  # characters at odd places, and the gaps between them at even ones
    for fix in fixes:
        new = [one for one in fix.edits if one not in edits]
        spans = [
            (2 * one.start + 1, 2 * one.end) if one.end > one.start else (2 * one.start, 2 * one.start + 1)
            for one in new
        ]
        block, size = fix.siblings or (-1, 1)
        if removed[block] == size - 1 > 0 or any(1 in taken[start:end] for start, end in spans):
            continue
        removed[block] += 1
        edits.update(new)
        for start, end in spans:
            taken[start:end] = b"\1" * (end - start)
    return edits
