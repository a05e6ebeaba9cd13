"""Python, and the flags in it."""

import ast
import symtable
import warnings

from legacy_migration.sources import flags, python_edits, shell
from legacy_migration.sources.flags import FlagUse, Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code, syntax_tree
from legacy_migration.sources.python_names import text_of
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Source

_SETTERS = {"os.environ.setdefault", "os.putenv", "os.environ.__setitem__"}
_FOR_PEOPLE = "print", "log", "warn", "error", "exception", "exit", "stdout", "stderr"
_FORGETTERS = {"os.environ.pop", "os.unsetenv"}


def require_valid(source: Source) -> None:
    """The symbol table is about twice as quick to make as the tree, but refuses more than bad syntax."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(source.text, "", "exec")
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        syntax_tree(source)


def parse(source: Source) -> Parsed:
    code = Code(source)
    parsed = Parsed(source, code=code)
    if "FLAGS_" in source.text:
        parsed.flags += _Flags(code).uses()
    for node in code.strings:
        _read_command(parsed, code, node)
    for sequence in code.of(ast.List) + code.of(ast.Tuple):
        if any((text_of(one) or "").startswith("-") for one in sequence.elts):
            words = [code.span(one) for one in sequence.elts]
            shell.read_words(parsed, words, nesting=1)
    return parsed


def _read_command(parsed: Parsed, code: Code, node: ast.Constant) -> None:
    """A string may be a command line, unless it is on its way to a person."""
    if not shell.may_tell(str(node.value)):
        return
    outer: ast.AST = node
    while isinstance(code.parent[outer], ast.JoinedStr | ast.BinOp):
        outer = code.parent[outer]
    user = code.parent[outer]
    called = code.written(user.func).lower() if isinstance(user, ast.Call) else ""
    if isinstance(user, ast.Assert) or getattr(user, "arg", None) in ("help", "msg", "reason", "description"):
        return
    if any(word in called[-40:] for word in _FOR_PEOPLE):
        return
    start, end = code.span(node)
    written = code.source.text[start:end]
    opening = len(written) - len(written.lstrip("rRbBuUfF").lstrip("\"'")) if written[-1:] in "\"'" else 0
    shell.read_embedded(parsed, start + opening, start + len(written.rstrip("\"'")))


class _Flags:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._for_paddle, self._carriers = self._arguments_for_paddle()

    def uses(self) -> list[FlagUse]:
        code, uses = self._code, []
        for mapping in code.of(ast.Dict):
            for at, (key, value) in enumerate(zip(mapping.keys, mapping.values, strict=True)):
                if key and text_of(key) in flags.WATCHED:
                    is_known = mapping in self._for_paddle or self._is_argument_of(
                        mapping, "os.environ.update"
                    )
                    removal = python_edits.item_removal(code, mapping, at) if is_known else None
                    uses.append(self._use(key, self._way_of(mapping), value, removal))
        for keyword in code.of(ast.keyword):
            if keyword.arg in flags.WATCHED:
                uses.append(self._use(keyword, self._way_of(code.parent[keyword]), keyword.value))
        seen = {use.offset for use in uses}
        for node in code.strings:
            if node.value in flags.WATCHED and code.span(node)[0] not in seen:
                uses += filter(None, [self._of_string(node)])
        return uses

    def _of_string(self, node: ast.Constant) -> FlagUse | None:
        code = self._code
        user = code.parent[node]
        if isinstance(user, ast.Subscript) and not isinstance(user.ctx, ast.Load):
            statement, way = code.parent[user], self._way_of(user.value)
            if not isinstance(statement, ast.Assign):
                return None if isinstance(user.ctx, ast.Del) else self._use(node, way)
            is_known = len(statement.targets) == 1 and code.meanings(user.value) == {"os.environ"}
            removal = python_edits.statement_removal(code, statement) if is_known else None
            return self._use(node, way, statement.value, removal)
        if isinstance(user, ast.Call) and code.meanings(user.func) & _FORGETTERS:
            return None if isinstance(code.parent[user], ast.Expr) else self._use(node, Way.MENTION)
        if isinstance(user, ast.Call) and code.meanings(user.func) & _SETTERS and len(user.args) == 2:
            statement = code.parent[user]
            removal = (
                python_edits.statement_removal(code, statement) if isinstance(statement, ast.Expr) else None
            )
            return self._use(node, Way.ENVIRONMENT, user.args[1], removal)
        return self._use(node, Way.CALL if {node, user} & self._for_paddle else Way.MENTION)

    def _use(
        self, node: ast.AST, way: Way, value: ast.AST | None = None, removal: Fix | None = None
    ) -> FlagUse:
        name = node.arg if isinstance(node, ast.keyword) else text_of(node)
        plain = str(value.value) if isinstance(value, ast.Constant) else None
        code, removal = self._code, None if plain is None else removal
        is_guarded = way is Way.CALL and code.is_guarded(node, "ValueError")
        return FlagUse(name or "", code.source, code.span(node)[0], way, plain, removal, is_guarded)

    def _way_of(self, mapping: ast.AST) -> Way:
        """It may be one that goes to Paddle, or update such a one."""
        code = self._code
        method = getattr(mapping, "func", None) or getattr(code.parent[mapping], "func", None)
        holder = method.value if isinstance(method, ast.Attribute) and method.attr == "update" else mapping
        is_carrier = isinstance(holder, ast.Name) and not self._carriers.isdisjoint(code.bindings(holder)[:1])
        is_paddles = mapping in self._for_paddle or "paddle.base.core.globals()" in code.meanings(holder)
        return Way.CALL if is_carrier or is_paddles else Way.ENVIRONMENT

    def _is_argument_of(self, node: ast.AST, function: str) -> bool:
        call = self._code.parent[node]
        return isinstance(call, ast.Call) and self._code.meanings(call.func) == {function}

    def _takes_flags(self, call: ast.Call) -> bool:
        return any(one.endswith((".set_flags", ".get_flags")) for one in self._code.meanings(call.func))

    def _arguments_for_paddle(self) -> tuple[set[ast.AST | None], set[ast.AST]]:
        """What set_flags and get_flags are given or was assigned to that, and those variables' bindings."""
        code = self._code
        calls = filter(self._takes_flags, code.of(ast.Call))
        given = {next(iter([*call.args, *(one.value for one in call.keywords)]), None) for call in calls}
        variables = {tuple(code.bindings(one)[:1]): one for one in given if isinstance(one, ast.Name)}
        given.update(code.assigned(one) for name in variables.values() for one in code.bindings(name))
        return {*given}, {one for first in variables for one in first}
