"""Switching PIR off."""

from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import flag_uses
from legacy_migration.sources.parsed import Parsed


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    for use in flag_uses(parsed, project):
        if use.name in removed.PIR_FLAGS and (use.value or "").lower() in ("0", "false"):
            yield Hit(use.source, use.offset, f"{use.name}={use.value} does not bring 2.6's programs back")


RULE = Rule(
    "pir-disabled",
    "warning",
    "PIR is switched off",
    "Off was 2.6's default. On 3.3.1 `FLAGS_enable_pir_api=0` breaks `matmul`, `gelu`, attention and "
    "gradient merge in static programs, and `FLAGS_enable_pir_in_executor=0` crashes the executor",
    "Delete it. The runtime's Engine needs PIR",
    find,
    ("FLAGS_enable_pir",),
)
