"""paddle.fluid."""

import ast
import re
from collections.abc import Iterator
from functools import cache, partial

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import hit_on_absent, removal_if_unused
from legacy_migration.sources import python_edits
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import is_within
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Edit

_CORE = f"{removed.FLUID}.core"
_MESSAGE = "paddle.fluid is gone"
_PADDLE = re.compile("paddle")
# After `python -c`, or on a line of its own as in a here-document.
_IN_A_COMMAND = re.compile(
    r"(?:python[\d.]* +-c +.{0,200}?|(?m:^)[ \t]*(?:import|from) +)(?P<use>\bpaddle(?:\.| import )fluid\b)"
)


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        text = parsed.source.text
        in_prose = {one.start() for span in parsed.prose for one in _PADDLE.finditer(text, *span)}
        for found in parsed.source.outside_comments(_IN_A_COMMAND):
            if found.start("use") not in in_prose:
                yield Hit(parsed.source, found.start("use"), _MESSAGE)
        return
    renamed = cache(partial(_renamed, code))
    for node, _path in code.uses(removed.FLUID):
        holder = code.parent[node] if isinstance(code.parent[node], ast.ImportFrom) else node
        fix = renamed(holder) or removal_if_unused(code, node, project)
        yield from hit_on_absent(code, node, _MESSAGE, fix=fix)


def _renamed(code: Code, node: ast.AST) -> Fix | None:
    """Only `core` is the same under its new name."""
    if isinstance(node, ast.Attribute):
        is_core, name = getattr(code.parent[node], "attr", None) == "core" and node.attr == "fluid", node.attr
    elif isinstance(node, ast.ImportFrom):
        is_core, name = all(is_within(code.imported(alias), _CORE) for alias in node.names), node.module or ""
    else:
        is_core, name = isinstance(node, ast.alias) and node.name == _CORE, _CORE
    match = re.compile(r"(?:from[\s\\]+)?\w+\.(fluid)\b").match(code.source.text, *code.span(node))
    if not is_core or not match:
        return None
    return python_edits.renaming(node, name.replace("fluid", "base", 1), Edit(*match.span(1), "base"))


RULE = Rule(
    "fluid",
    "error",
    "`paddle.fluid`",
    "It was removed in Paddle 2.6",
    "Use `paddle.static`, `paddle.nn` and `paddle.io`. Its internals are now in `paddle.base`",
    find,
    ("paddle fluid",),
    fixes="renames `paddle.fluid.core`, and removes imports that are not used",
)
