"""What `fix` moves to the runtime: the Engine, its annotations and its generator dataloader."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.checker.analysis.engines import ENGINES, PADDLE_ENGINE, RUNTIME_ENGINE, TO_STATIC
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.analysis.static_graphs import graph_calls, program_needed_to_run
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import AUTO, RUNTIME, keywords_of
from legacy_migration.checker.parsers.text import real_path
from legacy_migration.checker.rules.base import ENGINE_RULE, Rule, Violation
from legacy_migration.checker.rules.common import absent, move_to_runtime, removal_if_unused, through_auto

USE_A_LAYER = (
    f"Put the program that is built by hand into a paddle.nn.Layer, and give that to {RUNTIME_ENGINE}"
)
_ANNOTATIONS = {f"{AUTO}.{name}": name for name in ("shard_tensor", "shard_op", "fetch")}
_WITHOUT_ENGINE = (
    f"Under an Engine, use the one in {RUNTIME}. Under dist.to_static, use dist.shard_tensor and dist.reshard"
)
_LOADER_METHODS = ("dataloader_from_generator", "_prepare_dataloader_from_generator")
_LOADER_FIELDS = ("_inner_dataloader", "_steps", "_cur_step")
_LOADER = "DistributedDataLoaderFromGenerator"
_FROM_GENERATOR = [f"paddle.base.{module}.DataLoader.from_generator" for module in ("io", "reader")]
_USE_DATASET = "Write a paddle.io.IterableDataset, and feed the batches of a paddle.io.DataLoader"


def _find_engines(code: PythonCode, project: Project) -> Iterator[Violation]:
    engines = [node for node, _ in code.uses(PADDLE_ENGINE)]
    remedy, cause = _manual_work(code, project) if engines else (None, None)
    for node in engines:
        fix = cause or move_to_runtime(code, node, "Engine", project)
        yield Violation.at_node(code, node, "auto.Engine cannot train on Paddle 3", remedy)._replace(fix=fix)


def _manual_work(code: PythonCode, project: Project) -> tuple[str | None, str | None]:
    """What a person must do and why, if the file's Engines cannot simply be moved."""
    for base in (base for definition in code.of(ast.ClassDef) for base in definition.bases):
        if PADDLE_ENGINE in code.qualified_names(base):
            remedy = (
                f"Derive from {RUNTIME_ENGINE}, and check each member that the subclass uses or overrides"
            )
            return remedy, f"{code.source.describe(code.offset_of(base))} derives from the Engine"
    calls = code.calls(PADDLE_ENGINE)
    empty = (call for call in calls if not call.args and not keywords_of(call).keys() & {"model", None})
    if call := next(empty, None):
        return USE_A_LAYER, f"the Engine at {code.source.describe(code.offset_of(call))} has no model"
    if call := program_needed_to_run(project.index, code):
        location = code.source.describe(code.offset_of(call))
        return USE_A_LAYER, f"{location} gives the Engine a program that is built by hand"
    return None, None


def _find_annotations(code: PythonCode, project: Project) -> Iterator[Violation]:
    uses = list(code.uses(*_ANNOTATIONS))
    is_with_engine, cause = _is_only_with_engine(code, project) if uses else (False, None)
    for node, path in uses:
        violation = Violation.at_node(code, node, f"auto.{_ANNOTATIONS[path]} does not work in PIR mode")
        if is_with_engine:
            yield violation._replace(fix=move_to_runtime(code, node, _ANNOTATIONS[path], project))
        else:
            yield violation._replace(remedy=_WITHOUT_ENGINE, fix=cause)


def _is_only_with_engine(code: PythonCode, project: Project) -> tuple[bool, str | None]:
    """With the reason if not. The runtime's annotations do nothing without its Engine."""
    if any(code.uses(*TO_STATIC)):
        return False, "the file uses dist.to_static"
    if any(code.uses(*ENGINES)):
        return True, None
    if not project.engines.files:
        return False, None
    path = real_path(code.source.path)
    if user := project.jobs.to_static_user(path):
        return False, f"dist.to_static in {user} may run it"
    if path not in project.jobs.files and graph_calls(code):
        return False, "the file builds a graph by hand"
    return True, None


def _find_generator_loaders(code: PythonCode, project: Project) -> Iterator[Violation]:
    for member in _loader_members(code, project):
        name = member.attr
        what = f"Engine.{name}" if name in _LOADER_METHODS else f"The generator loader with its {name}"
        for violation in absent(code, member, f"{what} is gone"):
            yield violation._replace(offset=code.span(member)[1] - len(name), fixed_with=ENGINE_RULE)
    for node, _ in code.uses(f"{AUTO}.static.dist_loader.{_LOADER}", f"{AUTO}.dist_loader.{_LOADER}"):
        remedy = f"Call dataloader_from_generator on {RUNTIME_ENGINE}"
        fix = removal_if_unused(code, node, project)
        yield from absent(code, node, f"{_LOADER} fails in PIR mode", remedy, fix)
    for node, path in code.uses(removed.FROM_GENERATOR):
        yield from absent(code, node, f"{path} is gone", _USE_DATASET)
    for call in code.calls(*_FROM_GENERATOR):
        if getattr(keywords_of(call).get("iterable"), "value", None) is False:
            message = "from_generator(iterable=False) fails in PIR mode"
            yield Violation.at_node(code, call, message, _USE_DATASET)


def _loader_members(code: PythonCode, project: Project) -> Iterator[ast.Attribute]:
    """Where the owner is not known, the member's name must be distinctive, and `_steps` alone is not."""
    members = [node for node in code.of(ast.Attribute) if node.attr in (*_LOADER_METHODS, *_LOADER_FIELDS)]
    defined_here = {function.name for function in code.of(ast.FunctionDef)}
    defined_here |= {node.attr for node in members if isinstance(node.ctx, ast.Store)}
    makes_loader = any(node.attr in _LOADER_METHODS and node.attr not in defined_here for node in members)
    for node in members:
        owners, is_method = code.qualified_names(node.value), node.attr in _LOADER_METHODS
        if any(owner.startswith(PADDLE_ENGINE) for owner in owners):
            if is_method or any(owner.endswith("_from_generator()") for owner in owners):
                yield node
        elif not any(owners) and node.attr not in defined_here:
            is_distinctive = is_method or (node.attr == "_inner_dataloader" and code.imports_paddle)
            is_on_loader = makes_loader and "loader" in code.written(node.value)[-40:].lower()
            if (is_distinctive or is_on_loader) and not project.jobs.is_migrated(real_path(code.source.path)):
                yield node


RULES = (
    Rule(
        id=ENGINE_RULE,
        severity="error",
        summary="A use of `auto.Engine`",
        reason="In PIR mode, the default of Paddle 3, its `fit`, `evaluate`, `dataloader`, `run` and `save` "
        "fail. A port to `dist.to_static` runs, but silently counts steps, batches and merged gradients in "
        "another way",
        replacement=f"Use `{RUNTIME_ENGINE}`, which keeps 2.6's meaning",
        fixes="moves to it, with the rest of its job, unless the file derives from the Engine or needs a "
        "program that is built by hand",
        fixed_by_install=True,
        identifiers=through_auto("Engine"),
        in_python=_find_engines,
    ),
    Rule(
        id="auto-annotation",
        severity="error",
        summary="A use of `auto.shard_tensor`, `auto.shard_op` or `auto.fetch`",
        reason="They mark the variables of 2.6's programs, and PIR has none",
        replacement=f"Use those of `{RUNTIME}`, with its Engine",
        fixes="moves to them with their job's Engine, unless `dist.to_static` may run them too",
        fixed_by_install=True,
        identifiers=[{"shard_op"}, *through_auto("shard_tensor"), *through_auto("fetch")],
        in_python=_find_annotations,
    ),
    Rule(
        id="generator-dataloader",
        severity="error",
        summary="The generator dataloader, or one of its private attributes",
        reason="Paddle 3 has removed `dataloader_from_generator`, and with it `_inner_dataloader` and "
        "`_steps`. `dataloader` differs from it in what `batch_size` means, in each rank's samples and at "
        "the data's end",
        replacement=f"Make the Engine a `{RUNTIME_ENGINE}`, which has them",
        fixes="cures it by moving the Engine",
        fixed_by_install=True,
        identifiers=[{name} for name in (*_LOADER_METHODS, "from_generator", "_inner_dataloader", _LOADER)],
        in_python=_find_generator_loaders,
    ),
)
