"""Where a Python file looks its own names up by a computed string, as `eval` and `globals()` do."""

import ast
from collections.abc import Iterator

from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_imports import IMPORT_FUNCTIONS
from legacy_migration.checker.parsers.python_names import text_of

_EVALUATING, _LISTING = {"eval", "exec"}, {"locals", "vars", "dir"}
_BUILTINS = {"globals", *_EVALUATING, *_LISTING}
_NAMESPACES = {"__globals__", "f_globals", "f_locals", "getmodule", "__builtins__"}
# They return what a dotted name stands for.
LOOKUP_FUNCTIONS = {*IMPORT_FUNCTIONS, "resolve_name", "locate", "import_string"}


def scopes_with_lookups(code: PythonCode) -> set[ast.AST]:
    """The scopes in which any name that is bound may be used."""
    scopes: set[ast.AST] = {code.tree} if _has_computed_exports(code) else set()
    for node in code.names_and_attributes:
        for origin in _origins(code, node):
            scopes.update(_scopes_read_by(code, node, origin))
    return scopes


def _origins(code: PythonCode, node: ast.Name | ast.Attribute) -> Iterator[str]:
    """Its name where it is defined, with "sys." or "builtins." for what those modules define."""
    if isinstance(node, ast.Attribute):
        yield node.attr
        if isinstance(node.value, ast.Name) and node.attr in (*_BUILTINS, "modules"):
            yield from (f"{owner}.{node.attr}" for owner in _origins(code, node.value))
    elif bindings := code.bindings(node):
        for alias in bindings[:1] + bindings[-1:]:
            if isinstance(alias, ast.alias):
                yield from (alias.name, code.imported(alias))
    else:
        yield from (node.id, f"builtins.{node.id}")


def _scopes_read_by(code: PythonCode, node: ast.AST, origin: str) -> list[ast.AST]:
    user, scope = code.parent[node], code.scope[node]
    call = code.call_of(node)
    builtin = origin.removeprefix("builtins.") if origin.startswith("builtins.") else None
    if builtin in _LISTING:
        # A comprehension's first iterable and a function's defaults are computed outside them.
        outer = code.scope[code.statement_of(node)] if call else code.tree
        return [] if call and call.args else [scope, outer]
    if builtin in _EVALUATING or origin in _NAMESPACES:
        return [scope, *code.ancestors(scope)]
    if origin == "sys.modules":
        key = text_of(getattr(user, "slice", None))
        return [] if isinstance(user, ast.Compare) or key not in (None, "__main__") else [code.tree]
    if origin in LOOKUP_FUNCTIONS:
        module = text_of(call.args[0]) if call and call.args else None
        return [code.tree] if module in (None, "__main__") else []
    return [code.tree] if builtin == "globals" or origin == "__main__" else []


def _has_computed_exports(code: PythonCode) -> bool:
    for name in code.of(ast.Name):
        if name.id == "__all__":
            user = code.parent[name]
            if not isinstance(user, ast.Assign | ast.AugAssign | ast.AnnAssign):
                return True
            if not isinstance(user.value, ast.List | ast.Tuple) or not all(map(text_of, user.value.elts)):
                return True
    return False
