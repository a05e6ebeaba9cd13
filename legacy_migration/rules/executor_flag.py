"""The flag that chose the executor, and with it what batch_size meant."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule, Severity
from legacy_migration.project import ENGINES, OUR_ENGINE, STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE, flag_uses
from legacy_migration.sources import python_edits
from legacy_migration.sources.flags import FlagUse, Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.removal import Fix

_FLAG = removed.EXECUTOR_FLAG
# Any other package might make an Engine of its own, or start a process that does.
_HARMLESS_PACKAGES = {
    *sys.stdlib_module_names - {"subprocess", "runpy", "importlib", "pty", "asyncio", "unittest"},
    *("paddle", "legacy_migration", "paddle_ucx", "numpy", "scipy", "pandas", "sklearn", "PIL", "cv2"),
    *("tqdm", "yaml", "matplotlib", "visualdl"),
}
_PASSING_ON = ("os.system", "os.popen", "os.exec", "os.spawn", "os.posix_spawn", "paddle.distributed.launch")


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    uses = [use for use in flag_uses(parsed, project) if use.name == _FLAG]
    for use in uses:
        hit = _described(use, parsed, project)
        if use.way is Way.ENVIRONMENT and use.removal and use.value is not None:
            if removed.means_new_executor(use.value) and project.can_lose(_FLAG):
                hit = hit._replace(fix=use.removal)
            elif parsed.code and len(uses) == 1 and (fix := _carried_over(parsed.code, use, project)):
                hit = (
                    hit._replace(follows=ENGINE_RULE)
                    if parsed.code.calls(STOCK_ENGINE)
                    else hit._replace(fix=fix)
                )
        yield hit


def _described(use: FlagUse, parsed: Parsed, project: Project) -> Hit:
    def hit(message: str, remedy: str | None, severity: Severity) -> Hit:
        return Hit(use.source, use.offset, message, remedy, severity)

    if use.way is Way.MENTION:
        return hit(
            f"Paddle 3 does not read {_FLAG}, so this no longer tells which executor runs", None, "warning"
        )
    if use.way is Way.CALL and not (parsed.code and parsed.code.calls("legacy_migration.install")):
        return hit(f"Paddle has no flag {_FLAG} to set or get, and raises", None, "error")
    if use.value is not None and removed.means_new_executor(use.value):
        remedy = "It says what is now the default: delete it once nothing reads it or sets it otherwise"
        return hit(f"{_FLAG} has no effect on Paddle 3", remedy, "warning")
    choice = "its choice as new_executor" if use.value is None else "new_executor=False"
    remedy = f"Pass {choice} to each {OUR_ENGINE} that this setting reaches, and only then delete it"
    if project.has_moved:
        return hit(f"Only the runtime's Engine still reads {_FLAG}", remedy, "warning")
    return hit(f"Paddle 3 ignores {_FLAG}, which decided what batch_size means", remedy, "error")


def _carried_over(code: Code, use: FlagUse, project: Project) -> Fix | None:
    """The flag's meaning as an argument, if the setting reaches all Engines of this file and nothing else."""
    assert use.removal
    setting = next(
        (one for one in code.of(ast.Assign) if code.span(one)[0] <= use.offset < code.span(one)[1]), None
    )
    calls = code.calls(*ENGINES)
    if not setting or not calls or not _stays_in_the_file(code, project):
        return None
    after, block_end = code.span(setting)[1], code.span(python_edits.block_of(code, setting)[-1])[1]
    edits = list(use.removal.edits)
    for call in calls:
        keywords = {one.arg for one in call.keywords}
        is_reached = after <= code.span(call)[0] < block_end and code.meanings(call.func) <= set(ENGINES)
        choice = f"new_executor={removed.means_new_executor(use.value)}"
        if (
            not is_reached
            or keywords & {None, "new_executor"}
            or not (edit := python_edits.keyword_addition(code, call, choice))
        ):
            return None
        edits.append(edit)
    return use.removal._replace(edits=edits)


def _stays_in_the_file(code: Code, project: Project) -> bool:
    """Neither the script nor any file of the project that it imports may read it or pass it on."""
    if len(list(code.source.outside_comments(re.compile(_FLAG)))) > 1 or project.imports_engine_code:
        return False
    waiting: list[Code | None] = [code]
    seen_names, seen_files = set[str](), {Path(os.path.abspath(code.source.path))}
    for one in waiting:
        if not one or (names := _imported_by(one)) is None:
            return False
        for name in names - seen_names:
            if not (files := set(project.files_of(name))) and name not in _HARMLESS_PACKAGES:
                return False
            waiting += (project.parse(path).code for path in files - seen_files)
            seen_files |= files
        seen_names |= names
    return True


@cache
def _imported_by(code: Code) -> set[str] | None:
    """The first names of its imports. None if the flag may be read in it, or get out in another way."""
    if "use_new_executor" in code.source.text or code.taken & {"exec", "eval", "__import__"}:
        return None
    for node in *code.of(ast.Name), *code.of(ast.Attribute):
        meanings, user = code.meanings(node), code.parent[node]
        is_called = isinstance(user, ast.Call) and user.func is node
        if any(one.startswith(_PASSING_ON) for one in meanings) or (
            meanings & set(ENGINES) and not is_called
        ):
            return None
        # Its other variables may be used by name, but not the whole of it.
        by_name = isinstance(user, ast.Subscript) or getattr(user, "attr", "") in ("get", "pop", "setdefault")
        if "os.environ" in meanings and not by_name:
            return None
    names = {getattr(code.parent[one], "module", None) or one.name for one in code.of(ast.alias)}
    return {name.partition(".")[0] for name in names}


RULE = Rule(
    "executor-flag",
    "error",
    f"`{_FLAG}`",
    "It chose between the fleet executor and the new one, and so decided which loader `fit` used and what "
    "`batch_size` meant. Paddle 3 ignores it in silence, so a job can train on other batches than before",
    f"Give the choice to `{OUR_ENGINE}` as `new_executor`, and only then delete the flag",
    find,
    (_FLAG,),
    fixes="does so where a script sets it for its own Engines alone, and deletes a `True` that nothing needs",
)
