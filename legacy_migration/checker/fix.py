"""Making the rules' fixes: in memory and in rounds until none is left, and only then on disk."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from legacy_migration.checker import writing
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.check import check
from legacy_migration.checker.discovery import DiscoveredFile, inode_of, project_files, roots_of
from legacy_migration.checker.job_moves import JobRole
from legacy_migration.checker.parsers.edits import FileChange
from legacy_migration.checker.parsers.text import Edit, SourceError, real_path
from legacy_migration.checker.rules.base import Rule

_MAX_ROUNDS = 30


@dataclass
class FixPlan:
    """The files that `fix` changes, and those that it must leave as they are."""

    original: ProjectIndex
    changes: dict[Path, FileChange] = field(default_factory=dict)  # by real path
    refusals: dict[Path, str] = field(default_factory=dict)
    stranded: list[Path] = field(default_factory=list)  # fixed without their job, and not put back
    roles: dict[Path, JobRole] = field(default_factory=dict)  # by real path, as each job was first moved

    def edited_index(self) -> ProjectIndex:
        return self.original.with_edits({real: change.after for real, change in self.changes.items()})

    def refuse(self, path: Path, error: OSError | SourceError) -> None:
        self.refusals[path] = getattr(error, "strerror", None) or str(error)
        self.changes.pop(real_path(path), None)

    def write(self) -> None:
        """A file that cannot be written becomes a refusal, and the other files of its job are put back."""
        written, failed = [], set[Path | None]()
        for real, change in list(self.changes.items()):
            role = self.roles.get(real, JobRole())
            if role.needs & failed:
                del self.changes[real]
                continue
            try:
                writing.rewrite(real, change.before.content, change.after.content)
                written.append((real, change, role))
            except (OSError, SourceError) as error:
                self.refuse(change.before.path, error)
                failed.add(role.group)
        for real, change, role in reversed(written):
            if role.needs & failed:
                self._put_back(real, change)
        self.original = ProjectIndex(self.original.paths)  # replaced files have new inodes

    def _put_back(self, real: Path, change: FileChange) -> None:
        try:
            writing.rewrite(real, change.after.content, change.before.content)
            del self.changes[real]
        except (OSError, SourceError):
            self.stranded.append(change.before.path)


def recover(paths: Sequence[Path], files: Sequence[DiscoveredFile]) -> None:
    """Clean up after a run that was killed, whichever of the project's files it was fixing."""
    folders = {path.parent for path in project_files([*paths, *roots_of(paths)], writing.is_temporary)}
    for folder in folders.union(real_path(file.path).parent for file in files):
        writing.recover(folder)


def plan_fixes(paths: Sequence[Path], files: Sequence[DiscoveredFile], rules: Collection[Rule]) -> FixPlan:
    """It starts again when it has to leave a file of a job, so that it leaves all of that job."""
    original, refusals = ProjectIndex(paths), dict[Path, str]()
    while True:
        plan = FixPlan(original, refusals=dict(refusals))
        _plan_rounds(plan, files, rules)
        if not _splits_a_job(plan, refusals):
            return plan
        refusals = plan.refusals


def _plan_rounds(plan: FixPlan, files: Sequence[DiscoveredFile], rules: Collection[Rule]) -> None:
    """It takes rounds because one fix can allow another, in another file too."""
    roots, hard_links = set(map(real_path, plan.original.paths)), _hard_links(files)
    known, with_findings = dict(plan.refusals), None
    for _ in range(_MAX_ROUNDS):
        index = plan.edited_index()
        report = check(files, rules, index, known, with_findings)
        for path, role in report.roles.items():
            if not role.obstacle:
                plan.roles.setdefault(real_path(path), role)
            elif role.group and plan.roles.get(real_path(path), JobRole()).group:
                plan.refuse(path, SourceError("not all edits that its job needs can be made together"))
        pending = {path: edits for path, edits in report.edits.items() if path not in plan.refusals}
        for path, edits in pending.items():
            real, names = real_path(path), hard_links.get(path, [path])
            try:
                _require_changeable(real, roots, [pending.get(name) for name in names])
                change = plan.changes.get(real) or FileChange.unchanged(index.read(path))
                plan.changes[real] = change.edited(edits)
            except (OSError, SourceError) as error:
                for name in names:
                    plan.refuse(name, error)
        if not pending or _splits_a_job(plan, known):
            return
        with_findings = {finding.path for finding in report.findings}


def _require_changeable(real: Path, roots: set[Path], edits_by_name: Sequence[list[Edit] | None]) -> None:
    if roots.isdisjoint((real, *real.parents)):
        raise SourceError("a link leads to it from the folders that were named")
    if any(edits != edits_by_name[0] for edits in edits_by_name):
        raise SourceError("the fix is not right under the name of another of its hard links")
    writing.require_writable(real)


def _splits_a_job(plan: FixPlan, known: Mapping[Path, str]) -> bool:
    """Whether a file that a job needs has been refused since the plan began."""
    return any(
        plan.roles.get(real_path(path), JobRole()).group for path in plan.refusals.keys() - known.keys()
    )


def _hard_links(files: Sequence[DiscoveredFile]) -> dict[Path, list[Path]]:
    """For each file, all the names that it has among the files."""
    names = defaultdict(list)
    for file in files:
        if os.path.isfile(file.path):
            names[inode_of(file.path)].append(file.path)
    return {path: paths for paths in names.values() for path in paths}
