"""Whether code is ready for a name's absence: it catches the error, or Paddle 3 takes another branch."""

import ast
import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from legacy_migration.checker.parsers.python_names import Names, is_within, last_name, text_of

_NEW_VERSION = 3, 3, 1
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_VERSION_NAME = re.compile(r"(?i)paddle(paddle)?_?ver")  # as for a value that another file computes
_CATCHING = re.compile(r"suppress|raises|assertRaises\w*")
_MAX_VARIABLES = 3  # that are followed from a condition to what it looks at

# The values of a condition that Paddle 3 may avoid. One that looks at Paddle in an unknown way avoids either.
_Avoided = frozenset[bool]
_NEITHER, _EITHER = _Avoided(), _Avoided({True, False})


class Guards:
    """The `try`, `with` and conditions of one syntax tree."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._avoided, self._catches = cache(self._find_avoided), cache(_catches)
        self._tries_paddle, self._is_version = cache(self._find_tries_paddle), cache(self._find_is_version)

    def cover(self, node: ast.AST, errors: str | None) -> bool:
        """`errors` is a pattern of the exceptions that the node's absence raises."""
        names, inner = self._names, node
        while inner is not names.tree:
            outer = names.parent[inner]
            if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef) and inner is not node:
                return False
            if errors and isinstance(outer, ast.Try | ast.With) and self._catches(outer, errors):
                if isinstance(inner, ast.ExceptHandler):  # the fallback itself may be the older name
                    is_covered = self._tries_paddle(outer)
                else:
                    is_covered = _is_in_body(inner, outer)
                if is_covered:
                    return True
            for test, value in _conditions(inner, outer):
                if value in self._avoided(test, _missing_parts(names, node), 0):
                    return True
            inner = outer
        return False

    def _find_tries_paddle(self, statement: ast.Try | ast.With) -> bool:
        """Whether it begins with an import, or by taking something from Paddle."""
        first = statement.body[0]
        return isinstance(first, ast.Import | ast.ImportFrom) or self._is_paddles(
            getattr(first, "value", first)
        )

    def _find_avoided(self, test: ast.AST, missing: frozenset[str], depth: int) -> _Avoided:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return _Avoided(not value for value in self._avoided(test.operand, missing, depth))
        if isinstance(test, ast.BoolOp):
            operands = [self._avoided(operand, missing, depth) for operand in test.values]
            needs_all = isinstance(test.op, ast.And)  # the value for which all operands must have it
            by_one = {needs_all} & _NEITHER.union(*operands)
            return _Avoided(by_one | {not needs_all}.intersection(*operands))
        if isinstance(test, ast.Name) and len(values := self._values(test, depth)) == 1:
            return self._avoided(values[0], missing, depth + 1)
        if isinstance(test, ast.Call) and last_name(test.func) in ("hasattr", "getattr") and test.args[1:]:
            if text_of(test.args[1]) in missing:
                return _Avoided({True})
            if self._is_paddles(test.args[0]):  # it may have a name that tells the version
                return _EITHER
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            left, operation, right = test.left, test.ops[0], test.comparators[0]
            if isinstance(operation, ast.Is | ast.IsNot) and getattr(right, "value", 0) is None:
                avoided = self._avoided(left, missing, depth)
                return _Avoided(value == isinstance(operation, ast.IsNot) for value in avoided)
            if isinstance(operation, ast.In | ast.NotIn) and text_of(left) in missing:  # "name" in dir(...)
                return _Avoided({isinstance(operation, ast.In)})
        if not self._is_version(test, depth):
            return _NEITHER
        value = self._on_new_version(test, depth)
        return _EITHER if value is None else _Avoided({not value})

    def _on_new_version(self, test: ast.AST, depth: int) -> bool | None:
        """The value of a plain comparison of Paddle's version."""
        if isinstance(test, ast.Call) and last_name(test.func) == "startswith" and test.args:
            prefix = text_of(test.args[0])
            return None if prefix is None else ".".join(map(str, _NEW_VERSION)).startswith(prefix)
        if not isinstance(test, ast.Compare) or not (compare := _COMPARISONS.get(type(test.ops[0]))):
            return None
        sides = [test.left, *test.comparators]
        is_reversed = not self._is_version(sides[0], depth)
        version, limit = sides[:2][:: -1 if is_reversed else 1]
        constants = (str(node.value) for node in ast.walk(limit) if isinstance(node, ast.Constant))
        numbers = tuple(map(int, re.findall("[0-9]{1,9}", " ".join(constants))))[:3]
        written = " ".join(map(ast.unparse, [version, *self._values(version, depth)]))
        if sides[2:] or not numbers or numbers[0] > 9 or re.search(r"minor|patch|\[-?[1-9]", written):
            return None
        if isinstance(version, ast.Name) and not re.search("major|ver", written.lower()):
            return None
        operands = _NEW_VERSION[: len(numbers)], numbers
        return compare(*operands[:: -1 if is_reversed else 1])

    def _find_is_version(self, expression: ast.AST, depth: int) -> bool:
        """Whether it is computed from Paddle's version."""
        for node in ast.walk(expression):
            paths = self._names.qualified_names(node)
            if any(is_within(path, "paddle.__version__", "paddle.version") for path in paths):
                return True
            if isinstance(node, ast.Call) and node.args and "version" in ast.unparse(node.func).lower():
                if (text_of(node.args[0]) or "").startswith("paddlepaddle"):  # importlib.metadata
                    return True
            elif _VERSION_NAME.search(last_name(node)) or any(
                self._is_version(value, depth + 1) for value in self._values(node, depth)
            ):
                return True
        return False

    def _values(self, node: ast.AST, depth: int) -> list[ast.expr]:
        """What a variable is given, also as a part of a tuple."""
        names = self._names
        if not isinstance(node, ast.Name) or depth == _MAX_VARIABLES:
            return []
        targets = (
            names.parent[binding] if isinstance(names.parent[binding], ast.Tuple) else binding
            for binding in names.bindings(node)[:2]
        )
        return list(filter(None, map(names.assigned, targets)))

    def _is_paddles(self, node: ast.AST) -> bool:
        return any(is_within(path, "paddle") for path in self._names.qualified_names(node))


def _missing_parts(names: Names, node: ast.AST) -> frozenset[str]:
    """The names that a `hasattr` for this node may ask for."""
    if isinstance(node, ast.alias):
        return frozenset(names.imported(node).split(".")[1:])
    return frozenset({last_name(node.func if isinstance(node, ast.Call) else node) or text_of(node) or ""})


def _conditions(inner: ast.AST, outer: ast.AST) -> list[tuple[ast.AST, bool]]:
    """The conditions under which `outer` runs `inner`, each with the value that it must have."""
    if isinstance(outer, ast.If) and inner is not outer.test:
        return [(outer.test, _is_in_body(inner, outer))]
    if isinstance(outer, ast.IfExp) and inner is not outer.test:
        return [(outer.test, inner is outer.body)]
    if isinstance(outer, ast.BoolOp):
        earlier = (operand for operand in outer.values[:10] if _start(operand) < _start(inner))
        return [(operand, isinstance(outer.op, ast.And)) for operand in earlier]
    return []


def _is_in_body(inner: ast.AST, outer: ast.Try | ast.With | ast.If) -> bool:
    return isinstance(inner, ast.stmt) and _start(inner) <= _start(outer.body[-1])


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _catches(statement: ast.Try | ast.With, errors: str) -> bool:
    caught = re.compile(f"{errors}|Exception|BaseException")
    kinds: list[ast.expr | None]
    if isinstance(statement, ast.With):
        calls = (item.context_expr for item in statement.items if isinstance(item.context_expr, ast.Call))
        kinds = [kind for call in calls if _CATCHING.fullmatch(last_name(call.func)) for kind in call.args]
    else:
        kinds = [handler.type for handler in statement.handlers if not _gives_up(handler.body[-1])]
    return any(
        not kind or any(caught.fullmatch(last_name(node)) for node in ast.walk(kind)) for kind in kinds
    )


def _gives_up(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    exits = isinstance(call, ast.Call) and last_name(call.func) in ("exit", "_exit", "quit")
    return exits or isinstance(statement, ast.Raise)
