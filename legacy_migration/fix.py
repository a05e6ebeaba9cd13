"""Making the rules' fixes: in memory and in rounds, until none is left, and only then on disk."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from legacy_migration import diffs, rewriting
from legacy_migration.check import check
from legacy_migration.discovery import Found, every_name
from legacy_migration.findings import Rule
from legacy_migration.project import Project, inode_of, roots_of
from legacy_migration.sources.text import Edit, Source, Unparsed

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

    def refuse(self, path: Path, error: OSError | Unparsed) -> None:
        self.refusals[path] = getattr(error, "strerror", None) or str(error)
        self.changes.pop(os.path.realpath(path), None)


def recover(paths: Sequence[Path], files: Sequence[Found]) -> None:
    """Clear up after a run that was killed, whichever of the project's files that one was fixing."""
    folders = {path.parent for path in every_name([*paths, *roots_of(paths)], rewriting.is_temporary)}
    folders.update(Path(os.path.realpath(file.path)).parent for file in files)
    for folder in folders:
        rewriting.recover(folder)


def plan(paths: Sequence[Path], files: Sequence[Found], rules: Collection[Rule]) -> Plan:
    """One fix can allow another, in another file too."""
    planned, roots = Plan(), {Path(os.path.realpath(path)) for path in paths}
    hard_links = _hard_links(files)
    for _ in range(_MAX_ROUNDS):
        project = planned.project(paths)
        report = check(files, rules, project)
        if not (
            pending := {path: edits for path, edits in report.edits.items() if path not in planned.refusals}
        ):
            break
        for path, edits in pending.items():
            real = Path(os.path.realpath(path))
            try:
                if roots.isdisjoint((real, *real.parents)):
                    raise Unparsed("a link leads to it from the folders that were named")
                if any(pending.get(name) != edits for name in hard_links.get(path, ())):
                    raise Unparsed("the fix is not right under the name of another of its hard links")
                rewriting.require_writable(real)
                planned.changes[str(real)] = _changed(
                    project.read(path), edits, planned.changes.get(str(real))
                )
            except (OSError, Unparsed) as error:
                for name in hard_links.get(path, [path]):
                    planned.refuse(name, error)
        concerned = {finding.path for finding in report.findings}
        files = [file for file in files if str(file.path) in concerned]
    return planned


def write(planned: Plan) -> None:
    """What cannot be written becomes a refusal."""
    for real, (before, after, _) in list(planned.changes.items()):
        try:
            rewriting.rewrite(Path(real), before.content, after.content)
        except (OSError, Unparsed) as error:
            planned.refuse(before.path, error)


def diff(change: Change, redact: bool = False) -> diffs.Diff:
    return diffs.unified(change.rounds, change.after, redact)


def _changed(source: Source, edits: Sequence[Edit], earlier: Change | None) -> Change:
    rounds = *(earlier.rounds if earlier else ()), diffs.Round(source, edits)
    return Change(rounds[0].before, source.edited(edits), rounds)


def _hard_links(files: Sequence[Found]) -> dict[Path, list[Path]]:
    """For each file, all the names that it has among them."""
    names = defaultdict(list)
    for file in files:
        if os.path.isfile(file.path):
            names[inode_of(file.path)].append(file.path)
    return {path: paths for paths in names.values() for path in paths}
