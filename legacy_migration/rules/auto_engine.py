"""auto.Engine."""

import ast
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import OUR_ENGINE, STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE, move_to_runtime, with_auto
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code

_BY_HAND = {"inputs", "labels", "main_program", "startup_program"}


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    obstacle = _obstacle(code)
    for node, _path in code.uses(STOCK_ENGINE):
        fix = None if obstacle else move_to_runtime(code, node, "Engine", project)
        yield Hit(code.source, code.place(node), "auto.Engine cannot train on Paddle 3", obstacle, fix=fix)


def _obstacle(code: Code) -> str | None:
    if any(STOCK_ENGINE in code.meanings(base) for one in code.of(ast.ClassDef) for base in one.bases):
        return f"Derive from {OUR_ENGINE}, and check each member that the subclass uses or overrides"
    has_no_model = any(
        not call.args and not any(one.arg in ("model", None) for one in call.keywords)
        for call in code.calls(STOCK_ENGINE)
    )
    prepares = code.calls(f"{STOCK_ENGINE}().prepare")
    if has_no_model or any(one.arg in _BY_HAND for call in prepares for one in call.keywords):
        return f"Put the program that is built by hand into a paddle.nn.Layer, and give that to {OUR_ENGINE}"
    return None


RULE = Rule(
    ENGINE_RULE,
    "error",
    "A use of `auto.Engine`",
    "In PIR mode, the default of Paddle 3, its `fit`, `evaluate`, `dataloader`, `run` and `save` fail. "
    "A port to `dist.to_static` runs, but silently counts steps, batches and merged gradients in another way",
    f"Use `{OUR_ENGINE}`, which keeps 2.6's meaning",
    find,
    with_auto("Engine"),
    fixes="moves to it, except in a file that derives from the Engine or builds a program by hand",
    is_supplied=True,
)
