"""What the names in a Python file stand for, by its imports and assignments.

A qualified name is a dotted path, in which "()" is the result of a call: `s.amp` after `s = auto.Strategy()`
is "paddle.distributed.auto_parallel.Strategy().amp". The order of statements is ignored, so a variable that
is bound twice has two qualified names. The empty one stands for anything outside the followed packages.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

AUTO = "paddle.distributed.auto_parallel"
RUNTIME = "legacy_migration.runtime"
INSTALL = "legacy_migration.install"
UNKNOWN = frozenset({""})

_FOLLOWED = ("paddle", "legacy_migration", "os", "importlib")
_SAME = {
    "paddle.distributed.fleet.auto": AUTO,
    "paddle.distributed.shard_op": f"{AUTO}.shard_op",
    f"{AUTO}.engine.Engine": f"{AUTO}.Engine",
    f"{AUTO}.static.engine.Engine": f"{AUTO}.Engine",
    f"{AUTO}.strategy.Strategy": f"{AUTO}.Strategy",
    **{f"{AUTO}.interface.{name}": f"{AUTO}.{name}" for name in ("shard_tensor", "shard_op", "fetch")},
    f"{RUNTIME}.engine.Engine": f"{RUNTIME}.Engine",
    **dict.fromkeys(("paddle.core", "paddle.framework.core", "paddle.base.libpaddle"), "paddle.base.core"),
    **dict.fromkeys(("paddle.base.Executor", "paddle.base.executor.Executor"), "paddle.static.Executor"),
    **dict.fromkeys(
        ("paddle.base.BuildStrategy", "paddle.base.compiler.BuildStrategy"), "paddle.static.BuildStrategy"
    ),
    "paddle.base.core.AnalysisConfig": "paddle.inference.Config",
    "paddle.distributed.fleet.DistributedStrategy().build_strategy": "paddle.static.BuildStrategy()",
    "paddle.distributed.fleet.base.distributed_strategy.DistributedStrategy": (
        "paddle.distributed.fleet.DistributedStrategy"
    ),
}
_WITHOUT_NODES = {"ctx", "id", "attr", "arg", "asname", "kind", "type_comment"}
# For each kind of node, the fields that may hold others, last first.
_CHILDREN: dict[type, list[str]] = {
    kind: [
        field for field in reversed(kind._fields) if field not in _WITHOUT_NODES and kind is not ast.Constant
    ]
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST)
}
_BINDERS = {
    ast.Name,
    ast.Attribute,
    ast.arg,
    *(kind for kind in _CHILDREN if "name" in vars(kind).get("_fields", ())),
}
_OUTSIDE_ITS_SCOPE = {"decorator_list", "bases"}
_SCOPES = {ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef}
_SCOPES |= {ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp}
_MAX_NAMES, _MAX_LENGTH = 8, 200


@lru_cache(10_000)
def member(path: str, name: str) -> str:
    for part in name.split("."):
        path = f"{path}.{part}" if path else part
        path = _SAME.get(path, path)
    return path


def is_within(name: str, *paths: str) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)


def text_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def last_name(node: ast.AST) -> str:
    """The `b` of `b` and of `a.b`. It is empty for other expressions."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def keywords_of(call: ast.Call) -> dict[str | None, ast.expr]:
    """A call's keyword arguments. The key of `**options` is None."""
    return {keyword.arg: keyword.value for keyword in call.keywords}


class Names:
    """A syntax tree with its scopes, its bindings and the qualified name of each expression."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parent: dict[ast.AST, ast.AST] = {}
        self.scope: dict[ast.AST, ast.AST] = {}
        self.nodes: dict[type, list[ast.AST]] = defaultdict(list)
        self._walk()
        self._declared = {
            (self.scope[node], name): type(node)
            for node in self.nodes[ast.Global] + self.nodes[ast.Nonlocal]
            for name in vars(node)["names"]
        }
        self._bindings: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        for name, node in self._binders():
            self._bindings[self._key_of_binding(name, node)].append(node)
        stars = (self.imported(alias)[:-2] for alias in self.bound_to(tree, "*"))
        # All other packages count as one, and a variable with too many names is unknown anyway.
        distinct = dict.fromkeys(star if not star or is_within(star, *_FOLLOWED) else "_" for star in stars)
        self._stars = list(distinct)[: _MAX_NAMES + 1]
        self._known: dict[object, frozenset[str]] = {}

    @cached_property
    def taken(self) -> set[str]:
        """The names that a new import must avoid."""
        bound = {name for _, name in (*self._bindings, *self._declared)}
        return bound | {vars(node)["id"] for node in self.nodes[ast.Name]}

    def imported(self, alias: ast.AST) -> str:
        statement = self.parent[alias]
        assert isinstance(alias, ast.alias)
        if isinstance(statement, ast.ImportFrom):
            return "" if statement.level else member("", f"{statement.module}.{alias.name}")
        return member("", alias.name)

    def bindings(self, node: ast.Name | ast.Attribute) -> list[ast.AST]:
        """The aliases, targets and definitions that may have given it its value."""
        return self.bound_to(*self._key(node))

    def bound_to(self, scope: ast.AST, name: str) -> list[ast.AST]:
        return self._bindings.get((scope, name), [])

    def assigned(self, target: ast.AST) -> ast.expr | None:
        parent = self.parent[target]
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value
        return parent.context_expr if isinstance(parent, ast.withitem) else None

    def with_assigned_values(self, nodes: Sequence[ast.expr]) -> list[ast.expr]:
        """The expressions, and what is assigned to those of them that are variables."""
        variables = dict.fromkeys(self._key(node) for node in nodes if isinstance(node, ast.Name))
        values = (self.assigned(binding) for key in variables for binding in self.bound_to(*key))
        return [*nodes, *filter(None, values)]

    def qualified_names(self, node: ast.AST) -> frozenset[str]:
        if (names := self._known.get(node)) is None:
            names = self._known[node] = self._of(node)
        return names

    def _of(self, node: ast.AST) -> frozenset[str]:
        if type(node) is ast.Name:
            if (key := self._key(node)) in self._bindings:
                return self._of_variable(key)
            if self._stars and node.id == "paddle":  # a star import also takes the other module's imports
                return frozenset({"paddle"})
            return _followed(member(module, node.id) for module in self._stars) if self._stars else UNKNOWN
        if type(node) is ast.Attribute:
            if type(owner := node.value) is ast.Name and owner.id == "self":
                return self._of_variable(self._key(node))
            return UNKNOWN if self.qualified_names(owner) is UNKNOWN else self._members(owner, node.attr)
        if isinstance(node, ast.IfExp):
            return _followed(self.qualified_names(node.body) | self.qualified_names(node.orelse))
        if not isinstance(node, ast.Call):
            return UNKNOWN
        arguments, is_getattr = node.args, getattr(node.func, "id", None) == "getattr"
        if is_getattr and len(arguments) == 2 and (name := text_of(arguments[1])):
            return self._members(arguments[0], name)
        if (functions := self.qualified_names(node.func)) is UNKNOWN:
            return UNKNOWN
        if "importlib.import_module" in functions and arguments and (module := text_of(arguments[0])):
            return _followed([member("", module)])
        return _followed(f"{function}()" for function in functions)

    def _members(self, owner: ast.AST, name: str) -> frozenset[str]:
        owners = self.qualified_names(owner)
        return UNKNOWN if owners is UNKNOWN else _followed(path and member(path, name) for path in owners)

    def _of_variable(self, key: tuple[ast.AST, str]) -> frozenset[str]:
        if key not in self._known:
            self._known[key] = UNKNOWN  # for one that is computed from itself
            names: set[str] = set()
            for binding in self.bound_to(*key):
                value = self.assigned(binding)
                if isinstance(binding, ast.alias):
                    is_package = isinstance(self.parent[binding], ast.Import) and not binding.asname
                    names.add(binding.name.partition(".")[0] if is_package else self.imported(binding))
                elif isinstance(binding, ast.arg) and binding.annotation:
                    names.update(name and f"{name}()" for name in self.qualified_names(binding.annotation))
                elif not (isinstance(value, ast.Constant) and value.value is None):
                    names |= self.qualified_names(value) if value else UNKNOWN
            self._known[key] = _followed(names)
        return self._known[key]

    def _key(self, node: ast.Name | ast.Attribute) -> tuple[ast.AST, str]:
        scope = self.scope[node]
        if isinstance(node, ast.Attribute):
            while scope is not self.tree and not isinstance(scope, ast.ClassDef):
                scope = self.scope[scope]
            return scope, f"self.{node.attr}"
        while scope is not self.tree and (scope, node.id) not in self._bindings:
            is_global = self._declared.get((scope, node.id)) is ast.Global
            scope = self.tree if is_global else self._outer(scope)
        return scope, node.id

    def _key_of_binding(self, name: str, node: ast.AST) -> tuple[ast.AST, str]:
        if isinstance(node, ast.Attribute):
            return self._key(node)
        scope = self.scope[node]
        declared = self._declared.get((scope, name))
        return self.tree if declared is ast.Global else self._outer(scope) if declared else scope, name

    def _outer(self, scope: ast.AST) -> ast.AST:
        scope = self.scope[scope]
        while isinstance(scope, ast.ClassDef):  # a method does not see the names of its class
            scope = self.scope[scope]
        return scope

    def _binders(self) -> Iterator[tuple[str, ast.AST]]:
        for node in [node for node in self.parent if type(node) in _BINDERS]:
            if type(node) is ast.Name:
                if type(node.ctx) is ast.Store:
                    yield node.id, node
            elif type(node) is ast.Attribute:
                if type(node.ctx) is ast.Store and is_on_self(node):
                    yield "", node
            elif type(node) is ast.alias:
                yield node.asname or node.name.partition(".")[0], node
            elif type(node) is ast.arg:
                yield node.arg, node
            elif isinstance(name := getattr(node, "name", None), str):
                yield name, node

    def _walk(self) -> None:
        """This is the checker's innermost loop."""
        parents, scopes, nodes = self.parent, self.scope, self.nodes
        scopes[self.tree] = self.tree
        waiting: list[ast.AST] = [self.tree]
        while waiting:
            nodes[kind := type(node := waiting.pop())].append(node)
            if not (fields := _CHILDREN[kind]):
                continue
            inner = node if kind in _SCOPES else scopes[node]
            for field in fields:
                value = getattr(node, field)
                scope = scopes[node] if field in _OUTSIDE_ITS_SCOPE else inner
                for child in value[::-1] if type(value) is list else (value,):
                    if type(child) in _CHILDREN:
                        parents[child], scopes[child] = node, scope
                        waiting.append(child)


def _followed(names: Iterable[str]) -> frozenset[str]:
    """Most expressions give `UNKNOWN` itself, which callers test by identity to save time."""
    kept = {name if name.partition(".")[0] in _FOLLOWED and len(name) < _MAX_LENGTH else "" for name in names}
    return frozenset(kept) if any(kept) and len(kept) <= _MAX_NAMES else UNKNOWN


def is_on_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
