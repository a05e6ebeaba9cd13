"""Parsing Python, and the questions that the rules ask of its syntax tree."""

import ast
import re
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

from legacy_migration.checker.parsers.edits import Span
from legacy_migration.checker.parsers.python_guards import Guards
from legacy_migration.checker.parsers.python_imports import Import
from legacy_migration.checker.parsers.python_names import (
    INSTALL,
    UNKNOWN,
    Names,
    is_on_self,
    is_within,
    text_of,
)
from legacy_migration.checker.parsers.text import Source, syntax_error

Kind = TypeVar("Kind", bound=ast.AST)


def syntax_tree(source: Source) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source.python)
    except (SyntaxError, ValueError) as error:
        raise syntax_error(error, source.text) from None
    except MemoryError:  # the parser raises it for deep nesting
        raise RecursionError from None


class PythonCode(Names):
    """A Python file's source and syntax tree."""

    def __init__(self, source: Source) -> None:
        super().__init__(syntax_tree(source))
        self.source = source
        self._columns: dict[int, list[int]] = {}
        self.assume({})

    def assume(self, qualified_names: Mapping[ast.AST, frozenset[str]]) -> None:
        """Take the names that other files give some nodes. It must come before the rules' questions."""
        self._known = dict(qualified_names.items())
        self.references = list(self._references())
        self._known_calls = [call for call in self.of(ast.Call) if any(self.qualified_names(call.func))]
        self._calls: dict[tuple[str, ...], list[ast.Call]] = {}

    def of(self, kind: type[Kind]) -> list[Kind]:
        return self.nodes[kind]  # type: ignore[return-value]

    def uses(self, *paths: str) -> Iterator[tuple[ast.AST, str]]:
        """Where one of these is imported or reached. What is then done with an imported name is left out."""
        for node, name in self.references:
            if name.startswith(paths):
                for path in paths:
                    if name == path or (not isinstance(node, ast.Attribute) and is_within(name, path)):
                        yield node, path

    def calls(self, *paths: str) -> list[ast.Call]:
        if paths not in self._calls:
            calls = self._known_calls
            self._calls[paths] = [call for call in calls if self._known[call.func].intersection(paths)]
        return self._calls[paths]

    @property
    def calls_install(self) -> bool:
        return bool(self.calls(INSTALL))

    def call_of(self, function: ast.AST) -> ast.Call | None:
        """The call in which this expression is what is called."""
        user = self.parent[function]
        return user if isinstance(user, ast.Call) and user.func is function else None

    def import_of(self, alias: ast.AST) -> Import:
        assert isinstance(alias, ast.alias)
        statement = self.parent[alias]
        if isinstance(statement, ast.ImportFrom):
            return Import("." * statement.level + (statement.module or ""), alias.name)
        return Import(alias.name)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node is not self.tree:
            yield (node := self.parent[node])

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in self.ancestors(node) if isinstance(outer, ast.stmt))

    def is_guarded(
        self, node: ast.AST, errors: str = "ImportError|ModuleNotFoundError|AttributeError"
    ) -> bool:
        """Whether the code is ready for its absence: in a `try` or `with`, or after a look at Paddle."""
        return self._guards.cover(node, errors)

    def is_avoided(self, node: ast.AST) -> bool:
        """Whether it is in a branch for older versions of Paddle. No `try` helps where nothing is raised."""
        return self._guards.cover(node, None)

    def span(self, node: Any) -> Span:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def written(self, node: ast.AST) -> str:
        return self.source.text[slice(*self.span(node))]

    def offset_of(self, node: ast.AST) -> int:
        """Where a finding points: a chain of attributes over several lines is at fault in its last."""
        start, end = self.span(node)
        if isinstance(node, ast.Attribute) and node.lineno != node.end_lineno:
            return end - len(node.attr)
        return start

    @cached_property
    def used_names(self) -> set[str]:
        """The names that are read or declared, or that stand in a string, a doctest or a notebook's magic."""
        names = {node.id for node in self.of(ast.Name)} | {name for _, name in self._declared}
        examples = [node for node in self.of(ast.Constant) if ">>>" in (text_of(node) or "")]
        texts = [text_of(node) or "" for node in self.strings + examples]
        texts += [self.source.text[start:end] for start, end in self.source.not_python]
        return names.union(*(re.findall(r"\w+", text) for text in texts))

    @property
    def names_and_attributes(self) -> list[ast.Name | ast.Attribute]:
        return [*self.of(ast.Name), *self.of(ast.Attribute)]

    @cached_property
    def strings(self) -> list[ast.Constant]:
        """The string constants, except docstrings and those that serve as comments."""
        texts = (node for node in self.of(ast.Constant) if isinstance(node.value, str))
        return [node for node in texts if not isinstance(self.parent[node], ast.Expr)]

    @cached_property
    def _guards(self) -> Guards:
        return Guards(self)

    @cached_property
    def imports_paddle(self) -> bool:
        return any(is_within(name, "paddle", "legacy_migration") for _, name in self.references)

    def _references(self) -> Iterator[tuple[ast.AST, str]]:
        yield from ((alias, self.imported(alias)) for alias in self.of(ast.alias))
        unbound = [name for name in self.of(ast.Name) if self._stars and not self.bindings(name)]
        for node in *unbound, *self.of(ast.Attribute), *self.of(ast.Call):
            if (paths := self.qualified_names(node)) is not UNKNOWN and not is_on_self(node):
                yield from ((node, path) for path in sorted(paths) if path and not path.endswith("()"))

    def _offset(self, line: int, utf8_column: int) -> int:
        start, end = self.source.line_around(self.source.start_of_line(line))
        if line not in self._columns:
            text = self.source.text[start:end]
            widths = () if text.isascii() else (len(character.encode()) for character in text)
            self._columns[line] = list(accumulate(widths, initial=0))
        columns = self._columns[line]
        return min(end, start + (bisect_left(columns, utf8_column) if len(columns) > 1 else utf8_column))
