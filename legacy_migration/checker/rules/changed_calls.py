"""Calls that mean something else now: arguments have moved, and keywords and defaults have changed."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cache, lru_cache
from typing import Any

from legacy_migration import api_changes
from legacy_migration.api_changes import Function
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits, python_search
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_on_self, keywords_of, last_name
from legacy_migration.checker.parsers.python_paddle import PaddleCall, paddle_calls
from legacy_migration.checker.parsers.python_search import words_of
from legacy_migration.checker.parsers.text import Edit
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent

_TENSOR, _MESH_METHOD = "paddle.Tensor", "get_dim_size"
_VSPLIT, _SHARD_TENSOR = "paddle.vsplit", "paddle.distributed.shard_tensor"
_UNSURE = "the call may be of another function"
_PARAMETER = re.compile("(?i)weight|bias|param|^w$")


class _Call:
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
        fix = fix if self.is_sure else _UNSURE
        violation = Violation.at_node(self.code, node, message, remedy)._replace(fix=fix)
        is_certain = run in ("differs", "raises") and self.is_sure and not self.code.is_avoided(self.node)
        return violation if is_certain else violation.as_warning()


def _find_moved(code: PythonCode, _: Project) -> Iterator[Violation]:
    for call in _calls(code):
        if (moved := call.change.get("moved")) and (arguments := call.from_position(moved["first"])):
            (name, value), *_others = arguments.items()
            new = call.change["new_parameters"][call.change["parameters"].index(name) :]
            now = f"as {new[0]}" if new and new[0] != name else "only as a keyword"
            message = f"{call.name} took this argument as {name}, and now takes it {now}"
            remedy = "Write " + ", ".join(f"{name}=" for name in arguments)
            yield call.violation(value, message, remedy, _naming(call, arguments), moved["run"])


def _naming(call: _Call, arguments: dict[str, ast.expr]) -> Fix | str | None:
    renamed = call.change.get("renamed", {}).get("keywords", {})
    if lost := arguments.keys() & {*renamed, *call.change.get("dropped", ())}:
        return f"Paddle 3 has no {min(lost)}"
    if call.has_star:
        return "the positions after * are not known"
    if any(_suggests_other_meaning(call.code, name, value) for name, value in arguments.items()):
        return "the call looks as if it was written for Paddle 3"
    return python_edits.argument_naming(call.code, call.node, list(arguments))


def _suggests_other_meaning(code: PythonCode, name: str, value: ast.expr) -> bool:
    """Naming an argument of a call that was already ported would break it in silence."""
    written = code.written(value).lower()
    if name == "name":
        is_text = isinstance(value, ast.JoinedStr) or any(mark in written for mark in "'\"")
        return not (is_text or written == "none" or "name" in written)
    opposite = {"in": "out|recv", "out": r"(?<![a-z])in(?![a-z])|input|send"}.get(name.partition("_")[0])
    return bool(opposite and "_tensor" in name and re.search(opposite, written))


def _find_defaults(code: PythonCode, _: Project) -> Iterator[Violation]:
    for call in _calls(code):
        if (defaults := call.change.get("defaults")) and defaults["run"] != "same":
            values = {name: value for name, value in defaults["values"].items() if not call.passes(name)}
            if keywords := ", ".join(f"{name}={value}" for name, value in values.items()):
                message = f"{call.name} has another default for {' and '.join(values)}"
                is_open = call.has_star or None in call.keywords
                fix: Fix | str | None = "the keyword could not be shown to give the old result"
                if defaults["run"] != "not run":
                    fix = python_edits.keyword_addition(code, call.node, keywords)
                fix = "* or ** may already give it" if is_open else fix
                violation = call.violation(call.node.func, message, f"Write {keywords}", fix, defaults["run"])
                yield violation.as_warning() if is_open else violation


def _find_results(code: PythonCode, _: Project) -> Iterator[Violation]:
    for call in _calls(code):
        if not (result := call.change.get("result")):
            continue
        name, function = call.change["parameters"][result["first"]], call.node.func
        if call.key == _VSPLIT:
            if not isinstance(call.positional.get(name), ast.Constant) and call.passes(name):
                message = "vsplit took sizes as num_or_sections, and now takes indices as num_or_indices"
                yield call.violation(function, message, "Call split with axis=0", _to_split(call), "differs")
        elif call.key == _SHARD_TENSOR:
            if _may_have_cut_gradient(call):
                message = (
                    "shard_tensor stopped the gradient of a tensor that is no parameter, and now keeps it"
                )
                remedy = "If this tensor has a gradient that must stop here, pass it with .detach()"
                yield call.violation(function, message, remedy, None, "differs").as_warning()
        elif call.passes(name) and name not in call.from_position(
            call.change.get("moved", {}).get("first", 99)
        ):
            message = f"{call.name} gives another result with {name}"
            yield call.violation(
                function, message, "Compare it on both versions", None, "differs"
            ).as_warning()


def _to_split(call: _Call) -> Fix | None:
    function, end = call.node.func, call.code.span(call.node.func)[1]
    if last_name(function) != "vsplit" or call.has_star or "name" in call.positional:
        return None
    axis = python_edits.keyword_addition(call.code, call.node, "axis=0")
    renaming = python_edits.renaming(function, "split", Edit(end - len("vsplit"), end, "split"))
    return python_edits.joined(renaming, axis) if axis and isinstance(function, ast.Attribute) else None


def _may_have_cut_gradient(call: _Call) -> bool:
    given = call.keywords | call.positional
    data, stops = given.get("data"), getattr(given.get("stop_gradient"), "value", True)
    is_computed = isinstance(data, ast.Call | ast.BinOp) and not any(call.code.qualified_names(data))
    is_activation = is_computed or _is_in_forward(call)
    is_plain = data is None or _PARAMETER.search(last_name(data)) or "detach" in call.code.written(data)
    return stops is not False and is_activation and not is_plain


def _is_in_forward(call: _Call) -> bool:
    return any(getattr(outer, "name", "") == "forward" for outer in call.code.ancestors(call.node))


def _find_keywords(code: PythonCode, _: Project) -> Iterator[Violation]:
    for call in _calls(code):
        renamed = call.change.get("renamed", {"run": "same"})
        new_names = {} if renamed["run"] == "same" or call.key == _VSPLIT else renamed["keywords"]
        for keyword in call.node.keywords:
            message = f"{call.name} takes no {keyword.arg}"
            if new := new_names.get(keyword.arg):
                edit = Edit(start := code.span(keyword)[0], start + len(keyword.arg or ""), new)
                fix = python_edits.renaming(keyword, new, edit) if call.is_sure else None
                yield from absent(code, keyword, message, f"Write {new}", fix)
            elif keyword.arg in call.change.get("dropped", ()):
                is_first = keyword.arg == call.change["parameters"][0] and "moved" not in call.change
                yield from absent(
                    code, keyword, message, "Pass it by position" if is_first else "Leave it out"
                )
        if (required := call.change.get("required")) and not call.has_star and None not in call.keywords:
            yield from absent(code, call.node.func, f"{call.name} now needs {', '.join(required)}", "Pass it")


@lru_cache(1)  # four rules ask, one file after the other
def _calls(code: PythonCode) -> list[_Call]:
    names = _spellings(code.source.text, words_of(code.source.text)).keys()
    found = [*paddle_calls(code, names), *_on_unknown_objects(code, names)] if names else []
    calls = (_Call(code, call) for call in found)
    return [call for call in calls if "parameters" in call.change and not call.is_for_paddle_3]


def _on_unknown_objects(code: PythonCode, names: Set[str]) -> Iterator[PaddleCall]:
    """Tensors and meshes mostly come from elsewhere, and then only the method's name is known."""
    methods = _distinctive_methods().keys() & names
    methods -= {
        function.name for function in code.of(ast.FunctionDef) if code.scope[function] is not code.tree
    }
    has_torch = bool(methods) and any(
        code.import_of(alias).module[:5] == "torch" for alias in code.of(ast.alias)
    )
    for call in code.of(ast.Call) if methods else ():
        if not isinstance(method := call.func, ast.Attribute) or method.attr not in methods:
            continue
        paths = code.qualified_names(method)
        if (
            any(map(api_changes.find_function, paths))
            or is_on_self(method)
            or _is_imported(code, method.value)
        ):
            continue
        if method.attr == _MESH_METHOD or code.imports_paddle:
            # Only PyTorch has in-place methods too, and NumPy has many of the others.
            is_sure = not has_torch and (method.attr.endswith("_") or all("()" in path for path in paths))
            yield PaddleCall(call, method.attr, _distinctive_methods()[method.attr], is_sure)


def _is_imported(code: PythonCode, node: ast.expr) -> bool:
    """Whether it is a module or the like, as `np` and `torch.nn.init` are."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and any(isinstance(item, ast.alias) for item in code.bindings(node))


@cache
def _distinctive_methods() -> dict[str, Function]:
    """A method whose only change is the position of `name` is left out: `array.round(2)` is NumPy's."""
    methods = {}
    for name, key in api_changes.table("names")[_TENSOR]["methods"].items():
        change = api_changes.table("calls").get(key, {})
        moved = change["parameters"][change["moved"]["first"]] if "moved" in change else "name"
        if moved != "name" or "result" in change or change.get("defaults", {}).get("run", "same") != "same":
            methods[name] = Function(key, 1)
    mesh = api_changes.find_function(f"paddle.distributed.ProcessMesh().{_MESH_METHOD}")
    return methods | {_MESH_METHOD: mesh} if mesh else methods


@lru_cache(1)  # for the prefilter, and then for the rules
def _spellings(text: str, words: frozenset[str]) -> dict[str, set[Function]]:
    """The names under which the text may call a function that has changed."""
    if "paddle" not in words and _MESH_METHOD not in words:
        return {}
    functions = set(api_changes.within_reach(words).functions)
    functions.update((name, function) for name, function in _distinctive_methods().items() if name in words)
    names, spelled = defaultdict(set), cache(python_search.spellings)
    for name, function in functions:
        if "parameters" in api_changes.table("calls").get(function.key, ()):
            for spelling in spelled(text, name):
                names[spelling].add(function)
    return names


def may_find(text: str, words: frozenset[str]) -> bool:
    """The prefilter of these rules. It counts each call's arguments."""
    return any(_may_be_affected(text, words, *item) for item in _spellings(text, words).items())


def _may_be_affected(text: str, words: Set[str], name: str, functions: Iterable[Function]) -> bool:
    sites = [site for site in python_search.call_sites(text, name) if not site.owner.endswith("np.random.")]
    for key, bound in functions if sites else ():
        change = api_changes.table("calls")[key]
        keywords = [*change.get("dropped", ())]
        if (renamed := change.get("renamed")) and renamed["run"] != "same":
            keywords += renamed["keywords"]
        if "result" in change:
            keywords.append(change["parameters"][change["result"]["first"]])
        is_any_call = "required" in change or change.get("defaults", {}).get("run", "same") != "same"
        if is_any_call or key in (_VSPLIT, _SHARD_TENSOR) or not words.isdisjoint(keywords):
            return True
        first = min((change[kind]["first"] for kind in ("moved", "result") if kind in change), default=99)
        # A method of tensors is mostly a function of `paddle` too, which takes the tensor as an argument.
        is_method = bound and name[0].islower()
        if any(
            site.positional + (bound and not (is_method and site.owner.endswith("paddle."))) > first
            for site in sites
        ):
            return True
    return False


_FILES = [{"paddle"}, {_MESH_METHOD}]
RULES = (
    Rule(
        id="renamed-keyword",
        severity="error",
        summary="A keyword argument that Paddle 3 has renamed or removed, or an argument that it now requires",
        reason="The call raises, but one with `**kwargs`, such as `GroupShardedOptimizerStage2`, ignores the "
        "old name in silence",
        replacement="Write the name that the finding gives",
        fixes="renames it where the imports show that the call is Paddle's",
        identifiers=_FILES,
        in_python=_find_keywords,
    ),
    Rule(
        id="moved-argument",
        severity="error",
        summary="A positional argument whose position means something else on Paddle 3",
        reason="`Dropout(0.5, 1)` gave the axis, and now asks for dropout in place. `alltoall` has swapped its "
        "input and its output. `Conv2D` takes only seven arguments by position. It is a warning if "
        "[the comparison](api-changes.md) could not run the call, or saw no difference",
        replacement="Write the keyword, which is right on both versions",
        fixes="writes it, unless the call looks as if it was written for Paddle 3",
        identifiers=_FILES,
        in_python=_find_moved,
    ),
    Rule(
        id="changed-default",
        severity="error",
        summary="A call leaves out an argument whose default has changed",
        reason="`uniform` and `Tensor.uniform_` now start at 0, not at -1. It is a warning if the comparison "
        "could not run the call, or if `*` or `**` may give the argument",
        replacement="Write the old default, which is right on both versions",
        fixes="writes it",
        identifiers=_FILES,
        in_python=_find_defaults,
    ),
    Rule(
        id="changed-result",
        severity="error",
        summary="A call gives another result for the same arguments",
        reason="`vsplit` took a list for sizes, and now takes it for indices. Others are warnings: "
        "`dist.shard_tensor` no longer stops the gradient of what a model computes",
        replacement="Follow the finding's remedy, which depends on the function",
        fixes="turns `vsplit` into `split`",
        identifiers=_FILES,
        in_python=_find_results,
    ),
)
