"""A Python file's syntax tree, with the questions that the rules ask of it."""

import ast
import re
import sys
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

from legacy_migration.sources.python_imports import Import
from legacy_migration.sources.python_names import Names, is_within, text_of
from legacy_migration.sources.removal import Span
from legacy_migration.sources.text import Source, Unparsed

Kind = TypeVar("Kind", bound=ast.AST)

_GIVING_UP = re.compile(r"raise\b|(?:\w+\.)?_?exit\(")


def syntax_tree(source: Source) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source.text)
    except (SyntaxError, ValueError) as error:
        line, column = (getattr(error, name, None) or 1 for name in ("lineno", "offset"))
        start, end = source.line_around(source.start_of_line(line))
        version = ".".join(map(str, sys.version_info[:2]))
        cause = f"it is not valid Python {version} ({getattr(error, 'msg', error)})"
        raise Unparsed(cause, min(end, start + max(0, column - 1))) from None
    except MemoryError:  # the parser's word for it
        raise RecursionError from None


class Code(Names):
    def __init__(self, source: Source) -> None:
        super().__init__(syntax_tree(source))
        self.source = source
        self._columns: dict[int, list[int]] = {}
        self._calls: dict[tuple[str, ...], list[ast.Call]] = {}
        self._guards: dict[tuple[ast.AST, str], bool] = {}
        self.references = list(self._references())

    def assume(self, meanings: Mapping[ast.AST, frozenset[str]]) -> None:
        """What only other files tell. It must come before the rules' questions."""
        self._known, self._calls = dict(meanings.items()), {}
        self.references = list(self._references())

    def of(self, kind: type[Kind]) -> list[Kind]:
        return self.nodes[kind]  # type: ignore[return-value]

    def uses(self, *paths: str) -> Iterator[tuple[ast.AST, str]]:
        """Where one of these is imported or reached. What is then done with an imported name is left out."""
        for node, meaning in self.references:
            if meaning.startswith(paths):
                for path in paths:
                    if meaning == path or (not isinstance(node, ast.Attribute) and is_within(meaning, path)):
                        yield node, path

    def calls(self, *paths: str) -> list[ast.Call]:
        if paths not in self._calls:
            self._calls[paths] = [
                one for one in self.of(ast.Call) if self.meanings(one.func).intersection(paths)
            ]
        return self._calls[paths]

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
        for outer in self.ancestors(node):
            if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef):
                break
            if isinstance(outer, ast.Try | ast.With | ast.If | ast.IfExp):
                if (outer, errors) not in self._guards:
                    self._guards[outer, errors] = self._guards_against(outer, errors)
                in_else = isinstance(outer, ast.Try) and any(
                    self.span(node) >= self.span(one[0]) for one in (outer.orelse, outer.finalbody) if one
                )
                if self._guards[outer, errors] and not in_else:
                    return True
        return False

    def span(self, node: Any) -> Span:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def written(self, node: ast.AST) -> str:
        return self.source.text[slice(*self.span(node))]

    def place(self, node: ast.AST) -> int:
        """Where a finding points: a chain of attributes over several lines is at fault in its last."""
        start, end = self.span(node)
        if isinstance(node, ast.Attribute) and node.lineno != node.end_lineno:
            return end - len(node.attr)
        return start

    @cached_property
    def loaded(self) -> set[str]:
        """The names that are read or declared, or that stand in a string as in `__all__` or a doctest."""
        names = {node.id for node in self.of(ast.Name)} | {name for _, name in self._declared}
        examples = [node for node in self.of(ast.Constant) if ">>>" in (text_of(node) or "")]
        return names.union(*(re.findall(r"\w+", text_of(node) or "") for node in self.strings + examples))

    @property
    def names_and_attributes(self) -> list[ast.Name | ast.Attribute]:
        return [*self.of(ast.Name), *self.of(ast.Attribute)]

    @cached_property
    def strings(self) -> list[ast.Constant]:
        """Without docstrings, and the strings that serve as comments."""
        constants = self.of(ast.Constant)
        return [
            one
            for one in constants
            if isinstance(one.value, str) and not isinstance(self.parent[one], ast.Expr)
        ]

    @cached_property
    def imports_paddle(self) -> bool:
        return any(is_within(meaning, "paddle", "legacy_migration") for _, meaning in self.references)

    def _references(self) -> Iterator[tuple[ast.AST, str]]:
        yield from ((alias, self.imported(alias)) for alias in self.of(ast.alias))
        unbound = [name for name in self.of(ast.Name) if self._stars and not self.bindings(name)]
        for node in *unbound, *self.of(ast.Attribute), *self.of(ast.Call):
            is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
            if not is_own:
                yield from (
                    (node, one) for one in sorted(self.meanings(node)) if one and not one.endswith("()")
                )

    def _guards_against(self, node: ast.Try | ast.With | ast.If | ast.IfExp, errors: str) -> bool:
        caught = re.compile(rf"\b(?:{errors}|Exception|BaseException)\b")
        if isinstance(node, ast.With):  # suppress, or a test's raises
            return any(caught.search(self.written(item.context_expr)) for item in node.items)
        if isinstance(node, ast.Try):
            fallbacks = (one for one in node.handlers if not _GIVING_UP.match(self.written(one.body[-1])))
            return any(not one.type or caught.search(self.written(one.type)) for one in fallbacks)
        return bool(re.search("hasattr|version", self.written(node.test), re.IGNORECASE))

    def _offset(self, line: int, utf8_column: int) -> int:
        start, end = self.source.line_around(self.source.start_of_line(line))
        if line not in self._columns:
            text = self.source.text[start:end]
            widths = () if text.isascii() else (len(one.encode()) for one in text)
            self._columns[line] = list(accumulate(widths, initial=0))
        columns = self._columns[line]
        return min(end, start + (bisect_left(columns, utf8_column) if len(columns) > 1 else utf8_column))
