"""Other removed names."""

from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import hit_on_absent, removal_if_unused
from legacy_migration.sources.parsed import Parsed


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    for node, path in code.uses(*removed.OTHER_NAMES):
        successor = removed.OTHER_NAMES[path]
        remedy = f"Use {successor}" if successor else "It has no successor: remove what needs it"
        fix = removal_if_unused(code, node, project)
        yield from hit_on_absent(code, node, f"{path} is gone", remedy, fix)


RULE = Rule(
    "removed-name",
    "error",
    "Another name that Paddle 3 has removed",
    "These internals are gone, among others: " + ", ".join(f"`{path}`" for path in removed.OTHER_NAMES),
    "Use the successor that the finding names",
    find,
    tuple(f"paddle {path.rpartition('.')[2]}" for path in removed.OTHER_NAMES),
    fixes="removes imports that are not used",
)
