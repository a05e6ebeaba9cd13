"""Making the rules' fixes: in memory and in rounds until none is left, and only then on disk."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from legacy_migration.checker import writing
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.check import check
from legacy_migration.checker.discovery import DiscoveredFile, inode_of, project_files, roots_of
from legacy_migration.checker.parsers.edits import FileChange
from legacy_migration.checker.parsers.text import SourceError, real_path
from legacy_migration.checker.rules.base import Rule

_MAX_ROUNDS = 30


@dataclass
class FixPlan:
    """The files that `fix` changes, and those that it must leave as they are."""

    original: ProjectIndex
    changes: dict[Path, FileChange] = field(default_factory=dict)  # by real path
    refusals: dict[Path, str] = field(default_factory=dict)

    def edited_index(self) -> ProjectIndex:
        return self.original.with_edits({real: change.after for real, change in self.changes.items()})

    def refuse(self, path: Path, error: OSError | SourceError) -> None:
        self.refusals[path] = getattr(error, "strerror", None) or str(error)
        self.changes.pop(real_path(path), None)

    def write(self) -> None:
        """A file that cannot be written becomes a refusal."""
        for real, change in list(self.changes.items()):
            try:
                writing.rewrite(real, change.before.content, change.after.content)
            except (OSError, SourceError) as error:
                self.refuse(change.before.path, error)
        self.original = ProjectIndex(self.original.paths)  # replaced files have new inodes


def recover(paths: Sequence[Path], files: Sequence[DiscoveredFile]) -> None:
    """Clean up after a run that was killed, whichever of the project's files it was fixing."""
    folders = {path.parent for path in project_files([*paths, *roots_of(paths)], writing.is_temporary)}
    for folder in folders.union(real_path(file.path).parent for file in files):
        writing.recover(folder)


def plan_fixes(paths: Sequence[Path], files: Sequence[DiscoveredFile], rules: Collection[Rule]) -> FixPlan:
    """It takes rounds because one fix can allow another, in another file too."""
    plan, roots, hard_links = FixPlan(ProjectIndex(paths)), set(map(real_path, paths)), _hard_links(files)
    for _ in range(_MAX_ROUNDS):
        index = plan.edited_index()
        report = check(files, rules, index)
        pending = {path: edits for path, edits in report.edits.items() if path not in plan.refusals}
        if not pending:
            break
        for path, edits in pending.items():
            real = real_path(path)
            try:
                if roots.isdisjoint((real, *real.parents)):
                    raise SourceError("a link leads to it from the folders that were named")
                if any(pending.get(name) != edits for name in hard_links.get(path, ())):
                    raise SourceError("the fix is not right under the name of another of its hard links")
                writing.require_writable(real)
                change = plan.changes.get(real) or FileChange.unchanged(index.read(path))
                plan.changes[real] = change.edited(edits)
            except (OSError, SourceError) as error:
                for name in hard_links.get(path, [path]):
                    plan.refuse(name, error)
        with_findings = {finding.path for finding in report.findings}
        files = [file for file in files if str(file.path) in with_findings]
    return plan


def _hard_links(files: Sequence[DiscoveredFile]) -> dict[Path, list[Path]]:
    """For each file, all the names that it has among the files."""
    names = defaultdict(list)
    for file in files:
        if os.path.isfile(file.path):
            names[inode_of(file.path)].append(file.path)
    return {path: paths for paths in names.values() for path in paths}
