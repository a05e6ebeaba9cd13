"""A Python file's tree as the interpreter reads it from the bytes, for comparing it across a fix."""

import ast
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from legacy_migration.checker.parsers.edits import Action, TreeChange
from legacy_migration.checker.parsers.python_code import syntax_tree
from legacy_migration.checker.parsers.text import Source, SourceError

_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_WITHOUT_STATEMENTS = ast.expr, ast.keyword, ast.arg
_NAME_FIELDS = {ast.ImportFrom: "module", ast.Attribute: "attr", ast.alias: "name", ast.keyword: "arg"}


def address(node: Any) -> tuple[object, ...]:
    return type(node).__name__, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    """The tree as a flat list, without `pass`, which stands in for what is removed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = _tree(source)
        items: list[object] = [_compiles(tree)]
    expected = _Changes(changes)
    waiting: list[Any] = [tree]
    while waiting:
        items.append(kind := type(node := waiting.pop()))
        if not isinstance(node, ast.AST):
            items.append(node)
            continue
        if type(node) is ast.Name:  # a third of all nodes
            items += node.id, type(node.ctx)
            continue
        if kind in _DOCUMENTED:
            items.append(ast.get_docstring(node, clean=False))  # type: ignore[arg-type]
        # Only a statement holds `pass`, and most expressions are on no changed line.
        is_plain = isinstance(node, _WITHOUT_STATEMENTS) and not expected.touches(node)
        for value in map(node.__getattribute__, node._fields) if is_plain else expected.fields(node).values():
            if type(value) is list:
                items.append(len(value))
                waiting += value
            elif isinstance(value, ast.AST) and value._fields:
                waiting.append(value)
            else:
                items += type(value), None if isinstance(value, ast.AST) else value
    if expected.pending:
        raise SourceError("Python decodes it in another way")
    return items


def _tree(source: Source) -> ast.Module:
    with suppress(SyntaxError, ValueError, MemoryError):
        return ast.parse(source.content)
    return syntax_tree(source)  # as for UTF-16, which Python cannot read at all


def _compiles(tree: ast.Module) -> bool:
    """The parser alone takes a repeated keyword, or a late import from __future__."""
    try:
        compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True


class _Changes:
    """The changes that are still to be made to a tree, by their nodes' addresses."""

    def __init__(self, changes: Collection[TreeChange]) -> None:
        self.pending: dict[object, dict[Action, list[str]]] = {}
        for target, action, text in changes:
            self.pending.setdefault(target, defaultdict(list))[action].append(text)
        self._lines = {target[1] for target in self.pending if isinstance(target, tuple)}
        self._lines_in_order = sorted(self._lines)

    def touches(self, node: ast.AST) -> bool:
        """Whether a change is on one of the node's lines."""
        if not self.pending or not (first := getattr(node, "lineno", 0)):
            return False
        at = bisect_left(self._lines_in_order, first)
        return at < len(self._lines_in_order) and self._lines_in_order[at] <= vars(node)["end_lineno"]

    def fields(self, node: ast.AST) -> dict[str, object]:
        """The node's fields, with the changes made to its children."""
        fields = dict(ast.iter_fields(node))
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            fields["values"] = [value for key, value in pairs if not self._is_removed(key)]
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = [new for child in value for new in self._changed(child)]
            elif isinstance(value, ast.AST):
                (fields[name],) = self._changed(value)
        return fields

    def _is_pending(self, node: object) -> bool:
        return getattr(node, "lineno", None) in self._lines and address(node) in self.pending

    def _is_removed(self, node: object) -> bool:
        return self._is_pending(node) and Action.REMOVE in self.pending[address(node)]

    def _changed(self, node: Any) -> list[Any]:
        """The nodes that replace this one."""
        if not self._is_pending(node):
            return [] if isinstance(node, ast.Pass) else [node]
        texts = self.pending.pop(address(node))
        for text in texts[Action.RENAME]:
            _rename(node, text)
        for text in texts[Action.ADD_KEYWORD]:
            node.keywords += _parsed(f"call({text})")[0].value.keywords
        for text in texts[Action.REPLACE]:
            node = _parsed(text)[0].value
        following = [statement for text in texts[Action.INSERT_AFTER] for statement in _parsed(text)]
        return following if texts[Action.REMOVE] else [node, *following]


def _rename(node: Any, text: str) -> None:
    if isinstance(node, ast.Call):  # its last positional arguments get these names
        names = text.split()
        node.args, values = node.args[: -len(names)], node.args[-len(names) :]
        node.keywords[:0] = map(ast.keyword, names, values)
    elif " as " in text:
        node.name, node.asname = text.split(" as ")
    else:
        setattr(node, _NAME_FIELDS[type(node)], text)


def _parsed(text: str) -> list[Any]:
    """Its nodes get no line, so that no change takes them for the file's."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        vars(node).pop("lineno", None)
    return tree.body
