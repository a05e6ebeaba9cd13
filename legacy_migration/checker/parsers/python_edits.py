"""Edits of Python that touch only the tokens concerned. Each gives None where it cannot be sure."""

import ast
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from legacy_migration.checker.parsers.edits import (
    Action,
    Fix,
    TreeChange,
    activates_directive,
    begins_line,
    ends_line,
    is_continued,
    listed_removal,
    without,
)
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import RUNTIME, text_of
from legacy_migration.checker.parsers.python_syntax import address
from legacy_migration.checker.parsers.text import Edit

_TO_NEXT_ARGUMENT = re.compile(r"(?:[\s\\)]|#.*\n)*[,(](?:[\s\\]|#.*\n)*")
_MAX_BINDINGS = 20  # each use of a name looks at all of them


def position_among(nodes: Sequence[Any], node: Any) -> int | None:
    start = attrgetter("lineno", "col_offset")
    at = bisect_left(nodes, start(node), key=start)
    return at if at < len(nodes) and nodes[at] is node else None


def block_of(code: PythonCode, statement: ast.AST) -> list[ast.stmt]:
    blocks = (getattr(code.parent[statement], name, []) for name in ("body", "orelse", "finalbody"))
    return next(block for block in blocks if position_among(block, statement) is not None)


def statement_removal(code: PythonCode, statement: ast.AST) -> Fix | None:
    source, block, (start, end) = code.source, block_of(code, statement), code.span(statement)
    if "#" in code.written(statement):
        return None
    edit, parent = without(source, start, end), code.parent[statement]
    if len(block) == 1:
        is_needed = parent is not code.tree
    else:  # or a string would become the docstring
        is_string = isinstance(block[1], ast.Expr) and text_of(block[1].value) is not None
        is_needed = statement is block[0] and is_string
    is_first = parent is code.tree and statement is block[0]
    if is_needed or not _has_its_lines(code, statement) or (is_first and activates_directive(source, edit)):
        edit = Edit(start, end, "pass")
    return Fix([edit], [TreeChange(address(statement))], (code.span(block[0])[0], len(block)))


def alias_removal(code: PythonCode, alias: ast.alias) -> Fix | None:
    statement = code.parent[alias]
    assert isinstance(statement, ast.Import | ast.ImportFrom)
    if len(statement.names) == 1:
        return statement_removal(code, statement)
    at = position_among(statement.names, alias)
    previous_end = code.span(statement.names[at - 1])[1] if at else None
    siblings = code.span(statement.names[0])[0], len(statement.names)
    return listed_removal(code.source, code.span(alias), previous_end, siblings, TreeChange(address(alias)))


def item_removal(code: PythonCode, mapping: ast.Dict, at: int) -> Fix | None:
    start, end = code.span(mapping.keys[at])[0], code.span(mapping.values[at])[1]
    if re.search("[#()]", code.source.text[start:end]):
        return None
    previous_end = code.span(mapping.values[at - 1])[1] if at else None
    siblings = code.span(mapping)[0], len(mapping.keys)
    change = TreeChange(address(mapping.keys[at]))
    return listed_removal(code.source, (start, end), previous_end, siblings, change)


def keyword_addition(code: PythonCode, call: ast.Call, keyword: str) -> Fix | None:
    """Add it after the last argument, and on a line of its own if that has one."""
    source, closing = code.source, code.span(call)[1] - 1
    start, end = max(map(code.span, [*call.args, *call.keywords]), default=(closing, closing))
    rest = re.sub("#.*", "", source.text[end:closing])
    if not re.fullmatch(r"[\s,]*", rest):
        return None
    edit = Edit(end, end, keyword if start == closing else f", {keyword}")
    if begins_line(source, start) and source.text[end] == "," and ends_line(source, end + 1):
        indent = source.text[source.line_around(start)[0] : start]
        line_end = source.line_around(end)[1]
        edit = Edit(line_end, line_end, f"\n{indent}{keyword},")
    return Fix([edit], [TreeChange(address(call), Action.ADD_KEYWORD, keyword)])


def argument_naming(code: PythonCode, call: ast.Call, names: Sequence[str]) -> Fix | None:
    """Turn the last positional arguments into keywords."""
    edits = []
    for name, previous in zip(names, [call.func, *call.args][-len(names) - 1 :], strict=False):
        # The argument's own span leaves out parentheses around it.
        if not (gap := _TO_NEXT_ARGUMENT.match(code.source.text, code.span(previous)[1])):
            return None
        edits.append(Edit(gap.end(), gap.end(), f"{name}="))
    return Fix(edits, [TreeChange(address(call), Action.RENAME, " ".join(names))])


def renaming(node: ast.AST, name: str, edit: Edit) -> Fix:
    """`name` is then the import's module, the imported name with any `as`, the attribute or the keyword."""
    return Fix([edit], [TreeChange(address(node), Action.RENAME, name)])


def joined(first: Fix, *others: Fix) -> Fix:
    edits = [edit for fix in (first, *others) for edit in fix.edits]
    return Fix(edits, [change for fix in (first, *others) for change in fix.changes], first.siblings)


def move_to_runtime(
    code: PythonCode, node: ast.AST, name: str, free_name: Callable[[PythonCode, str], str]
) -> Fix | None:
    """Have an import or an attribute name the runtime's stand-in."""
    if isinstance(node, ast.alias):
        return _moved_import(code, node, name)
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    if not is_read or not isinstance(root, ast.Name):
        return None
    if not re.fullmatch(rf"{re.escape(root.id)}[\w.\s\\]*\.\s*{name}", code.written(node)):
        return None
    local = free_name(code, name)
    # Beside what it replaces: importing it earlier would start Paddle before the job has set its flags.
    statements = _binding_statements(code, root)
    imports = [_import_after(code, statement, name, local) for statement in statements]
    replacement = Fix([Edit(*code.span(node), local)], [TreeChange(address(node), Action.REPLACE, local)])
    return joined(replacement, *imports) if imports else None


def _binding_statements(code: PythonCode, name: ast.Name) -> list[ast.AST]:
    if not code.bindings(name):
        return _star_imports(code, name) if name.id == "paddle" else []
    if len(code.bindings(name)) > _MAX_BINDINGS:
        return []
    statements = sorted({code.parent[binding] for binding in code.bindings(name)}, key=code.span)
    visible = {code.scope[name], *code.ancestors(name)}
    kinds = ast.Import, ast.ImportFrom, ast.Assign
    if not all(isinstance(node, kinds) and code.scope[node] in visible for node in statements):
        return []
    statements = [node for node in statements if not isinstance(getattr(node, "value", None), ast.Constant)]
    always_runs = statements and code.parent[statements[0]] is code.scope[statements[0]]
    return statements[:1] if always_runs else statements


def _star_imports(code: PythonCode, name: ast.Name) -> list[ast.AST]:
    """Any of them may bring the name, so it is the last before the name, if that always runs, or else all."""
    statements = [code.parent[alias] for alias in code.bound_to(code.tree, "*")[: _MAX_BINDINGS + 1]]
    if len(statements) > _MAX_BINDINGS:
        return []
    earlier = [statement for statement in statements if code.span(statement) < code.span(name)]
    return earlier[-1:] if earlier and code.parent[earlier[-1]] is code.tree else statements


def _moved_import(code: PythonCode, alias: ast.alias, name: str) -> Fix | None:
    statement = code.parent[alias]
    if not isinstance(statement, ast.ImportFrom) or alias.name != name:
        return None
    if len(statement.names) == 1:
        module = re.compile(r"from[\s\\]+([\w.]+)[\s\\]").match(code.source.text, code.span(statement)[0])
        if not module or module[1] != statement.module:
            return None
        return renaming(statement, RUNTIME, Edit(*module.span(1), RUNTIME))
    removal = alias_removal(code, alias)
    addition = _import_after(code, statement, name, alias.asname or name)
    return removal and joined(removal, addition)


def _import_after(code: PythonCode, statement: ast.AST, name: str, local: str) -> Fix:
    source, (start, end) = code.source, code.span(statement)
    line = f"from {RUNTIME} import {name}" + (f" as {local}" if local != name else "")
    edit = Edit(end, end, f"; {line}")
    if _has_its_lines(code, statement):
        indent, end = source.text[source.line_around(start)[0] : start], source.line_around(end)[1]
        edit = Edit(end, end, f"\n{indent}{line}")
    return Fix([edit], [TreeChange(address(statement), Action.INSERT_AFTER, line)])


def _has_its_lines(code: PythonCode, statement: ast.AST) -> bool:
    source, (start, end) = code.source, code.span(statement)
    return begins_line(source, start) and ends_line(source, end) and not is_continued(source, start)
