"""`paddle.fluid`, and its move to `paddle.base` where that has all that the file takes."""

import ast
import os
import re
from collections.abc import Iterator
from functools import cache

from legacy_migration import api_changes
from legacy_migration.checker.analysis.module_finder import module_name
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_on_self, is_within, last_name, text_of
from legacy_migration.checker.parsers.python_paddle import as_base, imported_parts
from legacy_migration.checker.parsers.text import Edit, real_path
from legacy_migration.checker.rules.base import Rule, Violation
from legacy_migration.checker.rules.common import absent, in_paddle, removal_if_unused
from legacy_migration.removed import FLUID

_GONE = "paddle.fluid is gone"
_PADDLE = re.compile("paddle")
# They take no names from a module.
_ONLY_LOOKING = "print", "repr", "str", "type", "dir", "id", "isinstance"
_ONLY_READING = ast.Attribute, ast.Expr, ast.Compare, ast.Assert, ast.If, ast.UnaryOp, ast.FormattedValue
_TO_FLUID = re.compile(r"(?:from[\s\\]+)?paddle[\s\\]*\.[\s\\]*(fluid)\b")
# After `python -c`, or on a line of its own as in a here-document.
_IN_COMMAND = re.compile(
    r"(?:python[\d.]* +-c +.{0,200}?|(?m:^)[ \t]*(?:import|from) +)(?P<use>\bpaddle(?:\.| import )fluid\b)"
)


class _Moves:
    """The fixes for one file. Each is refused, with its cause, if it could hide a name that is gone."""

    def __init__(self, code: PythonCode, project: Project) -> None:
        self._code, self._project = code, project
        self.of_statement = cache(self._find_of_statement)
        self._lacks: dict[str, str] = {}  # the first obstacle within each path
        variables = [*code.of(ast.Name), *filter(is_on_self, code.of(ast.Attribute))]
        reads = [node for node in variables if isinstance(vars(node)["ctx"], ast.Load)]
        values = [(read, path) for read in reads for path in code.qualified_names(read)]
        for node, path in *code.references, *values:
            if is_within(path, FLUID) and (cause := self._obstacle(node, path)):
                parts = path.replace("()", "").split(".")
                for size in range(2, len(parts) + 1):
                    self._lacks.setdefault(".".join(parts[:size]), cause)

    def fix(self, node: ast.AST) -> Fix | str | None:
        code = self._code
        if isinstance(node, ast.alias):
            is_from = code.import_of(node).name and code.imported(node) != FLUID
            return self.of_statement(code.parent[node]) if is_from else self._of_module_import(node)
        if not isinstance(node, ast.Attribute):
            return None
        outer: ast.AST = node
        while isinstance(code.parent[outer], ast.Attribute):
            outer = code.parent[outer]
        paths = code.qualified_names(outer)
        if cause := next(filter(None, (self._lacks.get(path.replace("()", "")) for path in paths)), None):
            return cause
        end = code.span(node)[1]
        return (
            python_edits.renaming(node, "base", Edit(end - len("fluid"), end, "base")) if all(paths) else None
        )

    def _find_of_statement(self, statement: ast.AST) -> Fix | str | None:
        assert isinstance(statement, ast.ImportFrom)
        if cause := next(filter(None, map(self._obstacle_to_import, statement.names)), None):
            return cause
        return self._renaming(statement, statement.module or "")

    def _of_module_import(self, alias: ast.alias) -> Fix | str | None:
        if cause := self._obstacle_to_import(alias):
            return cause
        if alias.name != "fluid":
            return self._renaming(alias, alias.name)
        start, name = self._code.span(alias)[0], "base" if alias.asname else "base as fluid"
        return python_edits.renaming(alias, name, Edit(start, start + len("fluid"), name))

    def _renaming(self, node: ast.AST, module: str) -> Fix | None:
        match = _TO_FLUID.match(self._code.source.text, *self._code.span(node))
        return match and python_edits.renaming(node, as_base(module), Edit(*match.span(1), "base"))

    def _obstacle(self, node: ast.AST, path: str) -> str | None:
        code, user = self._code, self._code.parent[node]
        missing, is_module = api_changes.find_in_base(as_base(path), imported_parts(code, node, path))
        if missing:
            return f"Paddle 3 has no {missing.replace('()', '')} either"
        if is_module and not isinstance(node, ast.alias) and self._is_passed_on(node, user, path):
            return f"{path} is passed on, so what is taken from it is not known"
        return None

    def _is_passed_on(self, node: ast.AST, user: ast.AST, path: str) -> bool:
        """Whether a module goes where the file's names are not followed."""
        if isinstance(user, ast.Assign):
            return not all(path in self._code.qualified_names(target) for target in user.targets)
        if isinstance(user, ast.Call) and last_name(user.func) in ("hasattr", "getattr") and user.args[1:]:
            name = text_of(user.args[1])
            return not name or bool(api_changes.find_in_base(as_base(f"{path}.{name}")).missing)
        if isinstance(user, ast.Call):
            return getattr(user.func, "id", None) not in _ONLY_LOOKING
        return not isinstance(user, _ONLY_READING)

    def _obstacle_to_import(self, alias: ast.alias) -> str | None:
        code, path = self._code, self._code.imported(alias)
        name = alias.asname or alias.name.partition(".")[0]
        if alias.name == "*":
            return "what a star import takes is not known"
        if cause := self._lacks.get(path):
            return cause
        if name == "paddle" or not api_changes.find_in_base(as_base(path)).is_module:
            return None
        return self._other_user(name) if code.scope[alias] is code.tree else None

    def _other_user(self, name: str) -> str | None:
        """Another file's uses of the module would no longer be reported anywhere."""
        index, path = self._project.index, real_path(self._code.source.path)
        module, word = module_name(path), re.compile(rf"\b{name}\b")
        for user, imported in index.importers(module):
            text = index.python_texts[user]
            is_taken = imported.name == name or (imported.name == "*" and word.search(text))
            if (
                user != path
                and not is_within(imported.module, "paddle")
                and (is_taken or f"{module}.{name}" in text)
            ):
                return f"{os.path.relpath(user)} may take other names from its {name}"
        return None


def _find(code: PythonCode, project: Project) -> Iterator[Violation]:
    moves = cache(lambda: _Moves(code, project))
    for node, _ in code.uses(FLUID):
        fix = removal_if_unused(code, node, project)
        if not isinstance(fix, Fix):
            move = moves().fix(node)
            fix = move if isinstance(move, Fix) else fix or move
        yield from absent(code, node, _GONE, fix=fix)


def _find_in_commands(parsed: ParsedFile, _: Project) -> Iterator[Violation]:
    source = parsed.source
    in_prose = {match.start() for span in parsed.prose for match in _PADDLE.finditer(source.text, *span)}
    for match in () if parsed.code else source.outside_comments(_IN_COMMAND):
        if match.start("use") not in in_prose:
            yield Violation(source, match.start("use"), _GONE)


RULES = (
    Rule(
        id="fluid",
        severity="error",
        summary="`paddle.fluid`",
        reason="It was removed in Paddle 2.6",
        replacement="Use `paddle.static`, `paddle.nn` and `paddle.io`. Its internals are now in "
        "`paddle.base`",
        fixes="moves an import or a use to `paddle.base` if that has all that the file takes from it, and "
        "removes imports that are not used",
        identifiers=in_paddle(FLUID),
        in_python=_find,
        in_file=_find_in_commands,
    ),
)
