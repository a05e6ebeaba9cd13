"""Keyword arguments that have another name now."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import hit_on_absent
from legacy_migration.sources import python_edits
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import is_within
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Edit

# By their last names, since Paddle offers each in several modules.
_RENAMED = {(path.rpartition(".")[2], old): new for path, (old, new) in removed.KEYWORDS.items()}
_OLD = {old for _, old in _RENAMED}
_METHOD = "get_dim_size"


def find(parsed: Parsed, _: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    has_own_method = any(one.name == _METHOD for one in code.of(ast.FunctionDef))
    for keyword in code.of(ast.keyword):
        call = code.parent[keyword]
        if keyword.arg not in _OLD or not isinstance(call, ast.Call):
            continue
        meanings = code.meanings(call.func)
        names = {one.rpartition(".")[2] for one in meanings if is_within(one, "paddle.distributed")}
        # A mesh mostly comes from elsewhere, and then the method's name must tell.
        if not any(meanings) and not has_own_method and getattr(call.func, "attr", None) == _METHOD:
            names = {_METHOD}
        for name in sorted(names):
            if new := _RENAMED.get((name, keyword.arg)):
                fix = _renaming(code, keyword, new) if len(meanings) == 1 and all(meanings) else None
                yield from hit_on_absent(code, keyword, f"{name} takes no {keyword.arg}", f"Write {new}", fix)


def _renaming(code: Code, keyword: ast.keyword, new: str) -> Fix:
    start = code.span(keyword)[0]
    return python_edits.renaming(keyword, new, Edit(start, start + len(keyword.arg or ""), new))


RULE = Rule(
    "renamed-keyword",
    "error",
    "A keyword argument that Paddle 3 has renamed",
    "The call raises, but `GroupShardedOptimizerStage2` ignores the old name in silence. They are "
    + ", ".join(f"`{name}({old}=)`" for name, old in _RENAMED),
    "Write the name that the finding gives",
    find,
    tuple(f"{old} {name}" for name, old in _RENAMED),
    fixes="renames it where the imports show that the call is Paddle's",
)
