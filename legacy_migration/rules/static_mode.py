"""paddle.enable_static() beside an Engine."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import ENGINES, STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE
from legacy_migration.sources import python_edits
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.static_switches import DISABLE, ENABLE, verdicts

# What a job may take from paddle.static without building a graph.
_WITHOUT_GRAPH = tuple(
    f"paddle.static.{name}" for name in ("InputSpec", "cuda_places", "cpu_places", "xpu_places")
)
_MAYBE = "A job with an Engine may run this, and the Engine cannot be made in static graph mode"
_IF_SO = "See that it does not run before the Engine is made, or call paddle.disable_static() in between"


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    code = parsed.code
    if not code or not (calls := code.calls(ENABLE)):
        return
    has_engine = bool(code.calls(*ENGINES))
    if not has_engine and not project.has_engine:
        return
    taken = _taken_from_modules(code) if "__main__" in code.source.text else ()
    is_beside = not code.calls(DISABLE) and (has_engine or any(project.makes_engine(*one) for one in taken))
    can_go = is_beside and has_engine and _builds_no_graph(code) and _optimizers_have_parameters(code)
    path = Path(os.path.realpath(code.source.path))
    for call in calls:
        hit = Hit(code.source, code.place(call), "The Engine cannot be made in static graph mode")
        is_on_top = code.scope[call] is code.tree
        is_sure = (is_beside and is_on_top) or project.once(verdicts).get((path, hit.offset))
        statement = code.parent[call]
        if is_sure and can_go and isinstance(statement, ast.Expr):
            removal = python_edits.statement_removal(code, statement)
            is_moved = not code.calls(STOCK_ENGINE)
            yield hit._replace(fix=removal) if is_moved else hit._replace(follows=removal and ENGINE_RULE)
        elif is_sure or is_beside:
            yield hit
        elif is_sure is not None or project.is_too_large:
            yield hit._replace(message=_MAYBE, remedy=_IF_SO, severity="warning")


def _taken_from_modules(code: Code) -> Iterator[tuple[str, str]]:
    for statement in code.of(ast.ImportFrom):
        yield from (((statement.module or "").rpartition(".")[2], one.name) for one in statement.names)
    for node in code.of(ast.Attribute):
        for binding in code.bindings(node.value)[:1] if isinstance(node.value, ast.Name) else ():
            if isinstance(binding, ast.alias):
                yield binding.name.rpartition(".")[2], node.attr


def _builds_no_graph(code: Code) -> bool:
    paths = (meaning for _, meaning in code.references if meaning.startswith("paddle.static."))
    return all(path.startswith(_WITHOUT_GRAPH) for path in paths)


def _optimizers_have_parameters(code: Code) -> bool:
    """In static mode they needed none."""
    optimizers = [
        call
        for call in code.of(ast.Call)
        if any(re.fullmatch(r"paddle\.optimizer\.[A-Z]\w*", one) for one in code.meanings(call.func))
    ]
    return bool(optimizers) and all(
        any(one.arg == "parameters" and not isinstance(one.value, ast.Constant) for one in call.keywords)
        for call in optimizers
    )


RULE = Rule(
    "static-mode",
    "error",
    "`paddle.enable_static()` in a job that makes an Engine, or in a module that the job imports or calls",
    "Today's programs are traced from a dynamic model. It is a warning if the call may not come before the "
    "Engine, as in a branch, a callback or a later export",
    "Remove the call, and give each optimizer `parameters=model.parameters()`",
    find,
    ("paddle enable_static",),
    fixes="removes it if the file makes the Engine, gives its optimizers parameters and builds no graph",
    is_supplied=True,
)
