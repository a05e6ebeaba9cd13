"""Calls that mean something else now: arguments have moved, and keywords and defaults have changed."""

import ast
import re
from collections.abc import Iterator

from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import last_name
from legacy_migration.checker.parsers.text import Edit
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.call_matching import (
    MESH_METHOD,
    SHARD_TENSOR,
    VSPLIT,
    ChangedCall,
    changed_calls,
)
from legacy_migration.checker.rules.common import absent

_PORTED = "the call looks as if it was written for Paddle 3"
_PARAMETER = re.compile("(?i)weight|bias|param|^w$")


def _find_moved(code: PythonCode, _: Project) -> Iterator[Violation]:
    for call in changed_calls(code):
        if (moved := call.change.get("moved")) and (arguments := call.from_position(moved["first"])):
            (name, value), *_others = arguments.items()
            new = call.change["new_parameters"][call.change["parameters"].index(name) :]
            now = f"as {new[0]}" if new and new[0] != name else "only as a keyword"
            message = f"{call.name} took this argument as {name}, and now takes it {now}"
            remedy = "Write " + ", ".join(f"{name}=" for name in arguments)
            violation = call.violation(value, message, remedy, _naming(call, arguments), moved["run"])
            yield violation.as_warning() if violation.fix == _PORTED else violation


def _naming(call: ChangedCall, arguments: dict[str, ast.expr]) -> Fix | str | None:
    renamed = call.change.get("renamed", {}).get("keywords", {})
    if lost := arguments.keys() & {*renamed, *call.change.get("dropped", ())}:
        return f"Paddle 3 has no {min(lost)}"
    if call.has_star:
        return "the positions after * are not known"
    if any(_suggests_other_meaning(call.code, name, value) for name, value in arguments.items()):
        return _PORTED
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
    for call in changed_calls(code):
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
    for call in changed_calls(code):
        if not (result := call.change.get("result")):
            continue
        name, function = call.change["parameters"][result["first"]], call.node.func
        if call.key == VSPLIT:
            if not isinstance(call.positional.get(name), ast.Constant) and call.passes(name):
                message = "vsplit took sizes as num_or_sections, and now takes indices as num_or_indices"
                yield call.violation(function, message, "Call split with axis=0", _to_split(call), "differs")
        elif call.key == SHARD_TENSOR:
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


def _to_split(call: ChangedCall) -> Fix | None:
    function, end = call.node.func, call.code.span(call.node.func)[1]
    if last_name(function) != "vsplit" or call.has_star or "name" in call.positional:
        return None
    axis = python_edits.keyword_addition(call.code, call.node, "axis=0")
    renaming = python_edits.renaming(function, "split", Edit(end - len("vsplit"), end, "split"))
    return python_edits.joined(renaming, axis) if axis and isinstance(function, ast.Attribute) else None


def _may_have_cut_gradient(call: ChangedCall) -> bool:
    given = call.keywords | call.positional
    data, stops = given.get("data"), getattr(given.get("stop_gradient"), "value", True)
    is_computed = isinstance(data, ast.Call | ast.BinOp) and not any(call.code.qualified_names(data))
    is_activation = is_computed or _is_in_forward(call)
    is_plain = data is None or _PARAMETER.search(last_name(data)) or "detach" in call.code.written(data)
    return stops is not False and is_activation and not is_plain


def _is_in_forward(call: ChangedCall) -> bool:
    return any(getattr(outer, "name", "") == "forward" for outer in call.code.ancestors(call.node))


def _find_keywords(code: PythonCode, _: Project) -> Iterator[Violation]:
    for call in changed_calls(code):
        renamed = call.change.get("renamed", {"run": "same"})
        new_names = {} if renamed["run"] == "same" else renamed["keywords"]
        for keyword in call.node.keywords if call.key != VSPLIT else ():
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


_FILES = [{"paddle"}, {MESH_METHOD}]
RULES = (
    Rule(
        id="renamed-keyword",
        severity="error",
        summary="A keyword that Paddle 3 has renamed or removed, or an argument that it now requires",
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
        reason="`Dropout(0.5, 1)` gave the axis, and now asks for dropout in place. `alltoall` has swapped "
        "its input and its output. `Conv2D` takes only seven arguments by position. It is a warning if "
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
