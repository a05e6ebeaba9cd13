"""A tensor's dtype, compared with a VarType."""

import ast
import re
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code

_NEW_NAMES = {
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{name: name.lower() for name in ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64")},
    "BF16": "bfloat16",
}
DTYPES = {f"paddle.base.core.VarDesc.VarType.{old}": f"paddle.{new}" for old, new in _NEW_NAMES.items()}
_IN_FLUID = {path.replace(".base.", ".fluid."): new for path, new in DTYPES.items()}
_READY_FOR_BOTH = re.compile(r"DataType\.|paddle\.(b?float|u?int|bool)")


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    dtypes, seen = DTYPES | _IN_FLUID, set()
    for node, path in code.uses(*dtypes):
        user = code.parent[node]
        comparison = code.parent[user] if isinstance(user, ast.List | ast.Tuple | ast.Set) else user
        if not isinstance(comparison, ast.Compare) or (condition := _condition(code, comparison)) in seen:
            continue
        if any(getattr(one, "attr", None) == "dtype" for one in (comparison.left, comparison.comparators[0])):
            seen.add(condition)
            if not _READY_FOR_BOTH.search(code.written(condition)) and project.has_engine:
                message = "A tensor's dtype no longer equals any VarType"
                yield Hit(code.source, code.place(node), message, f"Compare with {dtypes[path]} and its like")


def _condition(code: Code, node: ast.AST) -> ast.AST:
    while isinstance(code.parent[node], ast.BoolOp):
        node = code.parent[node]
    return node


RULE = Rule(
    "dtype-comparison",
    "warning",
    "A `dtype` is compared with `core.VarDesc.VarType.FP16` or its like, in a project with an Engine",
    "A tensor's dtype is of another type now, so the two are never equal, and a cast or a branch for "
    "half precision is skipped in silence. Only the variables of 2.6's programs still have a `VarType`",
    "Compare with `paddle.float16` and its like, which is right on both versions",
    find,
    tuple(f"paddle VarType .dtype VarType.{name}" for name in _NEW_NAMES),
)
