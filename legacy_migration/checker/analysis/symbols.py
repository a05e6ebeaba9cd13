"""The names that each module defines or imports, and what a name in another module resolves to."""

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.analysis.module_finder import ModuleFinder
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_within, member, text_of

HERE = ""  # the module of a reference to a name in the same file
ANY = "<any>"  # stands for all of a module's names
_MAX_BINDINGS, _MAX_VALUES, _MAX_DEPTH, _MAX_NAMES = 20, 4, 3, 12
_MAX_REEXPORTS = 12

DefinitionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Reference(NamedTuple):
    """A module as an import spells it, and the attributes that are taken from it."""

    module: str
    names: tuple[str, ...]


class Definition(NamedTuple):
    """A function or class by its file and dotted name, or a part of the file by a name such as `ANY`."""

    path: Path
    name: str


class SymbolTable(NamedTuple):
    """What other modules can take from a module. It holds no syntax tree."""

    definitions: set[str]
    variables: dict[str, list[Reference]]  # at the top level, with the imports
    star_imports: list[str]


class FileSymbols:
    """A reader of one file's definitions, and of what its expressions refer to."""

    def __init__(self, code: PythonCode) -> None:
        self.code = code
        self.definitions: dict[DefinitionNode, str] = {}
        for node in code.parent:  # outer nodes come first
            if isinstance(node, DefinitionNode):
                outer = self.enclosing(node)
                self.definitions[node] = f"{self.definitions[outer]}.{node.name}" if outer else node.name

    def table(self) -> SymbolTable:
        code = self.code
        variables = {
            name: references
            for name in code.taken - {"*"}
            if (references := list(self._bound(code.bound_to(code.tree, name), 0)))
        }
        stars = {code.import_of(alias).module for alias in code.bound_to(code.tree, "*")}
        star_imports = sorted(module for module in stars if not is_within(module, "paddle"))
        return SymbolTable({ANY, *self.definitions.values()}, variables, star_imports)

    def enclosing(self, node: ast.AST) -> DefinitionNode | None:
        scope = self.code.scope[node]
        while scope is not self.code.tree and not isinstance(scope, DefinitionNode):
            scope = self.code.scope[scope]
        return scope if isinstance(scope, DefinitionNode) else None

    def references(self, node: ast.AST, depth: int = 0) -> Iterator[Reference]:
        """What an expression may refer to outside Paddle. An instance stands for its class."""
        code = self.code
        if isinstance(node, ast.Call):
            module = self.module_loaded_by(node)
            yield from [Reference(module, ())] if module else self.references(node.func, depth)
        elif isinstance(node, ast.Name):
            if node.id in ("self", "cls"):
                classes = [outer for outer in code.ancestors(node) if isinstance(outer, ast.ClassDef)]
                yield from self._bound(classes[:1], depth)
            elif bindings := code.bindings(node):
                references = self._bound(bindings, depth)
                yield from (target for target in references if not is_within(target.module, "paddle"))
            elif code.bound_to(code.tree, "*"):
                yield Reference(HERE, (node.id,))
        elif isinstance(node, ast.Attribute):
            if getattr(node.value, "id", None) == "self" and (bindings := code.bindings(node)):
                yield from self._bound(bindings, depth)
            else:
                for module, names in self.references(node.value, depth):
                    if len(names) < _MAX_NAMES:
                        yield Reference(module, (*names, node.attr))

    def module_loaded_by(self, call: ast.Call) -> str | None:
        is_import = "importlib.import_module" in self.code.qualified_names(call.func)
        return text_of(call.args[0]) if is_import and call.args else None

    def _bound(self, bindings: Sequence[ast.AST], depth: int) -> Iterator[Reference]:
        for position, binding in enumerate(bindings[:_MAX_BINDINGS]):
            if isinstance(binding, DefinitionNode):
                yield Reference(HERE, tuple(self.definitions[binding].split(".")))
            elif isinstance(binding, ast.alias):
                module, name = self.code.import_of(binding)
                bound_module = module if binding.asname else module.partition(".")[0]
                yield Reference(module, (name,)) if name else Reference(bound_module, ())
            elif position < _MAX_VALUES and depth < _MAX_DEPTH and (value := self.code.assigned(binding)):
                yield from self.references(value, depth + 1)


# A definition or a qualified name in Paddle, with whether it is the very thing named, or only holds it.
Targets = dict[Definition | str, bool]


class Resolver:
    """A resolver of references to their definitions, through imports, star imports and re-exports."""

    def __init__(self, tables: Callable[[Path], SymbolTable | None], finder: ModuleFinder) -> None:
        self._tables, self._finder = tables, finder
        self.resolve = cache(self._resolve)

    def _resolve(self, path: Path, reference: Reference, depth: int) -> Targets:
        module, names = reference
        if depth > _MAX_REEXPORTS:
            return {}
        if module == HERE:
            return self._in_file(path, names, depth)
        if is_within(module, "paddle"):
            return {member("", ".".join((module, *names))): True}
        targets: Targets = {}
        for location in self._finder.locations(module, path):
            targets |= self._in_module(location, names, depth)
        return targets

    def _in_module(self, location: Path, names: tuple[str, ...], depth: int) -> Targets:
        file = self._finder.file_at(location)
        if file and (targets := self.resolve(file, Reference(HERE, names), depth + 1)):
            return targets
        is_submodule = names and self._finder.has_module(location, names[0])
        return self._in_module(location / names[0], names[1:], depth) if is_submodule else {}

    def _in_file(self, path: Path, names: tuple[str, ...], depth: int) -> Targets:
        if not (table := self._tables(path)):
            return {}
        if not names:  # the module itself is passed on, as to getattr
            return {Definition(path, ANY): False}
        for size in range(len(names), 0, -1):
            if (name := ".".join(names[:size])) in table.definitions:
                return {Definition(path, name): size == len(names)}
        origins = table.variables.get(names[0]) or [Reference(star, names[:1]) for star in table.star_imports]
        targets: Targets = {}
        for module, first in origins:
            targets |= self.resolve(path, Reference(module, first + names[1:]), depth + 1)
        return targets
