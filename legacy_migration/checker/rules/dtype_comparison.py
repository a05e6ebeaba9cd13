"""A tensor's dtype, compared with a VarType or with its name."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.edits import Action, Fix, TreeChange, begins_line, ends_line
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_on_self, last_name, text_of
from legacy_migration.checker.parsers.python_search import words_of
from legacy_migration.checker.parsers.python_syntax import address
from legacy_migration.checker.parsers.text import Edit
from legacy_migration.checker.rules.base import Rule, Violation

_NEW_NAMES = {
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{name: name.lower() for name in ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64")},
    **{name: name.lower() for name in ("COMPLEX64", "COMPLEX128")},
    "BF16": "bfloat16",
}
DTYPES = {f"paddle.base.core.VarDesc.VarType.{old}": f"paddle.{new}" for old, new in _NEW_NAMES.items()}
RENAMED = {old: new.upper() for old, new in _NEW_NAMES.items() if old != new.upper()}
_VAR_TYPE = re.compile(rf"paddle\..*\.VarDesc\.VarType\.({'|'.join(_NEW_NAMES)})")
_NEW_DTYPE = re.compile(r"DataType\.|paddle\.(b?float|u?int|bool|complex)")
_ASKS_FOR_THE_IR = re.compile(r"(?i)(?<![a-z])pir(?![a-z])|new_ir|old_?ir|isinstance\(.*(Var|Data)Type")
_SETTINGS = re.compile(r"(?i)self|cls|.*(args|config|cfg|opts?|options|desc)")  # their dtype may be anything
_MAX_BINDINGS = 20


def _find(code: PythonCode, _: Project) -> Iterator[Violation]:
    if "VarType" in code.source.text:
        yield from _with_var_types(code)
    if not words_of(code.source.text).isdisjoint(RENAMED):
        yield from _with_old_names(code)


def _with_old_names(code: PythonCode) -> Iterator[Violation]:
    by_condition: dict[ast.AST, list[tuple[str, ast.expr]]] = defaultdict(list)
    items, is_ready = cache(partial(_items, code)), cache(partial(_asks_for_the_ir, code))
    for node, name, other in _comparisons(code):
        names = (value for value in _values(code, name) if isinstance(value, ast.Attribute))
        if not any(value.attr == "name" and _origins(code, value.value) for value in names):
            continue
        if not code.is_avoided(node) and not any(map(is_ready, code.ancestors(node))):
            by_condition[_condition(code, node)] += [(text_of(item) or "", other) for item in items(other)]
    for pairs in by_condition.values():
        texts = dict(pairs)
        for old in [old for old, new in RENAMED.items() if old in texts and new not in texts][:1]:
            message = f'The name of a dtype is now "{RENAMED[old]}", and never "{old}"'
            remedy = f"Compare the dtype itself with paddle.{_NEW_NAMES[old]} and its like"
            yield Violation.at_node(code, texts[old], message, remedy)


def _with_var_types(code: PythonCode) -> Iterator[Violation]:
    by_condition = defaultdict(list)
    var_types, is_ready = cache(partial(_var_types, code)), cache(partial(_asks_for_the_ir, code))
    for node, dtype, other in _comparisons(code):
        if not (origins := _origins(code, dtype)) or not var_types(other) or any(map(var_types, origins)):
            continue
        if not code.is_avoided(node) and not any(map(is_ready, code.ancestors(node))):
            by_condition[_condition(code, node)].append((origins, other))
    for condition, pairs in by_condition.items():
        if _NEW_DTYPE.search(code.written(condition)):
            continue
        nodes = [node for _, other in pairs for node in var_types(other)]
        fix: Fix | str | None
        if not all(_is_of_tensor(origin) for origins, _ in pairs for origin in origins):
            fix = "this dtype may be no tensor's"
        elif not all(condition in code.ancestors(node) and isinstance(node, ast.Attribute) for node in nodes):
            fix = "the VarType is kept in a variable, which may have other uses"
        else:
            fix = _replacement(code, nodes)
        first = nodes[0] if condition in code.ancestors(nodes[0]) else pairs[0][1]
        remedy = f"Compare with paddle.{_new_name(code, nodes[0])} and its like"
        violation = Violation.at_node(code, first, "A tensor's dtype no longer equals any VarType", remedy)
        yield violation._replace(fix=fix)


def _comparisons(code: PythonCode) -> Iterator[tuple[ast.AST, ast.expr, ast.expr]]:
    """Each test for equality or lookup, with what may be a dtype and what it is held against."""
    for node in code.of(ast.Compare):
        if isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn) and len(node.ops) == 1:
            yield node, node.left, node.comparators[0]
            yield node, node.comparators[0], node.left
    yield from ((node, node.slice, node.value) for node in code.of(ast.Subscript))
    for call in code.of(ast.Call):
        if isinstance(call.func, ast.Attribute) and call.args:
            if call.func.attr == "get":
                yield call, call.args[0], call.func.value
            elif call.func.attr in ("assertEqual", "assertNotEqual", "assertIn") and call.args[1:]:
                yield from ((call, call.args[0], call.args[1]), (call, call.args[1], call.args[0]))


def _values(code: PythonCode, node: ast.expr) -> list[ast.expr]:
    """What is assigned to a variable, or else the expression."""
    if isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_on_self(node)):
        return [code.assigned(binding) or node for binding in code.bindings(node)[:_MAX_BINDINGS]] or [node]
    return [node]


def _origins(code: PythonCode, node: ast.expr) -> list[ast.expr]:
    """Its values, if a `.dtype` is among them."""
    values = _values(code, node)
    is_dtype = any(isinstance(value, ast.Attribute) and value.attr == "dtype" for value in [node, *values])
    return values if is_dtype else []


def _is_of_tensor(node: ast.expr) -> bool:
    is_dtype = isinstance(node, ast.Attribute) and node.attr == "dtype"
    return is_dtype and not _SETTINGS.fullmatch(last_name(vars(node)["value"]))


def _var_types(code: PythonCode, node: ast.expr) -> list[ast.expr]:
    return [node] if _new_name(code, node) else [item for item in _items(code, node) if _new_name(code, item)]


def _items(code: PythonCode, node: ast.expr) -> list[ast.expr]:
    """What an expression is or lists, also through a variable."""
    values = code.with_assigned_values([node])[:_MAX_BINDINGS]
    items = (item for value in values for item in getattr(value, "elts", getattr(value, "keys", [value])))
    return [item for item in items if item]


def _new_name(code: PythonCode, node: ast.AST) -> str | None:
    matches = filter(None, map(_VAR_TYPE.fullmatch, sorted(code.qualified_names(node))))
    return next((_NEW_NAMES[match[1]] for match in matches), None)


def _condition(code: PythonCode, node: ast.AST) -> ast.AST:
    while isinstance(code.parent[node], ast.BoolOp):
        node = code.parent[node]
    return node


def _asks_for_the_ir(code: PythonCode, node: ast.AST) -> bool:
    test = (
        node.test if isinstance(node, ast.If | ast.IfExp) else node if isinstance(node, ast.BoolOp) else None
    )
    return bool(test and _ASKS_FOR_THE_IR.search(code.written(test)))


def _replacement(code: PythonCode, nodes: Sequence[ast.expr]) -> Fix | str:
    """`paddle` is imported beside the name that led to the VarType, if the file has no name for it."""
    if any(last_name(node) not in _NEW_NAMES or "#" in code.written(node) for node in nodes):
        return "the VarType is not written out here"
    root = next(node for node in ast.walk(nodes[0]) if isinstance(node, ast.Name))
    imports: list[Fix] = []
    if code.qualified_names(root) == {"paddle"}:
        paddle = root.id
    elif _imports_paddle(code, root):
        paddle = "paddle"
    else:
        statements = [code.parent[binding] for binding in code.bindings(root)]
        if (
            "paddle" in code.taken
            or len(statements) != 1
            or code.scope[statements[0]] not in (code.tree, code.scope[root])
        ):
            return "`paddle` cannot be imported here"
        paddle, imports = "paddle", [_import_after(code, statements[0])]
    texts = {node: f"{paddle}.{_new_name(code, node)}" for node in nodes}
    edits = [Edit(*code.span(node), text) for node, text in texts.items()]
    changes = [TreeChange(address(node), Action.REPLACE, text) for node, text in texts.items()]
    return python_edits.joined(Fix(edits, changes), *imports)


def _imports_paddle(code: PythonCode, user: ast.AST) -> bool:
    """Whether the name `paddle` is surely the package where `user` runs."""
    for scope in code.ancestors(user):
        if bindings := code.bound_to(scope, "paddle"):
            statements = [code.parent[binding] for binding in bindings]
            is_package = all(isinstance(statement, ast.Import) for statement in statements)
            return is_package and any(
                code.parent[statement] is scope and code.span(statement) < code.span(user)
                for statement in statements
            )
    return False


def _import_after(code: PythonCode, statement: ast.AST) -> Fix:
    source, (start, end) = code.source, code.span(statement)
    edit = Edit(end, end, "; import paddle")
    if begins_line(source, start) and ends_line(source, end):
        indent, end = source.text[source.line_around(start)[0] : start], source.line_around(end)[1]
        edit = Edit(end, end, f"\n{indent}import paddle")
    return Fix([edit], [TreeChange(address(statement), Action.INSERT_AFTER, "import paddle")])


RULES = (
    Rule(
        id="dtype-comparison",
        severity="warning",
        summary="A `dtype` is compared with `core.VarDesc.VarType.FP16` or its like, or looked up among "
        'them; or its `name` with "FP16", "FP32", "FP64" or "BF16"',
        reason="A tensor's dtype is of another type now, in dynamic and in static mode. So the two are never "
        "equal, and a cast or a branch for half precision is skipped in silence. The names are now "
        "FLOAT16 and so on. Code that names the new type too, or asks for the version or the IR, is "
        "not reported",
        replacement="Compare with `paddle.float16` and its like, which is right on both versions",
        fixes="does so where the VarType stands in the comparison, and the dtype is not that of `self` or of "
        "a config",
        identifiers=[
            *({"paddle", "VarType", "dtype", name} for name in _NEW_NAMES),
            *({"dtype", "name", name} for name in RENAMED),
        ],
        in_python=_find,
    ),
)
