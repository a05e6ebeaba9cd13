"""The flag that chose the executor, and with it what batch_size meant."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule, Severity
from legacy_migration.flag_reach import FlagReach
from legacy_migration.project import ENGINES, OUR_ENGINE, STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE, flag_uses
from legacy_migration.sources import python_edits
from legacy_migration.sources.flags import FlagUse, Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.removal import Fix

_FLAG = removed.EXECUTOR_FLAG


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
    if not setting or not calls or not project.once(FlagReach).stays_in(code):
        return None
    after, block_end = code.span(setting)[1], code.span(python_edits.block_of(code, setting)[-1])[1]
    additions = []
    for call in calls:
        keywords = {one.arg for one in call.keywords}
        is_reached = after <= code.span(call)[0] < block_end and code.meanings(call.func) <= set(ENGINES)
        choice = f"new_executor={removed.means_new_executor(use.value)}"
        if (
            not is_reached
            or keywords & {None, "new_executor"}
            or not (addition := python_edits.keyword_addition(code, call, choice))
        ):
            return None
        additions.append(addition)
    return python_edits.joined(use.removal, *additions)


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
