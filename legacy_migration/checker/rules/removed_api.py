"""Modules, names and keywords that Paddle has removed or renamed."""

import ast
import re
from collections.abc import Iterator
from functools import cache, partial

from legacy_migration import removed
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_within
from legacy_migration.checker.parsers.text import Edit
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent, in_paddle, removal_if_unused

_FLUID_CORE, _NO_FLUID = f"{removed.FLUID}.core", "paddle.fluid is gone"
_PADDLE = re.compile("paddle")
# After `python -c`, or on a line of its own as in a here-document.
_FLUID_IN_COMMAND = re.compile(
    r"(?:python[\d.]* +-c +.{0,200}?|(?m:^)[ \t]*(?:import|from) +)(?P<use>\bpaddle(?:\.| import )fluid\b)"
)
# By the last part of their names, since Paddle offers each in several modules.
_NEW_KEYWORDS = {(path.rpartition(".")[2], old): new for path, (old, new) in removed.KEYWORDS.items()}
_OLD_KEYWORDS = {old for _, old in _NEW_KEYWORDS}
_MESH_METHOD = "get_dim_size"
_WITH_ALIASES = {"base", "core", "auto_parallel"}  # a file can reach these under other names


def _find_execution_strategy(code: PythonCode, project: Project) -> Iterator[Violation]:
    for node, path in code.uses(*removed.EXECUTION_STRATEGY, "paddle.fluid.ExecutionStrategy"):
        fix = removal_if_unused(code, node, project)
        yield from absent(code, node, f"{path.replace('()', '')} is gone", fix=fix)


def _find_fluid(code: PythonCode, project: Project) -> Iterator[Violation]:
    rename = cache(partial(_rename_fluid_core, code))
    for node, _ in code.uses(removed.FLUID):
        renamed = code.parent[node] if isinstance(code.parent[node], ast.ImportFrom) else node
        fix = rename(renamed) or removal_if_unused(code, node, project)
        yield from absent(code, node, _NO_FLUID, fix=fix)


def _find_fluid_in_commands(parsed: ParsedFile, _: Project) -> Iterator[Violation]:
    source = parsed.source
    in_prose = {match.start() for span in parsed.prose for match in _PADDLE.finditer(source.text, *span)}
    for match in () if parsed.code else source.outside_comments(_FLUID_IN_COMMAND):
        if match.start("use") not in in_prose:
            yield Violation(source, match.start("use"), _NO_FLUID)


def _rename_fluid_core(code: PythonCode, node: ast.AST) -> Fix | None:
    """Only `core` is the same in `paddle.base`."""
    if isinstance(node, ast.Attribute):
        is_core, name = getattr(code.parent[node], "attr", None) == "core" and node.attr == "fluid", node.attr
    elif isinstance(node, ast.ImportFrom):
        is_core = all(is_within(code.imported(alias), _FLUID_CORE) for alias in node.names)
        name = node.module or ""
    else:
        is_core, name = isinstance(node, ast.alias) and node.name == _FLUID_CORE, _FLUID_CORE
    match = re.compile(r"(?:from[\s\\]+)?\w+\.(fluid)\b").match(code.source.text, *code.span(node))
    if not is_core or not match:
        return None
    return python_edits.renaming(node, name.replace("fluid", "base", 1), Edit(*match.span(1), "base"))


def _find_other_names(code: PythonCode, project: Project) -> Iterator[Violation]:
    for node, path in code.uses(*removed.OTHER_NAMES):
        successor = removed.OTHER_NAMES[path]
        remedy = f"Use {successor}" if successor else "It has no successor: remove what needs it"
        yield from absent(code, node, f"{path} is gone", remedy, removal_if_unused(code, node, project))


def _find_keywords(code: PythonCode, _: Project) -> Iterator[Violation]:
    defines_method = any(function.name == _MESH_METHOD for function in code.of(ast.FunctionDef))
    for keyword in code.of(ast.keyword):
        call, old = code.parent[keyword], keyword.arg
        if old not in _OLD_KEYWORDS or not isinstance(call, ast.Call):
            continue
        paths = code.qualified_names(call.func)
        names = {path.rpartition(".")[2] for path in paths if is_within(path, "paddle.distributed")}
        # A mesh mostly comes from another file, and then only the method's name is known.
        if not any(paths) and not defines_method and getattr(call.func, "attr", None) == _MESH_METHOD:
            names = {_MESH_METHOD}
        for name in sorted(names):
            if new := _NEW_KEYWORDS.get((name, old)):
                edit = Edit(start := code.span(keyword)[0], start + len(old), new)
                fix = python_edits.renaming(keyword, new, edit) if len(paths) == 1 and all(paths) else None
                yield from absent(code, keyword, f"{name} takes no {old}", f"Write {new}", fix)


RULES = (
    Rule(
        id="execution-strategy",
        severity="error",
        summary="`ExecutionStrategy`, or another setting of the ParallelExecutor",
        reason="Paddle 3 has removed that executor, with `DistributedStrategy.execution_strategy` and some "
        "fields of `BuildStrategy`",
        replacement="Delete it and the lines that set its fields. To run in order, set "
        "`FLAGS_new_executor_sequential_run`",
        fixes="removes imports that are not used",
        identifiers=in_paddle(*removed.EXECUTION_STRATEGY),
        in_python=_find_execution_strategy,
    ),
    Rule(
        id="fluid",
        severity="error",
        summary="`paddle.fluid`",
        reason="It was removed in Paddle 2.6",
        replacement="Use `paddle.static`, `paddle.nn` and `paddle.io`. Its internals are now in "
        "`paddle.base`",
        fixes="renames `paddle.fluid.core`, and removes imports that are not used",
        identifiers=in_paddle(removed.FLUID),
        in_python=_find_fluid,
        in_file=_find_fluid_in_commands,
    ),
    Rule(
        id="removed-name",
        severity="error",
        summary="Another name that Paddle 3 has removed",
        reason="These internals are gone, among others: "
        + ", ".join(f"`{path}`" for path in removed.OTHER_NAMES),
        replacement="Use the successor that the finding names",
        fixes="removes imports that are not used",
        identifiers=[set(path.split(".")) - _WITH_ALIASES for path in removed.OTHER_NAMES],
        in_python=_find_other_names,
    ),
    Rule(
        id="renamed-keyword",
        severity="error",
        summary="A keyword argument that Paddle 3 has renamed",
        reason="The call raises, but `GroupShardedOptimizerStage2` ignores the old name in silence. They are "
        + ", ".join(f"`{name}({old}=)`" for name, old in _NEW_KEYWORDS),
        replacement="Write the name that the finding gives",
        fixes="renames it where the imports show that the call is Paddle's",
        identifiers=[{name, old} for name, old in _NEW_KEYWORDS],
        in_python=_find_keywords,
    ),
)
