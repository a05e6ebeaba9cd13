"""Static graphs that are built by hand. They need real static mode, and the runtime's Engine takes none."""

import ast
import re
from pathlib import Path

from legacy_migration.checker.analysis.call_graph import CallGraphBuilder, Node, called
from legacy_migration.checker.analysis.engines import ENGINES
from legacy_migration.checker.analysis.graphs import ancestors
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import keywords_of
from legacy_migration.checker.parsers.text import real_path

_EXECUTORS = "paddle.static.Executor", "paddle.fluid.Executor"
_BUILDERS = (
    *(f"paddle.{module}.data" for module in ("static", "fluid", "fluid.layers")),
    *(
        f"paddle.static.{name}"
        for name in ("append_backward", "load_inference_model", "save_inference_model")
    ),
    *(f"paddle.static.nn.{name}" for name in ("fc", "embedding", "conv2d", "batch_norm", "layer_norm")),
)
_BUILDER_WORDS = re.compile(r"Executor|static(?:\.data|\.nn| import)|fluid|append_backward|_inference_model")
_PROGRAM_ARGUMENTS = "inputs", "labels", "main_program", "startup_program"  # of `prepare`, after the specs
_RUNNING = "fit", "evaluate", "predict", "run", "dataloader", "dataloader_from_generator"


def may_build_graph(text: str) -> bool:
    return bool(_BUILDER_WORDS.search(text))


def graph_calls(code: PythonCode) -> list[ast.Call]:
    """The calls that build or run a graph. An Executor that the file does not run is passed to what does."""
    runs = code.calls(*(f"{executor}().run" for executor in _EXECUTORS))
    own_runs = [call for call in runs if "startup" not in code.written(call)[:200]]
    return [*code.calls(*_BUILDERS), *own_runs, *(() if runs else code.calls(*_EXECUTORS))]


def programs_given(code: PythonCode) -> list[ast.Call]:
    """The calls of an Engine's `prepare` that give it a program or its variables."""

    def has_program(call: ast.Call) -> bool:
        values = [*call.args[2:6], *filter(None, map(keywords_of(call).get, _PROGRAM_ARGUMENTS))]
        return any(getattr(value, "value", value) is not None for value in values)

    return list(filter(has_program, code.calls(*(f"{engine}().prepare" for engine in ENGINES))))


def program_needed_to_run(index: ProjectIndex, code: PythonCode) -> ast.Call | None:
    """A `prepare` with a program, unless the Engine also runs without it, as beside an export method."""
    if not (prepares := programs_given(code)):
        return None
    runs = code.calls(*(f"{engine}().{method}" for engine in ENGINES for method in _RUNNING))
    making = {code.scope[call] for call in code.calls(*ENGINES)}
    path, builder = real_path(code.source.path), CallGraphBuilder(index.files.finder)
    builder.add(path, code, {*prepares, *runs})
    importers: set[Path] = ancestors([path], index.import_graph) - {path}
    for importer in importers:
        if other := index.parse_file(importer).code:
            builder.add(importer, other, set())
    graph = called(builder.build())
    running = ancestors(list[Node](runs), graph)
    for call in prepares:
        if not runs or code.scope[call] in making or not running.isdisjoint(ancestors([call], graph)):
            return call
    return None
