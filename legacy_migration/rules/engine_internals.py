"""Members of 2.6's Engine that the runtime's has not."""

import ast
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import ENGINES, with_auto
from legacy_migration.sources.parsed import Parsed

# All that jobs may use of the runtime's. A test holds them against it.
MEMBERS = {
    *("fit", "evaluate", "predict", "prepare", "run", "dataloader", "dataloader_from_generator", "to_mode"),
    *("save", "load", "main_program", "inputs", "labels", "optimizer", "scope"),
    *("_prepare_dataloader_from_generator", "_validate_batch"),
    *("_model", "_loss", "_optimizer", "_metrics", "_strategy", "_mode"),
}
_INSTANCES = {f"{engine}()" for engine in ENGINES}


def find(parsed: Parsed, _: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    members = [
        node
        for node in code.of(ast.Attribute)
        if code.meanings(node.value) and code.meanings(node.value) <= _INSTANCES
    ]
    known = MEMBERS | {node.attr for node in members if isinstance(node.ctx, ast.Store)}
    for node in members:
        if node.attr not in known and not node.attr.startswith("__") and not code.is_guarded(node):
            yield Hit(code.source, code.place(node), f"Engine.{node.attr} is not carried over")
    for call in code.calls(*(f"{one}.save" for one in _INSTANCES)):
        training = [*call.args[1:], *(one.value for one in call.keywords if one.arg == "training")]
        if training and getattr(training[0], "value", None) is False:
            remedy = "Load the weights into a new model, and export that with paddle.jit.save"
            yield Hit(code.source, code.place(call), "save(training=False) is not carried over", remedy)


RULE = Rule(
    "engine-internals",
    "error",
    "A member of the Engine that has no stand-in",
    "Its serial, startup and inference programs, its contexts and its cost model belonged to the old IR",
    "Use `main_program`, `inputs`, `labels` and `scope`, and `fetch` for what the model computes",
    find,
    (*with_auto("Engine"), "legacy_migration Engine"),
)
