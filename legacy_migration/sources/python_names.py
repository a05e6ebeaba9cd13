"""What the names in a Python file stand for, by its imports and assignments.

A meaning is a dotted path, in which "()" is the result of a call: `s.amp` after `s = auto.Strategy()` means
"paddle.distributed.auto_parallel.Strategy().amp". The order of statements is ignored, so a name that is bound
twice has two meanings.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

AUTO = "paddle.distributed.auto_parallel"
RUNTIME = "legacy_migration.runtime"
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
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_MAX_MEANINGS, _MAX_LENGTH = 8, 200


def member(meaning: str, name: str) -> str:
    for part in name.split("."):
        meaning = f"{meaning}.{part}" if meaning else part
        meaning = _SAME.get(meaning, meaning)
    return meaning


def is_within(meaning: str, *paths: str) -> bool:
    return any(meaning == path or meaning.startswith(f"{path}.") for path in paths)


def text_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


class Names:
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
        stars = (self.imported(one)[:-2] for one in self.bound_to(tree, "*"))
        # All other packages are as one, and with too many meanings a name is unknown anyway.
        distinct = dict.fromkeys(one if not one or is_within(one, *_FOLLOWED) else "_" for one in stars)
        self._stars = list(distinct)[: _MAX_MEANINGS + 1]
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

    def meanings(self, node: ast.AST) -> frozenset[str]:
        if node not in self._known:
            found = {
                one if is_within(one, *_FOLLOWED) and len(one) < _MAX_LENGTH else "" for one in self._of(node)
            }
            self._known[node] = frozenset(found) if 0 < len(found) <= _MAX_MEANINGS else UNKNOWN
        return self._known[node]

    def _of(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Name):
            yield from (
                self._of_variable(node)
                if self.bindings(node)
                else (member(one, node.id) for one in self._stars)
            )
        elif isinstance(node, ast.Attribute):
            if _is_on_self(node):
                yield from self._of_variable(node)
            else:
                yield from (one and member(one, node.attr) for one in self.meanings(node.value))
        elif isinstance(node, ast.IfExp):
            yield from self.meanings(node.body) | self.meanings(node.orelse)
        elif isinstance(node, ast.Call):
            texts, builtin = list(map(text_of, node.args[:3])), getattr(node.func, "id", None)
            if builtin == "getattr" and len(texts) == 2 and texts[1]:
                yield from (one and member(one, texts[1]) for one in self.meanings(node.args[0]))
            elif "importlib.import_module" in self.meanings(node.func) and texts and texts[0]:
                yield member("", texts[0])
            else:
                yield from (one and f"{one}()" for one in self.meanings(node.func))

    def _of_variable(self, node: ast.Name | ast.Attribute) -> frozenset[str]:
        if (key := self._key(node)) not in self._known:
            self._known[key] = UNKNOWN  # for one that is computed from itself
            found: set[str] = set()
            for binding in self.bindings(node):
                value = self.assigned(binding)
                if isinstance(binding, ast.alias):
                    is_package = isinstance(self.parent[binding], ast.Import) and not binding.asname
                    found.add(binding.name.partition(".")[0] if is_package else self.imported(binding))
                elif isinstance(binding, ast.arg) and binding.annotation:
                    found.update(one and f"{one}()" for one in self.meanings(binding.annotation))
                elif not (isinstance(value, ast.Constant) and value.value is None):
                    found |= self.meanings(value) if value else UNKNOWN
            self._known[key] = frozenset(found) if len(found) <= _MAX_MEANINGS else UNKNOWN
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
        for node in self.parent:
            if isinstance(node, ast.Name | ast.Attribute):
                if isinstance(node.ctx, ast.Store) and (isinstance(node, ast.Name) or _is_on_self(node)):
                    yield getattr(node, "id", ""), node
            elif isinstance(node, ast.alias):
                yield node.asname or node.name.partition(".")[0], node
            elif isinstance(node, ast.arg):
                yield node.arg, node
            elif isinstance(name := getattr(node, "name", None), str):
                yield name, node

    def _walk(self) -> None:
        waiting: list[tuple[ast.AST, ast.AST]] = [(self.tree, self.tree)]
        while waiting:
            node, scope = waiting.pop()
            self.scope[node] = scope
            self.nodes[type(node)].append(node)
            opens = isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef))
            outside = [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ())] if opens else ()
            for child in reversed(list(ast.iter_child_nodes(node))):
                if not isinstance(child, ast.expr_context):
                    self.parent[child] = node
                    waiting.append((child, node if opens and child not in outside else scope))


def _is_on_self(node: ast.Attribute) -> bool:
    return isinstance(node.value, ast.Name) and node.value.id == "self"
