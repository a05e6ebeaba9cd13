"""The fleet executor, and the stream schedule that only it ran."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.documents import Config
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import last_name, text_of
from legacy_migration.checker.parsers.python_paddle import removed_uses
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent, in_paddle, is_fleetx, removal_if_unused

_OPTIONS = "_pipeline_opt"
_ONE_PREDICTOR = "Export the model for one device, or run it on several with the runtime's Engine and predict"
_SCHEDULE_KEYS = ("schedule_mode", "pipeline_schedule_mode")
_NO_STREAM = "The stream schedule is gone"


def _find_executor(code: PythonCode, project: Project) -> Iterator[Violation]:
    for use in removed_uses(code):
        message = f"{use.spelled} went with the fleet executor"
        if use.removal.name in removed.FLEET_EXECUTOR:
            yield from absent(code, use.node, message, fix=removal_if_unused(code, use.node, project))
        elif use.removal.name in removed.DISTRIBUTED_INFERENCE:
            yield from absent(code, use.node, message, _ONE_PREDICTOR)
    options = (node for node in code.of(ast.Attribute) if node.attr == _OPTIONS)
    variables = {getattr(code.assigned(node), "id", None) for node in options}
    for node in *code.strings, *code.of(ast.keyword):
        user, text = code.parent[node], node.arg if isinstance(node, ast.keyword) else text_of(node)
        if text == "fleet_opt" and _is_pipeline_option(code, user, variables):
            yield Violation.at_node(code, node, 'Paddle 3 ignores _pipeline_opt["fleet_opt"]')
        elif text == removed.FLEET_EXECUTOR_PASS and _makes_pass(code, user):
            yield Violation.at_node(code, node, f"The pass {removed.FLEET_EXECUTOR_PASS} is gone")


def _is_pipeline_option(code: PythonCode, user: ast.AST, variables: set[str | None]) -> bool:
    """Whether a key's dict is a program's `_pipeline_opt`, or is in one of the variables assigned to that."""
    outer = code.parent[user]
    if isinstance(user, ast.Subscript):
        dicts = [user.value]
    elif isinstance(user, ast.Call) and getattr(user.func, "id", None) != "dict":  # get or setdefault
        dicts = [getattr(user.func, "value", user.func)]
    elif isinstance(outer, ast.Call):  # update
        dicts = [getattr(outer.func, "value", outer.func)]
    else:
        dicts = getattr(outer, "targets", None) or [getattr(outer, "target", outer)]
    return any(
        getattr(node, "attr", None) == _OPTIONS or getattr(node, "id", "") in variables for node in dicts
    )


def _makes_pass(code: PythonCode, user: ast.AST) -> bool:
    call = code.parent[user] if isinstance(user, ast.keyword) else user
    names = code.qualified_names(call.func) if isinstance(call, ast.Call) else ()
    return any(name.endswith(".new_pass") for name in names)


def _find_stream_in_python(code: PythonCode, _: Project) -> Iterator[Violation]:
    for node in code.strings if code.imports_paddle or "pipeline" in code.source.text else ():
        if node.value == "stream" and _sets_schedule(code, node):
            yield Violation.at_node(code, node, _NO_STREAM)


def _find_stream_in_config(config: Config, _: Project) -> Iterator[Violation]:
    for key in _SCHEDULE_KEYS:
        for setting in config.find_reportable(key):
            is_pipelines = "pipeline" in "".join(setting.keys).lower() or "Distributed" in setting.keys
            if setting.text == "stream" and (is_pipelines or is_fleetx(config) or config.source.names_paddle):
                yield Violation.at_setting(setting, _NO_STREAM)


def _sets_schedule(code: PythonCode, node: ast.expr) -> bool:
    """Whether the value is given to a schedule's key, and not just compared with it."""
    while isinstance(user := code.parent[node], ast.IfExp):
        node = user
    if isinstance(user, ast.Dict):
        position = python_edits.position_among(user.values, node)
        return position is not None and text_of(user.keys[position]) in _SCHEDULE_KEYS
    if isinstance(user, ast.keyword):
        option = text_of(next(iter(getattr(code.parent[user], "args", ())), None)) or ""  # of add_argument
        return (option.lstrip("-").replace("-", "_") if user.arg == "default" else user.arg) in _SCHEDULE_KEYS
    if isinstance(user, ast.Call):  # get, setdefault or setattr
        return len(user.args) > 1 and user.args[-1] is node and text_of(user.args[-2]) in _SCHEDULE_KEYS
    targets = [user.target] if isinstance(user, ast.AnnAssign) else getattr(user, "targets", ())
    keys = (text_of(getattr(target, "slice", None)) or last_name(target) for target in targets)
    return any(key in _SCHEDULE_KEYS for key in keys)


RULES = (
    Rule(
        id="fleet-executor",
        severity="error",
        summary="The fleet executor's modules, classes, `fleet_opt`, pass or a predictor's `dist_config`",
        reason="Paddle 3 has removed it. `TaskNode` and its like do not import, and a program's `fleet_opt` "
        "is ignored in silence, so that its tasks do not run as described",
        replacement="Describe the pipeline with `shard_tensor` and `strategy.pipeline`, for the runtime's "
        "Engine to schedule",
        fixes="removes imports that are not used",
        identifiers=[{"fleet_opt"}, *in_paddle(*removed.FLEET_EXECUTOR, *removed.DISTRIBUTED_INFERENCE)],
        in_python=_find_executor,
    ),
    Rule(
        id="stream-schedule",
        severity="error",
        summary='A pipeline\'s `schedule_mode` is `"stream"`',
        reason="Only the fleet executor ran it. Paddle 3 accepts the value, and fails when it builds "
        "the program",
        replacement="Train with `1F1B` or `FThenB`. For generation, write a loop of your own around "
        "`predict`",
        identifiers=[{key, "stream"} for key in _SCHEDULE_KEYS],
        in_python=_find_stream_in_python,
        in_config=_find_stream_in_config,
    ),
)
