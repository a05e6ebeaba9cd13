"""Members of 2.6's Engine that the runtime's Engine lacks."""

import ast
from collections.abc import Iterator

from legacy_migration.checker.analysis.engines import ENGINES
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import keywords_of, last_name
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent, through_auto

# All that jobs may use of the runtime's Engine. A test compares them with it.
MEMBERS = {
    *("fit", "evaluate", "predict", "prepare", "run", "dataloader", "dataloader_from_generator", "to_mode"),
    *("save", "load", "main_program", "inputs", "labels", "optimizer", "scope"),
    *("_prepare_dataloader_from_generator", "_validate_batch"),
    *("_model", "_loss", "_optimizer", "_metrics", "_strategy", "_mode"),
}
# A job that sets one of these, or a private field, expects an effect. Other fields that it sets are its own.
_OLD_FIELDS = {"concrete_program", "enable_job_schedule_profiler", "history", "program_helper"}
# These identify an Engine even where it comes from another file.
_DISTINCTIVE_MEMBERS = (
    *("serial_main_program", "serial_startup_program", "dist_context", "program_helper"),
    *(f"get_{kind}_{name}_program" for kind in ("dist", "serial") for name in ("main", "startup")),
    *("_dist_contexts", "_fwd_main_progs", "_dp_world_sizes", "_dp_ranks"),
)
_INSTANCES = {f"{engine}()" for engine in ENGINES}
_USERS_OF_GLOBAL_SCOPE = (
    *(f"paddle.{module}.global_scope" for module in ("static", "base", "base.executor")),
    *(f"paddle.static.{name}" for name in ("save", "load", "set_program_state")),
    *(f"{engine}.main_program.{name}" for engine in _INSTANCES for name in ("state_dict", "set_state_dict")),
)


def _find(code: PythonCode, project: Project) -> Iterator[Violation]:
    members = [node for node in code.of(ast.Attribute) if code.qualified_names(node.value) <= _INSTANCES]
    stored = {node.attr for node in members if isinstance(node.ctx, ast.Store)}
    known = MEMBERS | {name for name in stored - _OLD_FIELDS if not name.startswith("_")}
    for node in members:
        if node.attr not in known and not node.attr.startswith("__"):
            yield from absent(code, node, f"Engine.{node.attr} is not carried over")
    for call in code.calls(*(f"{engine}.save" for engine in _INSTANCES)):
        training = call.args[1] if call.args[1:] else keywords_of(call).get("training")
        message = "save(training=False) is not carried over"
        remedy = "Load the weights into a new model, and export that with paddle.jit.save"
        if training and not isinstance(training, ast.Constant):
            yield Violation.at_node(code, call, f"{message}, and this may be one", remedy).as_warning()
        elif isinstance(training, ast.Constant) and not training.value:
            yield Violation.at_node(code, call, message, remedy)
    yield from _on_unknown_owners(code, project)
    if code.calls(*ENGINES) and not code.calls("paddle.static.scope_guard", "paddle.base.scope_guard"):
        for call in code.calls(*_USERS_OF_GLOBAL_SCOPE):
            if "scope" not in keywords_of(call):
                message = "The runtime's Engine keeps its weights out of the global scope"
                remedy = "Use engine.scope, or engine.save and engine.load"
                yield Violation.at_node(code, call, message, remedy).as_warning()


def _on_unknown_owners(code: PythonCode, project: Project) -> Iterator[Violation]:
    for node in code.of(ast.Attribute):
        if node.attr not in _DISTINCTIVE_MEMBERS or any(code.qualified_names(node.value)):
            continue
        is_read_from_engine = isinstance(node.ctx, ast.Load) and last_name(node.value).lower().endswith(
            "engine"
        )
        # The Engine within `dist.to_static`'s model still has these members.
        if is_read_from_engine and project.engines.has_engine and not project.engines.has_to_static:
            message = f"If this is an auto.Engine, its {node.attr} is not carried over"
            yield Violation.at_node(code, node, message).as_warning()


RULES = (
    Rule(
        id="engine-internals",
        severity="error",
        summary="A member of the Engine that has no stand-in",
        reason="Its serial, startup and inference programs, its contexts and its cost model belonged to the "
        "old IR. Looking for its weights in the global scope is a warning: the runtime's Engine has a scope "
        "of its own. So is such a member of an `engine` that comes from another file",
        replacement="Use `main_program`, `inputs`, `labels` and `scope`, and `fetch` for what the "
        "model computes",
        identifiers=[
            *through_auto("Engine"),
            {"legacy_migration", "Engine"},
            *({name} for name in _DISTINCTIVE_MEMBERS),
        ],
        in_python=_find,
    ),
)
