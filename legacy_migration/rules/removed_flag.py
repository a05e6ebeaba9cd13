"""The other removed flags."""

import re
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import flag_uses
from legacy_migration.sources.flags import Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Fix

# To a shell that sources it, or a launcher that splits it, `1 A=2` and `1,A=2` are two settings.
_SINGLE_VALUE = re.compile(r"[\w./:~+-]*")


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    is_accepted = parsed.code and parsed.code.calls("legacy_migration.install")
    for use in flag_uses(parsed, project):
        if use.name not in removed.OTHER_FLAGS:
            continue
        remedy = removed.OTHER_FLAGS[use.name]
        fix: Fix | str | None = None
        if use.removal and not remedy and project.can_lose(use.name):
            fix = (
                use.removal
                if _SINGLE_VALUE.fullmatch(use.value or "")
                else "its value may hold more than the flag's"
            )
        if use.way is Way.CALL and not is_accepted:
            hit = Hit(use.source, use.offset, f"Paddle 3 has no flag {use.name}, and raises", remedy, fix=fix)
        else:
            hit = Hit(use.source, use.offset, f"Paddle 3 ignores {use.name}", remedy, "warning", fix)
        yield hit._replace(severity="warning", fix=None) if use.is_guarded else hit


RULE = Rule(
    "removed-flag",
    "error",
    "Another flag that Paddle 3 has removed",
    "`set_flags` and `get_flags` raise for it, and PaddleFleetX gives them its `Global.flags`. In the "
    "environment it is ignored, which is a warning. The flags are "
    + ", ".join(f"`{name}`" for name in removed.OTHER_FLAGS),
    "Delete it",
    find,
    tuple(f"FLAGS_ {name}" for name in removed.OTHER_FLAGS),
    fixes="deletes those that have no successor, unless the project reads them",
)
