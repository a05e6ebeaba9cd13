"""Members of 2.6's Engine that the runtime's Engine lacks."""

import ast
from collections.abc import Iterator

from legacy_migration.checker.analysis.engines import ENGINES
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.analysis.static_graphs import programs_given
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import keywords_of, last_name
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent, through_auto
from legacy_migration.checker.rules.engine import USE_A_LAYER

# All that jobs may use of the runtime's Engine. A test compares them with it.
MEMBERS = {
    *("fit", "evaluate", "predict", "prepare", "run", "dataloader", "dataloader_from_generator", "to_mode"),
    *("save", "load", "main_program", "inputs", "labels", "optimizer", "scope"),
    *("_prepare_dataloader_from_generator", "_validate_batch", "_validate_batch_size", "_dygraph_mode"),
    *("_model", "_loss", "_optimizer", "_metrics", "_strategy", "_mode"),
    *("startup_program", "serial_main_program", "serial_startup_program", "feed_vars", "fetch_vars"),
    *("enable_job_schedule_profiler", "_dp_world_sizes", "_dp_ranks", "_executor", "_place", "_cur_rank"),
    *("_nranks", "_acc_steps", "_has_prepared", "_inputs_spec", "_labels_spec", "_inputs", "_labels"),
    *("history", "get_feed_list", "_switch_mode", "_reset_metrics", "_logger"),
    *(f"get_{kind}_{name}_program" for kind in ("dist", "serial") for name in ("main", "startup")),
}
# A job that sets one of these, or a private field, expects an effect. Other fields that it sets are its own.
_OLD_FIELDS = {"concrete_program", "program_helper"}
# These identify an Engine even where it comes from another file.
_DISTINCTIVE_MEMBERS = "dist_context", "program_helper", "_dist_contexts", "_fwd_main_progs"
_INSTANCES = {f"{engine}()" for engine in ENGINES}
_MAIN_PROGRAMS = {f"{engine}.main_program" for engine in _INSTANCES}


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
    for call in programs_given(code):
        yield Violation.at_node(code, call, "The runtime's Engine takes no program", USE_A_LAYER)
    for call in code.calls("paddle.static.Executor().run"):
        program = call.args[0] if call.args else keywords_of(call).get("program")
        if program and not code.qualified_names(program).isdisjoint(_MAIN_PROGRAMS):
            message = "Another Executor would run the Engine's program without its schedule"
            yield Violation.at_node(code, call, message, "Call engine.run")
    yield from _on_unknown_owners(code, project)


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
        reason="Its inference programs, its contexts, its cost model and the programs that `prepare` took "
        "belonged to the old IR. Such a member of an `engine` that comes from another file is a warning",
        replacement="Use `main_program`, `inputs` and `labels`, and `fetch_list` for what the model computes",
        identifiers=[
            *through_auto("Engine"),
            {"legacy_migration", "Engine"},
            *({name} for name in _DISTINCTIVE_MEMBERS),
        ],
        in_python=_find,
    ),
)
