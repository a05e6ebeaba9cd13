"""Modules and names that Paddle 3 has removed."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.api_changes import Reach
from legacy_migration.checker.analysis.engines import PADDLE_ENGINE
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_paddle import RemovedUse, knows_pir, removed_uses
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent, in_paddle, removal_if_unused

_WITH_OWN_RULE = removed.FLEET_EXECUTOR | removed.DISTRIBUTED_INFERENCE | removed.EXECUTION_STRATEGY
_OF_OLD_IR = "paddle.base.Program", "paddle.static.data()"  # these still have their members under OldIrGuard
_IN_OTHER_BUILDS = "Paddle 3's own code still uses it, so see whether your build has it"


def _find_execution_strategy(code: PythonCode, project: Project) -> Iterator[Violation]:
    for use in removed_uses(code):
        if use.removal.name in removed.EXECUTION_STRATEGY:
            fix = removal_if_unused(code, use.node, project)
            yield from absent(code, use.node, f"{use.spelled} is gone", fix=fix)


def _find_other_names(code: PythonCode, project: Project) -> Iterator[Violation]:
    supplied = set()  # by the file itself, further up
    for use in sorted(
        filter(_has_no_other_rule, removed_uses(code)), key=lambda use: _runs_at(code, use.node)
    ):
        node, removal, path = use.node, use.removal, use.spelled
        successor = removal.successor or removed.SUCCESSORS.get(removal.name)
        remedy = f"Use {successor}" if successor else "No successor is known: replace or remove what needs it"
        if removal.path in supplied or (removal.owner.startswith(_OF_OLD_IR) and knows_pir(code, node)):
            continue
        if isinstance(getattr(node, "ctx", None), ast.Store):
            supplied.add(removal.path)
            message = f"{path} is gone, so setting it changes nothing in Paddle"
            yield from (violation.as_warning() for violation in absent(code, node, message, remedy))
        elif removal.is_in_other_builds:
            violations = absent(code, node, f"{path} is not in Paddle 3's CPU build", _IN_OTHER_BUILDS)
            yield from (violation.as_warning() for violation in violations)
        else:
            # A variable that is also given other values may hold one of those here.
            is_sure = "()" not in removal.path or len(code.qualified_names(node)) == 1
            fix = removal_if_unused(code, node, project)
            for violation in absent(code, node, f"{path} is gone", remedy, fix):
                yield violation if is_sure else violation.as_warning()


def _has_no_other_rule(use: RemovedUse) -> bool:
    path = use.removal.path
    is_taken = use.removal.name in _WITH_OWN_RULE or path == removed.USE_NEW_EXECUTOR
    return not (is_taken or use.is_fluid or path.startswith(PADDLE_ENGINE))


def _runs_at(code: PythonCode, node: ast.AST) -> int:
    """A target is set only after the whole statement's value is computed."""
    is_target = isinstance(getattr(node, "ctx", None), ast.Store)
    return code.span(code.parent[node])[1] if is_target else code.span(node)[0]


def may_find(_: str, reach: Reach) -> bool:
    """The prefilter of removed-name."""
    return bool(reach.removed)


RULES = (
    Rule(
        id="execution-strategy",
        severity="error",
        summary="`ExecutionStrategy`, or another setting of the ParallelExecutor",
        reason="Paddle 3 has removed that executor, with `DistributedStrategy.execution_strategy` and some "
        "fields of `BuildStrategy`",
        replacement="Delete it and the lines that set its fields. To run in order, set "
        "`FLAGS_new_executor_sequential_run`",
        fixes="removes imports that are not used",
        identifiers=in_paddle(*removed.EXECUTION_STRATEGY),
        in_python=_find_execution_strategy,
    ),
    Rule(
        id="removed-name",
        severity="error",
        summary="Another module, name or member of a class that Paddle 3 has removed",
        reason="A [comparison of 2.6.2 and 3.3.1](api-changes.md) lists them, private ones too. It is a "
        "warning if the name is only set, or if another build of Paddle 3 may have it",
        replacement="Use the successor that the finding names",
        fixes="removes imports that are not used",
        identifiers=[{"paddle"}],
        in_python=_find_other_names,
    ),
)
