"""Paddle's `auto`, where a file takes it from one of the project's own modules."""

import ast
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from legacy_migration.modules import Modules
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_imports import Import
from legacy_migration.sources.python_names import is_within

_PACKAGES = {"auto", "auto_parallel", "fleet"}
_MEMBERS = {"Engine", "Strategy", "shard_tensor", "shard_op", "fetch", "auto"}
_MAX_BINDINGS, _MAX_FORWARDS = 20, 8


class Reexports:
    def __init__(self, modules: Callable[[], Modules], parse: Callable[[Path], Code | None]) -> None:
        """`modules` reads the whole project, so it is called only if a file seems to need it."""
        self._modules, self._parse = modules, cache(parse)
        self._offered = cache(self._find_offered)

    def explain(self, code: Code) -> None:
        owners = [one.value for one in code.of(ast.Attribute) if one.attr in _MEMBERS]
        path = Path(os.path.realpath(code.source.path))
        meanings: dict[ast.AST, frozenset[str]] = {}
        for owner in owners:
            if not any(code.meanings(owner)):
                wanted = (one for one in _origins(code, owner) if one.name in _PACKAGES)
                if found := self._meanings(wanted, path, 0):
                    meanings[owner] = found
        if meanings:
            code.assume(meanings)

    def _meanings(self, imports: Iterable[Import], importer: Path, depth: int) -> frozenset[str]:
        return frozenset(
            meaning
            for module, name in imports
            for place in self._modules().likely(module, importer)
            if (file := self._modules().file_at(place)) and depth < _MAX_FORWARDS
            for meaning in self._offered(file, name, depth + 1)
        )

    def _find_offered(self, path: Path, name: str, depth: int) -> frozenset[str]:
        if not (code := self._parse(path)):
            return frozenset()
        bindings = code.bound_to(code.tree, name)
        own = {code.imported(one) for one in bindings if isinstance(one, ast.alias)}
        if paddles := frozenset(one for one in own if is_within(one, "paddle")):
            return paddles
        return self._meanings(_imports(code, bindings, name), path, depth)


def _origins(code: Code, node: ast.AST) -> list[Import]:
    if isinstance(node, ast.Name):
        return _imports(code, code.bindings(node), node.id)
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        modules = _imports(code, code.bindings(node.value), node.value.id)
        return [Import(_joined(one), node.attr) for one in modules]
    return []


def _imports(code: Code, bindings: list[ast.AST], name: str) -> list[Import]:
    """Those that may have bound the name."""
    if bindings:
        return [code.import_of(one) for one in bindings[:_MAX_BINDINGS] if isinstance(one, ast.alias)]
    return [Import(code.import_of(one).module, name) for one in code.bound_to(code.tree, "*")[:_MAX_BINDINGS]]


def _joined(one: Import) -> str:
    return one.module + "." * (not one.module.endswith(".")) + one.name if one.name else one.module
