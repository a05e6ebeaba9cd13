"""Calls that built or ran a static program on 2.6, and fail or differ in PIR mode."""

import ast
import re
from collections.abc import Callable, Iterator

from legacy_migration import api_changes
from legacy_migration.api_changes import Reach
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_within, keywords_of, last_name, text_of
from legacy_migration.checker.parsers.python_paddle import PaddleCall, knows_pir, paddle_calls, scope_mentions
from legacy_migration.checker.parsers.python_reach import reach_by_words
from legacy_migration.checker.parsers.python_search import words_of
from legacy_migration.checker.rules.base import Rule, Violation

_PROGRAM, _EXECUTOR = "paddle.static.Program()", "paddle.static.Executor()"
# Programs and executors mostly come from elsewhere. These methods tell them, some only with a keyword.
_DISTINCTIVE = {
    "global_block": (_PROGRAM, None),
    "list_vars": (_PROGRAM, None),
    "clone": (_PROGRAM, "for_test"),
    "run": (_EXECUTOR, "fetch_list"),
    "train_from_dataset": (_EXECUTOR, None),
    "infer_from_dataset": (_EXECUTOR, None),
}
_DYNAMIC_BRANCH = re.compile("dynamic_mode|dygraph_mode|non_static_mode")
_SIGNS_OF_STATIC_MODE = "enable_static", "Executor", "program_guard"
_MAX_VALUES = 4

_LAYERS = {
    **{f"conv{rank}d": f"Conv{rank}D" for rank in (2, 3)},
    **{f"conv{rank}d_transpose": f"Conv{rank}DTranspose" for rank in (2, 3)},
    **{"batch_norm": "BatchNorm", "group_norm": "GroupNorm", "layer_norm": "LayerNorm", "prelu": "PReLU"},
    **{"instance_norm": "InstanceNorm2D", "embedding": "Embedding", "bilinear_tensor_product": "Bilinear"},
}
_IN_ANOTHER_ORDER = "append_backward", "all_parameters"  # which matters only to some code
_SAME_IN_STATIC = ("default_main_program", "default_startup_program", "program_guard", "Program")
# By the function's name. A test runs each.
REMEDIES = {
    **{name: f"Use paddle.nn.{layer}" for name, layer in _LAYERS.items()},
    **{name: f"Use paddle.static.{name}" for name in _SAME_IN_STATIC},
    **dict.fromkeys(_IN_ANOTHER_ORDER, "Go by the parameters' names: their order is another"),
    "auc": "Fetch the predictions, and give them to a paddle.metric.Auc",
    "CompiledProgram": "Give the program itself to Executor.run",
    "create_global_var": "Use paddle.static.create_parameter, and set its stop_gradient",
    "run": "Fetch the value itself",
    "list_vars": "Read the name only of a variable that is persistable",
    "global_block": "Use op.name(), which gives such names as pd_op.matmul",
    "set_state_dict": "Pass paddle.static.global_scope() as its second argument",
    "save_persistables": "Use paddle.static.save",
}


def _values(code: PythonCode, node: ast.expr) -> list[ast.expr]:
    """The expression, and for a variable the first values that it is given."""
    bindings = code.bindings(node)[:_MAX_VALUES] if isinstance(node, ast.Name) else []
    return [node, *filter(None, map(code.assigned, bindings))]


def _is_unpacked(code: PythonCode, call: ast.Call) -> bool:
    targets = getattr(code.parent[call], "targets", [])
    return any(
        isinstance(item, ast.Tuple | ast.List) for target in targets for item in getattr(target, "elts", ())
    )


def _fetches_name(code: PythonCode, call: ast.Call) -> bool:
    fetched = [*filter(None, [keywords_of(call).get("fetch_list")]), *call.args[2:3]]
    lists = [value for node in fetched for value in _values(code, node)]
    items = (item for value in lists for item in getattr(value, "elts", [getattr(value, "elt", value)]))
    return any(text_of(item) or getattr(item, "attr", None) == "name" for item in items)


def _reads_of_items(code: PythonCode, iterable: ast.AST, attribute: str) -> bool:
    """Whether a loop over it reads this attribute, and does not ask first whether the item is persistable."""
    loop = code.parent[iterable]
    if not isinstance(loop, ast.For | ast.comprehension):
        return False
    body = ast.walk(loop if isinstance(loop, ast.For) else code.parent[loop])
    nodes = [node for node in body if isinstance(node, ast.Attribute | ast.Name)]
    reads = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr == attribute)
    is_filtered = any(re.search("persistable|is_parameter", last_name(node)) for node in nodes)
    return not is_filtered and any(last_name(node.value) == last_name(loop.target) for node in reads)


def _reads_op_types(code: PythonCode, call: ast.Call) -> bool:
    return last_name(code.parent[call]) == "ops" and _reads_of_items(code, code.parent[call], "type")


# The conditions of the probes in the table, and how to tell each from a call.
CONDITIONS: dict[str, Callable[[PythonCode, ast.Call], bool]] = {
    "with its states unpacked": _is_unpacked,
    "with for_test": lambda _, call: bool(call.args or call.keywords),
    "with a name in fetch_list": _fetches_name,
    "without a scope": lambda _, call: len(call.args) + len(call.keywords) == 1,
    "if the names of its variables are read": lambda code, call: _reads_of_items(code, call, "name"),
    "if the types of its ops are read": _reads_op_types,
    "": lambda *_: True,
}


def _find(code: PythonCode, _: Project) -> Iterator[Violation]:
    text = code.source.text
    if not may_find(text, reach_by_words(text)) or not code.imports_paddle:
        return
    for call, path, function, is_sure in *paddle_calls(code), *_on_unknown_objects(code):
        results = api_changes.table("static").get(function.key, {})
        failing = (when for when in CONDITIONS if results.get(when, "same") != "same")
        when = next((when for when in failing if CONDITIONS[when](code, call)), None)
        if when is None or knows_pir(code, call):
            continue
        path = path.removesuffix("().__init__").removesuffix(".__init__")
        effect = "fails" if results[when] == "raises" else "gives another result"
        message = f"{path} {effect} in PIR mode {when}".rstrip()
        name = path.rpartition(".")[2]
        violation = Violation.at_node(code, call.func, message, REMEDIES.get(name))
        may_be_avoided = code.is_avoided(call) or scope_mentions(code)(call, _DYNAMIC_BRANCH)
        # In dynamic mode the old default program only serves as a place for an optimizer's state.
        may_be_avoided |= name in _SAME_IN_STATIC and words_of(text).isdisjoint(_SIGNS_OF_STATIC_MODE)
        is_error = is_sure and not may_be_avoided and name not in _IN_ANOTHER_ORDER
        yield violation if is_error else violation.as_warning()
    for node in code.of(ast.Attribute) if "global_block" in code.source.text else ():
        is_gone = api_changes.find_removal(f"{_PROGRAM}.global_block().{node.attr}")
        if is_gone and _is_unknown_block(code, node.value) and not knows_pir(code, node):
            message = f"A program's block has no {node.attr} in PIR mode"
            yield Violation.at_node(code, node, message).as_warning()


def _on_unknown_objects(code: PythonCode) -> Iterator[PaddleCall]:
    for call in code.of(ast.Call):
        if isinstance(method := call.func, ast.Attribute) and method.attr in _DISTINCTIVE:
            owner, keyword = _DISTINCTIVE[method.attr]
            if _is_unknown(code, method) and (not keyword or keyword in keywords_of(call)):
                function = api_changes.find_function(path := f"{owner}.{method.attr}")
                yield from [PaddleCall(call, path, function, False)] if function else ()


def _is_unknown(code: PythonCode, method: ast.Attribute) -> bool:
    """The runtime's Engine has some of these methods too, with their old meaning."""
    paths = code.qualified_names(method)
    is_known = any(
        api_changes.find_function(path) or (path and not is_within(path, "paddle")) for path in paths
    )
    return not is_known and "engine" not in code.written(method.value)[-60:].lower()


def _is_unknown_block(code: PythonCode, node: ast.expr) -> bool:
    methods = (value.func for value in _values(code, node) if isinstance(value, ast.Call))
    return any(
        isinstance(method, ast.Attribute) and method.attr == "global_block" and _is_unknown(code, method)
        for method in methods
    )


def may_find(text: str, reach: Reach) -> bool:
    """The prefilter of this rule."""
    words = words_of(text)
    is_distinctive = any((keyword or name) in words for name, (_, keyword) in _DISTINCTIVE.items())
    results = (api_changes.table("static").get(function.key, {}).values() for _, function in reach.functions)
    return (is_distinctive and "paddle" in words) or any(set(outcomes) - {"same"} for outcomes in results)


RULES = (
    Rule(
        id="static-program",
        severity="error",
        summary="A call that builds, reads or runs a static program, and fails or differs in PIR mode",
        reason="Most layers of `paddle.static.nn`, `CompiledProgram`, `clone(for_test=True)`, fetching by "
        "name and `train_from_dataset` fail, and `paddle.static.auc` forgets earlier batches. "
        "[The comparison](api-changes.md) runs each on both versions. It is a warning if only an order "
        "differs, if the function has a branch for dynamic mode, or if the program comes from elsewhere",
        replacement="Build the model from the layers of `paddle.nn`, and train it in dynamic mode",
        identifiers=[{"paddle"}],
        in_python=_find,
    ),
)
