"""Members of 2.6's Engine that the runtime's has not."""

import ast
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import ENGINES, Project
from legacy_migration.rules.common import hit_on_absent, with_auto
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code

# All that jobs may use of the runtime's. A test holds them against it.
MEMBERS = {
    *("fit", "evaluate", "predict", "prepare", "run", "dataloader", "dataloader_from_generator", "to_mode"),
    *("save", "load", "main_program", "inputs", "labels", "optimizer", "scope"),
    *("_prepare_dataloader_from_generator", "_validate_batch"),
    *("_model", "_loss", "_optimizer", "_metrics", "_strategy", "_mode"),
}
# A job that sets one of these, or a private one, expects an effect. Others that it sets are its own.
_OLD_FIELDS = {"concrete_program", "enable_job_schedule_profiler", "history", "program_helper"}
# Names that tell an Engine even where it comes from another file.
_TELLING = (
    *("serial_main_program", "serial_startup_program", "dist_context", "program_helper"),
    *(f"get_{kind}_{name}_program" for kind in ("dist", "serial") for name in ("main", "startup")),
    *("_dist_contexts", "_fwd_main_progs", "_dp_world_sizes", "_dp_ranks"),
)
_INSTANCES = {f"{engine}()" for engine in ENGINES}
_IN_GLOBAL_SCOPE = (
    *(f"paddle.{module}.global_scope" for module in ("static", "base", "base.executor")),
    *(f"paddle.static.{name}" for name in ("save", "load", "set_program_state")),
    *(f"{one}.main_program.{name}" for one in _INSTANCES for name in ("state_dict", "set_state_dict")),
)


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    members = [
        node
        for node in code.of(ast.Attribute)
        if code.meanings(node.value) and code.meanings(node.value) <= _INSTANCES
    ]
    stored = {node.attr for node in members if isinstance(node.ctx, ast.Store)}
    known = MEMBERS | {name for name in stored - _OLD_FIELDS if not name.startswith("_")}
    for node in members:
        if node.attr not in known and not node.attr.startswith("__"):
            yield from hit_on_absent(code, node, f"Engine.{node.attr} is not carried over")
    for call in code.calls(*(f"{one}.save" for one in _INSTANCES)):
        training = [*call.args[1:], *(one.value for one in call.keywords if one.arg == "training")]
        remedy = "Load the weights into a new model, and export that with paddle.jit.save"
        hit = Hit(code.source, code.place(call), "save(training=False) is not carried over", remedy)
        if training and not isinstance(training[0], ast.Constant):
            yield hit._replace(message=f"{hit.message}, and this may be one", severity="warning")
        elif training and not getattr(training[0], "value", None):
            yield hit
    yield from _of_unknown_owners(code, project)
    if code.calls(*ENGINES) and not code.calls("paddle.static.scope_guard", "paddle.base.scope_guard"):
        for call in code.calls(*_IN_GLOBAL_SCOPE):
            if not any(one.arg == "scope" for one in call.keywords):
                message = "The runtime's Engine keeps its weights out of the global scope"
                remedy = "Use engine.scope, or engine.save and engine.load"
                yield Hit(code.source, code.place(call), message, remedy, "warning")


def _of_unknown_owners(code: Code, project: Project) -> Iterator[Hit]:
    """The Engine within `dist.to_static`'s model still has these members."""
    for node in code.of(ast.Attribute):
        if node.attr in _TELLING and isinstance(node.ctx, ast.Load) and not any(code.meanings(node.value)):
            owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
            if owner.lower().endswith("engine") and project.has_engine and not project.has_to_static:
                message = f"If this is an auto.Engine, its {node.attr} is not carried over"
                yield Hit(code.source, code.place(node), message, severity="warning")


RULE = Rule(
    "engine-internals",
    "error",
    "A member of the Engine that has no stand-in",
    "Its serial, startup and inference programs, its contexts and its cost model belonged to the old IR. "
    "Looking for its weights in the global scope is a warning: the runtime's Engine has a scope of its own. "
    "So is such a member of an `engine` that comes from another file",
    "Use `main_program`, `inputs`, `labels` and `scope`, and `fetch` for what the model computes",
    find,
    (*with_auto("Engine"), "legacy_migration Engine", *(f"ngine. ngine.{name}" for name in _TELLING)),
)
