"""ExecutionStrategy, and the rest of the ParallelExecutor."""

from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import hit_on_absent, removal_if_unused, shown
from legacy_migration.sources.parsed import Parsed


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    for node, path in code.uses(*removed.EXECUTION_STRATEGY, "paddle.fluid.ExecutionStrategy"):
        fix = removal_if_unused(code, node, project)
        yield from hit_on_absent(code, node, f"{shown(path)} is gone", fix=fix)


RULE = Rule(
    "execution-strategy",
    "error",
    "`ExecutionStrategy`, or another setting of the ParallelExecutor",
    "Paddle 3 has removed that executor, with `DistributedStrategy.execution_strategy` and some fields of "
    "`BuildStrategy`",
    "Delete it and the lines that set its fields. To run in order, set `FLAGS_new_executor_sequential_run`",
    find,
    (
        "trategy ExecutionStrategy",
        "trategy execution_strategy",
        "ParallelExecutor",
        *(
            f"trategy paddle {path.rpartition('.')[2]}"
            for path in removed.EXECUTION_STRATEGY
            if "BuildStrategy" in path
        ),
    ),
    fixes="removes imports that are not used",
)
