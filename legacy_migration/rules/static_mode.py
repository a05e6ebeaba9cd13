"""paddle.enable_static() beside an Engine."""

import ast
import re
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import ENGINES, STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE
from legacy_migration.sources import python_edits
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code

# What a job may take from paddle.static without building a graph.
_WITHOUT_GRAPH = tuple(
    f"paddle.static.{name}" for name in ("InputSpec", "cuda_places", "cpu_places", "xpu_places")
)


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    code = parsed.code
    if not code or not (calls := code.calls("paddle.enable_static")) or code.calls("paddle.disable_static"):
        return
    has_engine = bool(code.calls(*ENGINES))
    taken = _taken_from_modules(code) if "__main__" in code.source.text else ()
    if not has_engine and not any(project.makes_engine(*one) for one in taken):
        return
    can_go = has_engine and _builds_no_graph(code) and _optimizers_have_parameters(code)
    for call in calls:
        statement = code.parent[call]
        removal = (
            python_edits.statement_removal(code, statement)
            if can_go and isinstance(statement, ast.Expr)
            else None
        )
        hit = Hit(code.source, code.place(call), "The Engine cannot be made in static graph mode")
        yield (
            hit._replace(follows=ENGINE_RULE if removal else None)
            if code.calls(STOCK_ENGINE)
            else hit._replace(fix=removal)
        )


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
    "`paddle.enable_static()` in a file that makes an Engine, or a main script that imports what does",
    "Today's programs are traced from a dynamic model",
    "Remove the call, and give each optimizer `parameters=model.parameters()`",
    find,
    ("enable_static Engine", "enable_static __main__"),
    fixes="removes it if the file makes the Engine, gives its optimizers parameters and builds no graph",
    is_supplied=True,
)
