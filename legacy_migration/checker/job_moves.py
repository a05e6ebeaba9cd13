"""A job moves to the runtime whole or not at all: half of it runs on neither version of Paddle."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker import violations
from legacy_migration.checker.analysis.index import MAX_FILES, may_have_engine
from legacy_migration.checker.analysis.jobs import may_have_annotations
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import real_path
from legacy_migration.checker.rules import RULES
from legacy_migration.checker.rules.base import ENGINE_RULE, Rule
from legacy_migration.checker.violations import RuleViolation

_PARTS = [RULES[name] for name in (ENGINE_RULE, "auto-annotation", "static-mode", "use-new-executor")]
# The runtime's Engine reads the flag as 2.6 did. So the flag waits for its job, but holds none back.
_FLAG = RULES["executor-flag"]


class JobRole(NamedTuple):
    """How a file's edits depend on other files'. A group is jobs that share a module, named by one file."""

    group: Path | None = None  # which needs this file's edits
    needs: frozenset[Path] = frozenset()  # the groups without which they are not made
    obstacle: str | None = None


class JobMoves:
    """The groups of jobs in a project, and what keeps each from moving."""

    def __init__(
        self,
        project: Project,
        rules_of: Callable[[Path], Sequence[Rule] | None],
        refusals: Mapping[Path, str],
    ) -> None:
        """`rules_of` gives None for a file that is not to be changed. All paths are real."""
        self._project, self._rules_of, self._refusals = project, rules_of, refusals
        self._obstacle, self._parts = cache(self._find_obstacle), cache(self._find_parts)

    def role_of(self, parsed: ParsedFile, found: Sequence[RuleViolation]) -> JobRole | None:
        has_parts = any(item.rule in _PARTS and _is_part(item) for item in found)
        if any(map(_waits_for_job, found)) or (has_parts and self._project.engines.has_engine):
            return self._role(real_path(parsed.source.path), has_parts)
        return None

    def _role(self, path: Path, has_parts: bool) -> JobRole:
        project = self._project
        if project.index.files.is_too_large:
            return JobRole(
                obstacle=f"a project of more than {MAX_FILES:,} files is not searched for its jobs"
            )
        if path not in project.index.python_texts and has_parts:  # in a folder that git ignores
            return JobRole(obstacle=self._fault(path))
        if not project.engines.files:
            return JobRole()
        if group := self._groups.get(path):
            return JobRole(group if has_parts else None, frozenset({group}), self._obstacle(group))
        # A launch script belongs to the jobs that it names. Anything else may belong to any job.
        scripts = None if has_parts else project.config_usage.scripts_in(path)
        needs = frozenset(filter(None, map(self._groups.get, scripts)) if scripts else self._members)
        obstacles = chain([self._fault(path)] if has_parts else [], map(self._obstacle, sorted(needs)))
        return JobRole(None, needs, next(filter(None, obstacles), None))

    @cached_property
    def _groups(self) -> dict[Path, Path]:
        return self._project.jobs.groups(self._with_parts)

    @cached_property
    def _members(self) -> dict[Path, list[Path]]:
        members = defaultdict(list)
        for path in self._with_parts:
            members[self._groups[path]].append(path)
        return dict(members)

    @cached_property
    def _with_parts(self) -> list[Path]:
        texts = self._project.index.python_texts
        candidates = (path for path in sorted(self._project.jobs.files) if _may_have_parts(texts[path]))
        return [path for path in candidates if self._parts(path) != []]

    def _find_obstacle(self, group: Path) -> str | None:
        return next(filter(None, map(self._fault, self._members.get(group, ()))), None)

    def _fault(self, path: Path) -> str | None:
        name, parts, rules = os.path.relpath(path), self._parts(path), self._rules_of(path)
        if parts is None:
            return f"{name} could not be checked"
        if fault := next(filter(None, parts), None):
            return fault
        if rules is None:
            return f"{name} is excluded, or is not among the paths that were named"
        return f"{name} was left as it is ({self._refusals[path]})" if path in self._refusals else None

    def _find_parts(self, path: Path) -> list[str | None] | None:
        """For each thing that must change for the file's job to move, what prevents it. None if unknown."""
        parsed, rules = self._project.index.parse_file(path), self._rules_of(path)
        if not parsed.code:
            return None
        try:
            found = list(violations.find(parsed, _PARTS, self._project))
            found, _ = violations.verified(parsed, found, all_rounds=True)
        except RecursionError:
            return None
        parts = []
        for item in found:
            is_ignored = item.is_suppressed or (rules is not None and item.rule not in rules)
            if _is_part(part := item._replace(is_suppressed=is_ignored)):
                parts.append(_fault_of(part, parsed.source.describe(item.violation.offset)))
        return parts


def held_back(found: Sequence[RuleViolation], obstacle: str) -> list[RuleViolation]:
    cause = f"a job is moved whole or not at all, and {obstacle}"
    return [item.without_fix(cause) if _waits_for_job(item) else item for item in found]


def _waits_for_job(item: RuleViolation) -> bool:
    return item.rule in (*_PARTS, _FLAG) and (item.has_fix or bool(item.violation.fixed_with))


def _fault_of(part: RuleViolation, location: str) -> str | None:
    if part.is_suppressed:
        return f"{part.rule.id} is ignored at {location}"
    cause = f" ({part.violation.fix})" if isinstance(part.violation.fix, str) else ""
    return None if part.has_fix else f"{location} cannot be fixed{cause}"


def _is_part(item: RuleViolation) -> bool:
    """A warning may have nothing to do with the Engine, so it counts only where `fix` would repair it."""
    is_error = (item.violation.severity or item.rule.severity) == "error"
    return is_error or (item.has_fix and not item.is_suppressed)


def _may_have_parts(text: str) -> bool:
    has_name = "enable_static" in text or "use_new_executor" in text
    return has_name or may_have_engine(text) or may_have_annotations(text)
