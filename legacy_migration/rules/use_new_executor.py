"""use_new_executor."""

from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import OUR_ENGINE, Project
from legacy_migration.rules.common import hit_on_absent, is_fleetx, move_to_runtime, removal_if_unused
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_names import RUNTIME
from legacy_migration.sources.removal import Fix

_NAME = "use_new_executor"


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if code := parsed.code:
        for node, _ in code.uses(removed.USE_NEW_EXECUTOR):
            removal = removal_if_unused(code, node, project)
            fix = removal if isinstance(removal, Fix) else move_to_runtime(code, node, _NAME, project)
            yield from hit_on_absent(code, node, f"Paddle 3 has no {_NAME}", fix=fix)
    for config in project.configs(parsed):
        settings = list(config.named(_NAME))
        if settings and (is_fleetx(config) or parsed.source.names_paddle):
            for setting in settings:
                message = f"Paddle 3 has one executor, so {_NAME} chooses none"
                remedy = f"Pass its value to {OUR_ENGINE} as new_executor"
                yield Hit(setting.source, setting.entry.start, message, remedy, "warning")


RULE = Rule(
    "use-new-executor",
    "error",
    f"Paddle's `{_NAME}`, or a setting of that name in a Paddle job",
    "There is one executor now, and the function is gone",
    f"Use `{RUNTIME}.{_NAME}`, which reads the flag as 2.6 did",
    find,
    (_NAME,),
    fixes="moves to it, or removes an import that is not used",
    is_supplied=True,
)
