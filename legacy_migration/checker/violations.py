"""What the rules find in one file, and which of their fixes are proven."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from legacy_migration.checker import verification
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import settings
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.suppression import Suppressions


class RuleViolation(NamedTuple):
    """A violation with its rule."""

    rule: Rule
    violation: Violation
    is_suppressed: bool = False  # by a comment

    @property
    def has_fix(self) -> bool:
        return isinstance(self.violation.fix, Fix)

    def without_fix(self, cause: str) -> "RuleViolation":
        return self._replace(violation=self.violation._replace(fix=cause, fixed_with=None))


def find(parsed: ParsedFile, rules: Collection[Rule], project: Project) -> Iterator[RuleViolation]:
    configs, suppressions = list(project.configs(parsed)), cache(Suppressions)
    flags = parsed.flags + [use for config in configs for use in settings.inherited_flags(config)]
    for rule in rules:
        if not (rule.fixed_by_install and parsed.calls_install):
            for violation in rule.find(parsed, configs, flags, project):
                yield RuleViolation(
                    rule, violation, suppressions(violation.source).cover(violation.offset, rule.id)
                )


def verified(
    parsed: ParsedFile, violations: Sequence[RuleViolation], all_rounds: bool = False
) -> tuple[list[RuleViolation], list[Edit]]:
    """The violations, with the cause in place of each fix that fails, and the edits of this round.

    With `all_rounds`, the fixes that have to wait for a later round are tried too.
    """
    violations = sorted(violations, key=lambda item: item.violation.offset)
    fixes = {
        position: violation.fix
        for position, (_, violation, _) in enumerate(violations)
        if isinstance(violation.fix, Fix) and violation.source is parsed.source
    }
    selections = [verification.select(parsed.source, fixes)]
    while all_rounds and (edits := set(selections[-1].edits)):
        waiting = fixes.keys() - selections[-1].rejected.keys()
        fixes = {key: fixes[key] for key in sorted(waiting) if not edits.issuperset(fixes[key].edits)}
        selections.append(verification.select(parsed.source, fixes))
    for selection in selections:
        for position, cause in selection.rejected.items():
            violations[position] = violations[position].without_fix(cause)
    return violations, selections[0].edits
