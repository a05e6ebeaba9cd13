"""A tensor's dtype, compared with a VarType."""

import ast
import re
from collections.abc import Iterator

from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.rules.base import Rule, Violation

_NEW_NAMES = {
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{name: name.lower() for name in ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64")},
    "BF16": "bfloat16",
}
DTYPES = {f"paddle.base.core.VarDesc.VarType.{old}": f"paddle.{new}" for old, new in _NEW_NAMES.items()}
_WITH_FLUID = DTYPES | {path.replace(".base.", ".fluid."): new for path, new in DTYPES.items()}
_NEW_DTYPE = re.compile(r"DataType\.|paddle\.(b?float|u?int|bool)")


def _find(code: PythonCode, project: Project) -> Iterator[Violation]:
    seen = set()
    for node, path in code.uses(*_WITH_FLUID):
        user = code.parent[node]
        comparison = code.parent[user] if isinstance(user, ast.List | ast.Tuple | ast.Set) else user
        if not isinstance(comparison, ast.Compare) or (condition := _condition(code, comparison)) in seen:
            continue
        sides = comparison.left, comparison.comparators[0]
        if any(getattr(side, "attr", None) == "dtype" for side in sides):
            seen.add(condition)
            if not _NEW_DTYPE.search(code.written(condition)) and project.engines.has_engine:
                remedy = f"Compare with {_WITH_FLUID[path]} and its like"
                yield Violation.at_node(code, node, "A tensor's dtype no longer equals any VarType", remedy)


def _condition(code: PythonCode, node: ast.AST) -> ast.AST:
    while isinstance(code.parent[node], ast.BoolOp):
        node = code.parent[node]
    return node


RULES = (
    Rule(
        id="dtype-comparison",
        severity="warning",
        summary="A `dtype` is compared with `core.VarDesc.VarType.FP16` or its like, in a project with "
        "an Engine",
        reason="A tensor's dtype is of another type now, so the two are never equal, and a cast or a branch "
        "for half precision is skipped in silence. Only the variables of 2.6's programs still have "
        "a `VarType`",
        replacement="Compare with `paddle.float16` and its like, which is right on both versions",
        identifiers=[{"paddle", "VarType", "dtype", name} for name in _NEW_NAMES],
        in_python=_find,
    ),
)
