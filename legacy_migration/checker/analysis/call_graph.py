"""The calls between some files of a project, in order, as far as their names tell."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.analysis.module_finder import ModuleFinder
from legacy_migration.checker.analysis.symbols import (
    ANY,
    HERE,
    Definition,
    FileSymbols,
    Reference,
    Resolver,
    SymbolTable,
)
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_imports import Import
from legacy_migration.checker.parsers.python_names import is_within

# A file's top-level code as it runs on import, and as a script.
ON_IMPORT, AS_SCRIPT = "<import>", "<script>"

_MAIN_GUARD = re.compile(r"""__name__\s*==\s*["']__main__["']|["']__main__["']\s*==\s*__name__""")
_DYNAMIC_MODE_TEST = re.compile(r"[\w.]*in_(dynamic|dygraph)_mode\(\)")

Node = Definition | ast.Call
_Target = Reference | Import | ast.Call


class CallSite(NamedTuple):
    """Where a function calls, imports or names something."""

    offset: int
    runs: bool = True  # or the target is only named, and may be called
    branch_end: int | None = None  # of the innermost branch around it


_ONLY_NAMED = CallSite(0, runs=False)


class Edge(NamedTuple):
    """A call site with its resolved target."""

    target: Node
    site: CallSite


def named(graph: Mapping[Node, list[Edge]]) -> dict[Node, list[Node]]:
    """What each definition calls, imports or only names."""
    return {node: [edge.target for edge in edges] for node, edges in graph.items()}


def called(graph: Mapping[Node, list[Edge]]) -> dict[Node, list[Node]]:
    """What each definition calls or imports, if only in a branch."""
    return {node: [edge.target for edge in edges if edge.site.runs] for node, edges in graph.items()}


class CallGraphBuilder:
    """A collector of files' call sites, which keeps no syntax tree but the calls that are tracked."""

    def __init__(self, finder: ModuleFinder) -> None:
        self._finder = finder
        self._tables: dict[Path, SymbolTable] = {}
        self._sites: dict[Definition, list[tuple[_Target, CallSite]]] = {}

    def add(self, path: Path, code: PythonCode, tracked: set[ast.Call]) -> None:
        """The `tracked` calls become nodes of the graph."""
        symbols = FileSymbols(code)
        table = self._tables[path] = symbols.table()
        for name in ON_IMPORT, AS_SCRIPT, *table.definitions:
            self._sites[Definition(path, name)] = []
        for caller, target, site in sorted(_SiteFinder(symbols, tracked), key=lambda use: use[2].offset):
            self._sites[Definition(path, caller)].append((target, site))
        exported = [reference for references in table.variables.values() for reference in references]
        exported += [Reference(star, (ANY,)) for star in table.star_imports]
        self._sites[Definition(path, ANY)] = [(reference, _ONLY_NAMED) for reference in exported]

    def build(self) -> dict[Node, list[Edge]]:
        """Each definition's edges, in the order of its text. More files can be added afterwards."""
        self._resolver = Resolver(self._tables.get, self._finder)
        graph: dict[Node, list[Edge]] = {
            caller: [edge for target, site in sites for edge in self._edges(caller.path, target, site)]
            for caller, sites in self._sites.items()
        }
        for path in self._tables:  # `python -m` imports a script's packages first
            packages = [Definition(package, ON_IMPORT) for package in self._finder.packages_of(path)]
            graph[Definition(path, AS_SCRIPT)][:0] = [Edge(node, _ONLY_NAMED) for node in packages]
        return graph

    def _edges(self, path: Path, target: _Target, site: CallSite) -> list[Edge]:
        if isinstance(target, ast.Call):
            return [Edge(target, site)]
        if isinstance(target, Import):
            site = site._replace(runs=site.runs and len(self._finder.locations(target.module, path)) < 2)
            files = self._finder.likely_files(target, path)
            return [Edge(Definition(file, ON_IMPORT), site) for file in files if file != path]
        resolved = self._resolver.resolve(path, target, 0)
        callees = [callee for callee in resolved if isinstance(callee, Definition)]
        is_sure = len(callees) == 1 and resolved[callees[0]]
        return [Edge(callee, site if is_sure else site._replace(runs=False)) for callee in callees]


class _SiteFinder:
    """An iterable of a file's call sites, each with its caller's name and its target."""

    def __init__(self, symbols: FileSymbols, tracked: set[ast.Call]) -> None:
        self._symbols, self._code, self._tracked = symbols, symbols.code, tracked
        self._conditions = {node: self._code.written(node.test) for node in self._code.of(ast.If)}

    def __iter__(self) -> Iterator[tuple[str, _Target, CallSite]]:
        code, symbols = self._code, self._symbols
        for alias in code.of(ast.alias):
            module, name = code.import_of(alias)
            if not is_within(module, "paddle"):  # a star loads only the submodules that its package lists
                yield from self._sites(alias, Import(module, None if name == "*" else name), runs=True)
        for node in code.names_and_attributes:
            if isinstance(node.ctx, ast.Load) and not isinstance(code.parent[node], ast.Attribute):
                for reference in () if code.call_of(node) else symbols.references(node):
                    yield from self._sites(node, reference, runs=False)
        for call in code.of(ast.Call):
            yield from self._of_call(call)
        for definition, name in symbols.definitions.items():
            itself, start = Reference(HERE, tuple(name.split("."))), code.span(definition)[0]
            if isinstance(outer := symbols.enclosing(definition), ast.ClassDef):
                yield symbols.definitions[outer], itself, CallSite(start, definition.name == "__init__")
            for base in definition.bases if isinstance(definition, ast.ClassDef) else ():
                yield from ((name, reference, CallSite(start)) for reference in symbols.references(base))
            if any("regist" in code.written(decorator).lower() for decorator in definition.decorator_list):
                yield from self._sites(definition, itself, runs=False)

    def _of_call(self, call: ast.Call) -> Iterator[tuple[str, _Target, CallSite]]:
        if call in self._tracked:
            yield from self._sites(call, call, runs=True)
        elif getattr(call.func, "id", None) in ("eval", "globals"):
            yield from self._sites(call, Reference(HERE, (ANY,)), runs=False)
        elif module := self._symbols.module_loaded_by(call):
            yield from self._sites(call, Import(module), runs=True)
        else:
            for reference in self._symbols.references(call.func):
                yield from self._sites(call, reference, runs=True)

    def _sites(self, node: ast.AST, target: _Target, runs: bool) -> list[tuple[str, _Target, CallSite]]:
        caller = self._symbols.enclosing(node)
        inner, branch_end, top_level = node, None, [AS_SCRIPT, ON_IMPORT]
        for outer in self._code.ancestors(node):
            if outer is caller:
                break
            runs &= not isinstance(outer, ast.Lambda)
            if (end := self._end_of_branch(outer, inner)) is not None:
                condition = self._conditions[outer] if isinstance(outer, ast.If) else ""
                if _MAIN_GUARD.fullmatch(condition):
                    top_level = [AS_SCRIPT]
                elif branch_end is None and not _DYNAMIC_MODE_TEST.fullmatch(condition):
                    branch_end = end
            inner = outer
        site = CallSite(self._code.span(node)[1], runs, branch_end)  # its end, since arguments run first
        callers = [self._symbols.definitions[caller]] if caller else top_level
        return [(name, target, site) for name in callers]

    def _end_of_branch(self, outer: ast.AST, inner: ast.AST) -> int | None:
        span = self._code.span
        if isinstance(outer, ast.If) and inner is not outer.test:
            end = span(outer.body[-1])[1]
            return end if span(inner)[0] < end else span(outer)[1]
        if isinstance(outer, ast.ExceptHandler | ast.match_case):
            return span(outer.body[-1])[1]
        is_choice = isinstance(outer, ast.IfExp | ast.BoolOp) and inner is not getattr(outer, "test", None)
        return span(inner)[1] if is_choice else None
