"""Which calls in a file are of functions that have changed: in its syntax tree, and for the prefilter."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import cache, lru_cache
from typing import Any

from legacy_migration import api_changes
from legacy_migration.api_changes import Function, Reach
from legacy_migration.checker.parsers import python_search
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_on_self, is_within, keywords_of, last_name
from legacy_migration.checker.parsers.python_paddle import PaddleCall, paddle_calls
from legacy_migration.checker.parsers.python_reach import reach_by_words
from legacy_migration.checker.parsers.python_search import MANY, CallSite, words_of
from legacy_migration.checker.rules.base import Violation

VSPLIT, SHARD_TENSOR, MESH_METHOD = "paddle.vsplit", "paddle.distributed.shard_tensor", "get_dim_size"

_MAX_SEARCHES = 200  # with more, parsing is quicker
_TENSOR = "paddle.Tensor"
_UNSURE = "the call may be of another function"
_VERSIONED = "it depends on Paddle's version whether the call runs"
_VERSION = re.compile(r"(?i)paddle\.(__)?version|paddle_?ver")
_NOT_PADDLES = re.compile(r"\b(?:np\.|np\.random\.|def)\Z")


class ChangedCall:
    """A call, beside what the table says about its function."""

    def __init__(self, code: PythonCode, found: PaddleCall) -> None:
        self.code, (self.node, path, (self.key, self.bound), self.is_sure) = code, found
        self.change: dict[str, Any] = api_changes.table("calls").get(self.key, {})
        self.name = path.removesuffix(".__init__").rstrip("()").rpartition(".")[2]
        self.keywords = keywords_of(self.node)
        self.has_star = any(isinstance(argument, ast.Starred) for argument in self.node.args)
        # By 2.6's names. Where `*arguments` ends is not known, so it counts as one.
        names = self.change.get("parameters", [])[self.bound :]
        self.positional = dict(zip(names, self.node.args, strict=False))

    def passes(self, name: str) -> bool:
        return name in self.keywords or name in self.positional

    def from_position(self, first: int) -> dict[str, ast.expr]:
        return dict(list(self.positional.items())[max(0, first - self.bound) :])

    @property
    def is_for_paddle_3(self) -> bool:
        """Whether 2.6 would refuse it, or its arguments are named after Paddle 3's parameters."""
        old, new = self.change["parameters"][self.bound :], self.change["new_parameters"][self.bound :]
        if len(self.node.args) > len(old) or self.keywords.keys() & {*self.change["added"], *self.positional}:
            return True
        pairs = zip(self.node.args, old, new, strict=False)
        return any(last_name(value).strip("_") == after != before for value, before, after in pairs)

    def violation(
        self, node: ast.AST, message: str, remedy: str, fix: Fix | str | None, run: str
    ) -> Violation:
        if run in ("not run", "same"):
            message += " (this could not be run)" if run == "not run" else " (a sample gave the same result)"
        is_versioned = any(self._tests_version(outer) for outer in self.code.ancestors(self.node))
        fix = _VERSIONED if is_versioned else fix if self.is_sure else _UNSURE
        violation = Violation.at_node(self.code, node, message, remedy)._replace(fix=fix)
        is_certain = run in ("differs", "raises") and self.is_sure and not is_versioned
        return violation if is_certain else violation.as_warning()

    def _tests_version(self, outer: ast.AST) -> bool:
        """Then the call may already be the one for Paddle 3, which a keyword would break."""
        if not isinstance(outer, ast.If | ast.IfExp):
            return False
        branches = (
            [outer.body, outer.orelse] if isinstance(outer, ast.IfExp) else outer.body[:1] + outer.orelse[:1]
        )
        return any(map(self.code.is_avoided, branches)) or bool(
            _VERSION.search(self.code.written(outer.test))
        )


@lru_cache(1)  # four rules ask, one file after the other
def changed_calls(code: PythonCode) -> list[ChangedCall]:
    names = {name for name, _, _ in _spellings(code.source.text, reach_by_words(code.source.text))}
    found = [*paddle_calls(code, names), *_on_unknown_objects(code, names)] if names else []
    calls = (ChangedCall(code, call) for call in found)
    return [call for call in calls if "parameters" in call.change and not call.is_for_paddle_3]


def _on_unknown_objects(code: PythonCode, names: Set[str]) -> Iterator[PaddleCall]:
    """Tensors and meshes mostly come from elsewhere, and then only the method's name is known."""
    if not (methods := _distinctive_methods().keys() & names):
        return
    methods -= {node.name for node in code.of(ast.FunctionDef) if code.scope[node] is not code.tree}
    has_torch = any(is_within(code.import_of(alias).module, "torch") for alias in code.of(ast.alias))
    for call in code.of(ast.Call):
        if not isinstance(method := call.func, ast.Attribute) or method.attr not in methods:
            continue
        paths = code.qualified_names(method)
        if (
            any(map(api_changes.find_function, paths))
            or is_on_self(method)
            or _is_imported(code, method.value)
        ):
            continue
        if method.attr == MESH_METHOD or (code.imports_paddle and "paddle" in words_of(code.source.text)):
            # Only PyTorch has in-place methods too, and NumPy has many of the others.
            is_sure = not has_torch and (method.attr.endswith("_") or all("()" in path for path in paths))
            yield PaddleCall(call, method.attr, _distinctive_methods()[method.attr], is_sure)


def _is_imported(code: PythonCode, node: ast.expr) -> bool:
    """Whether it is a module or the like, as `np` and `torch.nn.init` are."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and any(isinstance(item, ast.alias) for item in code.bindings(node)[:5])


@cache
def _distinctive_methods() -> dict[str, Function]:
    """A method whose only change is the position of `name` is left out: `array.round(2)` is NumPy's."""
    methods = {}
    for name, key in api_changes.table("names")[_TENSOR]["methods"].items():
        change = api_changes.table("calls").get(key, {})
        moved = change["parameters"][change["moved"]["first"]] if "moved" in change else "name"
        if moved != "name" or "result" in change or change.get("defaults", {}).get("run", "same") != "same":
            methods[name] = Function(key, 1)
    mesh = api_changes.find_function(f"paddle.distributed.ProcessMesh().{MESH_METHOD}")
    return methods | {MESH_METHOD: mesh} if mesh else methods


def _spellings(text: str, reach: Reach) -> Iterator[tuple[str, set[Function], bool]]:
    """The names under which the text may call a function that has changed, and whether as a variable."""
    words, methods = words_of(text), _distinctive_methods()
    named = methods.keys() & words if "paddle" in words else {MESH_METHOD} & words
    functions = defaultdict(set)
    for name, function in *reach.functions, *((name, methods[name]) for name in named):
        if _is_reported(function.key):
            functions[name].add(function)
    for name in functions:
        yield name, functions[name], name in reach.variables
        yield from ((alias, functions[name], True) for alias in python_search.aliases(text, name))


@cache
def _is_reported(key: str) -> bool:
    change = api_changes.table("calls").get(key, {})
    has_effect = any(change[kind]["run"] != "same" for kind in ("defaults", "renamed") if kind in change)
    return has_effect or bool(change.keys() & {"moved", "result", "dropped", "required"})


def may_find(text: str, reach: Reach) -> bool:
    """The prefilter of these rules. It counts each call's arguments."""
    spellings = list(_spellings(text, reach))
    return len(spellings) > _MAX_SEARCHES or any(
        _may_be_affected(site, name, function) and not _NOT_PADDLES.search(site.owner)
        for name, functions, is_variable in spellings
        for site in python_search.call_sites(text, name)
        if is_variable or site.owner[-1:] in "."
        for function in functions
    )


def _may_be_affected(site: CallSite, name: str, function: Function) -> bool:
    change = api_changes.table("calls")[function.key]
    if site.keywords is None or "required" in change or function.key in (VSPLIT, SHARD_TENSOR):
        return True
    # A method of tensors is mostly a function of `paddle` too, which takes the tensor as an argument.
    bound = function.bound and not (name[0].islower() and site.owner.endswith("paddle."))
    keywords = [*change.get("dropped", ())]
    if (renamed := change.get("renamed")) and renamed["run"] != "same":
        keywords += renamed["keywords"]
    if "result" in change:
        keywords.append(change["parameters"][change["result"]["first"]])
    defaults = change.get("defaults", {"run": "same"})
    if defaults["run"] != "same" and defaults["values"].keys() - site.keywords:
        return True
    first = min((change[kind]["first"] for kind in ("moved", "result") if kind in change), default=MANY)
    return site.positional + bound > first or not site.keywords.isdisjoint(keywords)
