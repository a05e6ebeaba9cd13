"""paddle.enable_static() in a job with an Engine."""

import ast
from collections.abc import Iterator

from legacy_migration.checker.analysis.engines import ENGINES
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.analysis.static_mode import DISABLE, ENABLE, EnableStaticCall
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import RUNTIME
from legacy_migration.checker.parsers.text import real_path
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import in_paddle, move_to_runtime

_NAME = "enable_static"
_SURELY = "The Engine cannot be made in static graph mode"
_MAYBE = "A job with an Engine may run this, and the Engine cannot be made in static graph mode"
_IF_SO = "See that it does not run before the Engine is made, or call paddle.disable_static() in between"


def _find(code: PythonCode, project: Project) -> Iterator[Violation]:
    makes_engine = bool(code.calls(*ENGINES))
    if not code.calls(ENABLE) or not (makes_engine or project.engines.has_engine):
        return
    imported = _imported_members(code) if "__main__" in code.source.text else ()
    is_with_engine = makes_engine or not project.engines.factories.isdisjoint(imported)
    is_with_engine &= not code.calls(DISABLE)
    path, violations, moving = real_path(code.source.path), {}, set()
    for call in code.calls(ENABLE):
        usage = project.enable_static_calls.get((path, code.offset_of(call)), EnableStaticCall())
        is_top_level = code.scope[call] is code.tree
        if usage.is_sure or (is_with_engine and (is_top_level or not usage.other_need)):
            violations[call] = Violation.at_node(code, call, _SURELY)._replace(fix=usage.other_need)
        elif usage.is_called and not usage.other_need:
            violations[call] = Violation.at_node(code, call, _MAYBE).as_warning()
        elif usage.is_possible or is_with_engine or project.index.files.is_too_large:
            yield Violation.at_node(code, call, _MAYBE, _IF_SO).as_warning()
        if call in violations and not usage.other_need:
            moving.add(call)
    for call, violation in violations.items():
        yield violation._replace(fix=_move(code, call, moving, project)) if call in moving else violation


def _move(code: PythonCode, call: ast.Call, moving: set[ast.Call], project: Project) -> Fix | str | None:
    if not isinstance(call.func, ast.Name):
        return move_to_runtime(code, call.func, _NAME, project)
    bindings = code.bindings(call.func)
    uses = (node for node in code.of(ast.Name) if node.id == call.func.id)
    if len(bindings) != 1 or not all(code.call_of(node) in moving for node in uses):
        return "the file has other uses for this name"
    return move_to_runtime(code, bindings[0], _NAME, project)


def _imported_members(code: PythonCode) -> Iterator[tuple[str, str]]:
    """Each name that the file takes from a module, after the last part of that module's name."""
    for statement in code.of(ast.ImportFrom):
        yield from (((statement.module or "").rpartition(".")[2], alias.name) for alias in statement.names)
    for node in code.of(ast.Attribute):
        for binding in code.bindings(node.value)[:1] if isinstance(node.value, ast.Name) else ():
            if isinstance(binding, ast.alias):
                yield binding.name.rpartition(".")[2], node.attr


RULES = (
    Rule(
        id="static-mode",
        severity="error",
        summary="`paddle.enable_static()` in a job that makes an Engine, or in a module that the job imports "
        "or calls",
        reason="Today's programs are traced from a dynamic model. It is a warning if the call may not come "
        "before the Engine, as in a branch, a callback or a later export",
        replacement=f"Call `{RUNTIME}.{_NAME}()`, which stays in dynamic mode, and lets a script use the "
        "default programs and optimizers without `parameters` around its Engine",
        fixes="moves to it, unless the call also serves a graph that is built by hand or a script without an "
        "Engine",
        fixed_by_install=True,
        identifiers=in_paddle(ENABLE),
        in_python=_find,
    ),
)
