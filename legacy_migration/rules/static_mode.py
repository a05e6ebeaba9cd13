"""paddle.enable_static() beside an Engine."""

import ast
import re
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE, ENGINES
from legacy_migration.sources import python_edits
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code

# What a job may take from paddle.static without building a graph.
_WITHOUT_GRAPH = tuple(
    f"paddle.static.{name}" for name in ("InputSpec", "cuda_places", "cpu_places", "xpu_places")
)


def find(parsed: Parsed, _: Project) -> Iterator[Hit]:
    code = parsed.code
    if not code or not code.calls(*ENGINES) or code.calls("paddle.disable_static"):
        return
    can_go = _builds_no_graph(code) and _optimizers_have_parameters(code)
    for call in code.calls("paddle.enable_static"):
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
    "`paddle.enable_static()` in a file that makes an Engine",
    "Today's programs are traced from a dynamic model",
    "Remove the call, and give each optimizer `parameters=model.parameters()`",
    find,
    ("enable_static Engine",),
    fixes="removes it if the file's optimizers have their parameters and it builds no static graph",
    is_supplied=True,
)
