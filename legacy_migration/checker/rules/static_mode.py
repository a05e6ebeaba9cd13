"""paddle.enable_static() in a job with an Engine."""

import ast
import re
from collections.abc import Iterator

from legacy_migration.checker.analysis.engines import ENGINES, PADDLE_ENGINE
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.analysis.static_mode import DISABLE, ENABLE
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import keywords_of
from legacy_migration.checker.parsers.text import real_path
from legacy_migration.checker.rules.base import ENGINE_RULE, Rule, Violation
from legacy_migration.checker.rules.common import in_paddle

# What a job may take from paddle.static without building a graph.
_WITHOUT_GRAPH = tuple(
    f"paddle.static.{name}" for name in ("InputSpec", "cuda_places", "cpu_places", "xpu_places")
)
_MAYBE = "A job with an Engine may run this, and the Engine cannot be made in static graph mode"
_IF_SO = "See that it does not run before the Engine is made, or call paddle.disable_static() in between"


def _find(code: PythonCode, project: Project) -> Iterator[Violation]:
    makes_engine = bool(code.calls(*ENGINES))
    if not code.calls(ENABLE) or not (makes_engine or project.engines.has_engine):
        return
    imported = _imported_members(code) if "__main__" in code.source.text else ()
    is_with_engine = makes_engine or not project.engines.factories.isdisjoint(imported)
    is_with_engine &= not code.calls(DISABLE)
    is_removable = is_with_engine and makes_engine and _works_in_dynamic_mode(code)
    path = real_path(code.source.path)
    for call in code.calls(ENABLE):
        violation = Violation.at_node(code, call, "The Engine cannot be made in static graph mode")
        is_top_level = code.scope[call] is code.tree
        location = path, violation.offset
        is_sure = (is_with_engine and is_top_level) or project.enable_static_calls.get(location)
        if is_sure and is_removable and isinstance(statement := code.parent[call], ast.Expr):
            removal = python_edits.statement_removal(code, statement)
            if code.calls(PADDLE_ENGINE):
                yield violation._replace(fixed_with=removal and ENGINE_RULE)
            else:
                yield violation._replace(fix=removal)
        elif is_sure or is_with_engine:
            yield violation
        elif is_sure is not None or project.index.files.is_too_large:
            yield Violation.at_node(code, call, _MAYBE, _IF_SO).as_warning()


def _imported_members(code: PythonCode) -> Iterator[tuple[str, str]]:
    """Each name that the file takes from a module, after the last part of that module's name."""
    for statement in code.of(ast.ImportFrom):
        yield from (((statement.module or "").rpartition(".")[2], alias.name) for alias in statement.names)
    for node in code.of(ast.Attribute):
        for binding in code.bindings(node.value)[:1] if isinstance(node.value, ast.Name) else ():
            if isinstance(binding, ast.alias):
                yield binding.name.rpartition(".")[2], node.attr


def _works_in_dynamic_mode(code: PythonCode) -> bool:
    """Whether it builds no graph, and gives its optimizers parameters, which static mode did not need."""
    static_names = (name for _, name in code.references if name.startswith("paddle.static."))
    if not all(name.startswith(_WITHOUT_GRAPH) for name in static_names):
        return False
    parameters = [
        keywords_of(call).get("parameters")
        for call in code.of(ast.Call)
        if any(re.fullmatch(r"paddle\.optimizer\.[A-Z]\w*", name) for name in code.qualified_names(call.func))
    ]
    return bool(parameters) and all(value and not isinstance(value, ast.Constant) for value in parameters)


RULES = (
    Rule(
        id="static-mode",
        severity="error",
        summary="`paddle.enable_static()` in a job that makes an Engine, or in a module that the job imports "
        "or calls",
        reason="Today's programs are traced from a dynamic model. It is a warning if the call may not come "
        "before the Engine, as in a branch, a callback or a later export",
        replacement="Remove the call, and give each optimizer `parameters=model.parameters()`",
        fixes="removes it if the file makes the Engine, gives its optimizers parameters and builds no graph",
        fixed_by_install=True,
        identifiers=in_paddle(ENABLE),
        in_python=_find,
    ),
)
