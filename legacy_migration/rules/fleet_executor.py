"""The fleet executor."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import hit_on_absent, removal_if_unused, shown
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import text_of

_OPTIONS = "_pipeline_opt"
_ONE_PREDICTOR = "Export the model for one device, or run it on several with the runtime's Engine and predict"
_IN_FLUID = [f"paddle.fluid.core.{name}" for name in removed.FLEET_EXECUTOR_CORE]


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    for node, path in code.uses(*removed.FLEET_EXECUTOR, *_IN_FLUID):
        message = f"{shown(path)} went with the fleet executor"
        yield from hit_on_absent(code, node, message, fix=removal_if_unused(code, node, project))
    for node, path in code.uses(*removed.DISTRIBUTED_INFERENCE):
        yield from hit_on_absent(code, node, f"{shown(path)} went with the fleet executor", _ONE_PREDICTOR)
    carriers = {
        getattr(code.assigned(one), "id", None) for one in code.of(ast.Attribute) if one.attr == _OPTIONS
    }
    for node in *code.strings, *code.of(ast.keyword):
        user, text = code.parent[node], node.arg if isinstance(node, ast.keyword) else text_of(node)
        if text == "fleet_opt" and _is_pipeline_option(code, user, carriers):
            yield Hit(code.source, code.place(node), 'Paddle 3 ignores _pipeline_opt["fleet_opt"]')
        elif text == removed.FLEET_EXECUTOR_PASS and _makes_pass(code, user):
            yield Hit(code.source, code.place(node), f"The pass {removed.FLEET_EXECUTOR_PASS} is gone")


def _is_pipeline_option(code: Code, user: ast.AST, carriers: set[str | None]) -> bool:
    """Whether the dict is a program's `_pipeline_opt`, or is in a variable that becomes it."""
    outer = code.parent[user]
    if isinstance(user, ast.Subscript):
        holders = [user.value]
    elif isinstance(user, ast.Call) and getattr(user.func, "id", None) != "dict":  # get or setdefault
        holders = [getattr(user.func, "value", user.func)]
    elif isinstance(outer, ast.Call):  # update
        holders = [getattr(outer.func, "value", outer.func)]
    else:
        holders = getattr(outer, "targets", None) or [getattr(outer, "target", outer)]
    return any(
        getattr(one, "attr", None) == _OPTIONS or getattr(one, "id", "") in carriers for one in holders
    )


def _makes_pass(code: Code, user: ast.AST) -> bool:
    call = code.parent[user] if isinstance(user, ast.keyword) else user
    return isinstance(call, ast.Call) and any(one.endswith(".new_pass") for one in code.meanings(call.func))


RULE = Rule(
    "fleet-executor",
    "error",
    "The fleet executor's modules, classes, `fleet_opt`, pass or a predictor's `dist_config`",
    "Paddle 3 has removed it. `TaskNode` and its like do not import, and a program's `fleet_opt` is "
    "ignored in silence, so that its tasks do not run as described",
    "Describe the pipeline with `shard_tensor` and `strategy.pipeline`, for the runtime's Engine to schedule",
    find,
    (
        *("fleet_executor", "fleet_opt", removed.FLEET_EXECUTOR_PASS),
        *("paddle FleetExecutor", "paddle TaskNode", "paddle DependType", "paddle DistModel"),
        *("paddle DistConfig", "paddle Config dist_config"),
    ),
    fixes="removes imports that are not used",
)
