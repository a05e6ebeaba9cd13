"""A Python file's uses of what is in the tables of API changes, also through its own subclasses."""

import ast
import re
from collections.abc import Callable, Container, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from legacy_migration import api_changes, removed
from legacy_migration.api_changes import Function, Removal
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_on_self, is_within, last_name

_MAX_SUBCLASSING = 10
_PIR = re.compile("OldIrGuard|pir_mode|use_pir_api")


class RemovedUse(NamedTuple):
    """A place where a file takes a removed name from its module or class."""

    node: ast.AST
    removal: Removal
    is_fluid: bool  # the path is then the one in paddle.base

    @property
    def spelled(self) -> str:
        path = self.removal.path
        return path.replace("paddle.base", removed.FLUID, 1) if self.is_fluid else path


def as_base(path: str) -> str:
    return path.replace(removed.FLUID, "paddle.base", 1)


def imported_parts(code: PythonCode, node: ast.AST, path: str) -> int:
    """How many parts of a node's path must be modules."""
    if isinstance(node, ast.alias):
        return path.count(".") + isinstance(code.parent[node], ast.Import)
    is_import = isinstance(node, ast.Call) and "importlib.import_module" in code.qualified_names(node.func)
    return path.count(".") + 1 if is_import else 1


@lru_cache(1)  # three rules ask, one file after the other
def removed_uses(code: PythonCode) -> list[RemovedUse]:
    """What is then done with an imported name, or with the members of a removed one, is left out."""
    uses: dict[ast.AST, RemovedUse] = {}
    for node, spelled in *code.references, *_inherited_members(code):
        path = as_base(spelled) if (is_fluid := is_within(spelled, removed.FLUID)) else spelled
        modules = imported_parts(code, node, path)
        if (removal := api_changes.find_removal(path, modules)) and (modules > 1 or removal.path == path):
            uses.setdefault(node, RemovedUse(node, removal, is_fluid))
    return list(uses.values())


def paddle_base_of(code: PythonCode, definition: ast.AST, member: str, own: bool = True) -> frozenset[str]:
    """The class of Paddle's from which a class inherits the member. `own` is False for `super()`."""
    for _ in range(_MAX_SUBCLASSING):
        if not isinstance(definition, ast.ClassDef) or not definition.bases:
            break
        if own and (code.bound_to(definition, member) or code.bound_to(definition, f"self.{member}")):
            break
        base, own = definition.bases[0], True
        if any(paths := code.qualified_names(base)):
            return paths
        bindings = code.bindings(base) if isinstance(base, ast.Name) else []
        definition = bindings[0] if len(bindings) == 1 else base
    return frozenset()


def inherited_paths(code: PythonCode, node: ast.Attribute) -> list[str]:
    """The paths in Paddle of `self.name` or `super().name`."""
    is_super = isinstance(node.value, ast.Call) and getattr(node.value.func, "id", None) == "super"
    if not is_super and not is_on_self(node):
        return []
    scope = code.scope[node]
    while scope is not code.tree and not isinstance(scope, ast.ClassDef):
        scope = code.scope[scope]
    bases = paddle_base_of(code, scope, node.attr, own=not is_super)
    return [base and f"{base}().{node.attr}" for base in sorted(bases)]


def _inherited_members(code: PythonCode) -> Iterator[tuple[ast.AST, str]]:
    bases = (base for definition in code.of(ast.ClassDef) for base in definition.bases[:1])
    owners = {path for base in bases for path in code.qualified_names(base) if path}
    gone = {name for owner in owners for name in api_changes.removed_members(owner)}
    for node in code.of(ast.Attribute) if gone else ():
        if node.attr in gone:
            yield from ((node, path) for path in inherited_paths(code, node) if path)


class PaddleCall(NamedTuple):
    """A call of a function in the tables."""

    call: ast.Call
    path: str
    function: Function
    is_sure: bool  # it can be no other function


def paddle_calls(code: PythonCode, names: Container[str] | None = None) -> Iterator[PaddleCall]:
    """With `names`, only the calls that are spelled with one of them."""
    for call in code.of(ast.Call):
        if names is None or last_name(call.func) in names:
            paths = _paths_of(code, call.func)
            functions = {api_changes.find_function(path): path for path in sorted(paths)}
            if function := next(filter(None, functions), None):
                yield PaddleCall(call, functions[function], function, len(functions) == 1)


def _paths_of(code: PythonCode, function: ast.expr) -> frozenset[str]:
    if isinstance(function, ast.Attribute) and (inherited := inherited_paths(code, function)):
        return frozenset(inherited)
    if any(paths := code.qualified_names(function)):
        return paths
    bindings = code.bindings(function) if isinstance(function, ast.Name) else []
    return paddle_base_of(code, bindings[0], "__init__") if len(bindings) == 1 else frozenset()


@lru_cache(1)
def scope_mentions(code: PythonCode) -> Callable[[ast.AST, re.Pattern[str]], bool]:
    """Whether the function around a node, or else the file's top level, has a name of this pattern."""

    @cache
    def scopes(pattern: re.Pattern[str]) -> set[ast.AST]:
        nodes = code.names_and_attributes if pattern.search(code.source.text) else []
        return {code.scope[node] for node in nodes if pattern.search(last_name(node))}

    return lambda node, pattern: code.scope[code.statement_of(node)] in scopes(pattern)


def knows_pir(code: PythonCode, node: ast.AST) -> bool:
    """Such code was written for both kinds of program, or makes the old kind on purpose."""
    return scope_mentions(code)(node, _PIR)
