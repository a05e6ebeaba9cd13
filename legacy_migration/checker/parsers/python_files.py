"""Python, and the flags in it."""

import ast
import re
import symtable
import warnings

from legacy_migration.checker.parsers import flags, python_edits, shell
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode, syntax_tree
from legacy_migration.checker.parsers.python_names import keywords_of, text_of
from legacy_migration.checker.parsers.text import Source

_SETTERS = {"os.environ.setdefault", "os.putenv", "os.environ.__setitem__"}
_FOR_PEOPLE = "print", "log", "warn", "error", "exception", "exit", "stdout", "stderr"
_FORGETTERS = {"os.environ.pop", "os.unsetenv"}
_BEFORE_DEFINITION = re.compile(r"\n\n(?=def |class |@)")


def require_valid(source: Source) -> None:
    """The symbol table is about twice as quick to make as the tree, but refuses more than bad syntax."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Valid parts make a valid whole, and the parser is quicker while its memory is small.
            for part in _BEFORE_DEFINITION.split(source.text):
                symtable.symtable(part, "", "exec")
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        syntax_tree(source)


def parse(source: Source) -> ParsedFile:
    code = PythonCode(source)
    parsed = ParsedFile(source, code=code)
    if "FLAGS_" in source.text:
        parsed.flags += _Flags(code).uses()
    for node in code.strings:
        _read_command(parsed, code, node)
    for sequence in code.of(ast.List) + code.of(ast.Tuple):
        if any((text_of(item) or "").startswith("-") for item in sequence.elts):
            shell.read_words(parsed, list(map(code.span, sequence.elts)), nesting=1)
    return parsed


def is_message(code: PythonCode, string: ast.AST) -> bool:
    """Whether it is for people: printed, logged, raised or given as help."""
    outer = string
    while isinstance(code.parent[outer], ast.JoinedStr | ast.FormattedValue | ast.BinOp):
        outer = code.parent[outer]
    user = code.parent[outer]
    called = code.written(user.func).lower() if isinstance(user, ast.Call) else ""
    if isinstance(user, ast.Assert) or getattr(user, "arg", None) in ("help", "msg", "reason", "description"):
        return True
    return any(word in called[-40:] for word in _FOR_PEOPLE)


def _read_command(parsed: ParsedFile, code: PythonCode, node: ast.Constant) -> None:
    """A string may be a command line."""
    if not shell.matches_prefilter(str(node.value)) or is_message(code, node):
        return
    start, end = code.span(node)
    written = code.source.text[start:end]
    opening = len(written) - len(written.lstrip("rRbBuUfF").lstrip("\"'")) if written[-1:] in "\"'" else 0
    shell.read_embedded(parsed, start + opening, start + len(written.rstrip("\"'")))


class _Flags:
    """A reader of the flags in a Python file."""

    def __init__(self, code: PythonCode) -> None:
        self._code = code
        calls = filter(self._takes_flags, code.of(ast.Call))
        arguments = [value for call in calls for value in [*call.args, *keywords_of(call).values()][:1]]
        # What reaches set_flags or get_flags, and the variables that take it there by their first bindings.
        self._for_paddle = set(code.with_assigned_values(arguments))
        names = (argument for argument in arguments if isinstance(argument, ast.Name))
        self._variables = {binding for name in names for binding in code.bindings(name)[:1]}

    def uses(self) -> list[FlagUse]:
        code, uses = self._code, []
        for mapping in code.of(ast.Dict):
            for at, (key, value) in enumerate(zip(mapping.keys, mapping.values, strict=True)):
                if key and text_of(key) in flags.WATCHED:
                    is_known = mapping in self._for_paddle or self._updates_environment(mapping)
                    removal = python_edits.item_removal(code, mapping, at) if is_known else None
                    uses.append(self._use(key, self._kind_of(mapping), value, removal))
        for keyword in code.of(ast.keyword):
            if keyword.arg in flags.WATCHED:
                uses.append(self._use(keyword, self._kind_of(code.parent[keyword]), keyword.value))
        seen = {use.offset for use in uses}
        for node in code.strings:
            if node.value in flags.WATCHED and code.span(node)[0] not in seen:
                uses += filter(None, [self._of_string(node)])
        return uses

    def _of_string(self, node: ast.Constant) -> FlagUse | None:
        code = self._code
        user = code.parent[node]
        if isinstance(user, ast.Subscript) and not isinstance(user.ctx, ast.Load):
            statement, kind = code.parent[user], self._kind_of(user.value)
            if not isinstance(statement, ast.Assign):
                return None if isinstance(user.ctx, ast.Del) else self._use(node, kind)
            is_known = len(statement.targets) == 1 and code.qualified_names(user.value) == {"os.environ"}
            removal = python_edits.statement_removal(code, statement) if is_known else None
            return self._use(node, kind, statement.value, removal)
        if isinstance(user, ast.Call) and code.qualified_names(user.func) & _FORGETTERS:
            return None if isinstance(code.parent[user], ast.Expr) else self._use(node, FlagUseKind.MENTION)
        if isinstance(user, ast.Call) and code.qualified_names(user.func) & _SETTERS and len(user.args) == 2:
            statement = code.parent[user]
            is_alone = isinstance(statement, ast.Expr)
            removal = python_edits.statement_removal(code, statement) if is_alone else None
            return self._use(node, FlagUseKind.ENVIRONMENT, user.args[1], removal)
        return self._use(node, FlagUseKind.CALL if {node, user} & self._for_paddle else FlagUseKind.MENTION)

    def _use(
        self, node: ast.AST, kind: FlagUseKind, value: ast.AST | None = None, removal: Fix | None = None
    ) -> FlagUse:
        name = node.arg if isinstance(node, ast.keyword) else text_of(node)
        plain = str(value.value) if isinstance(value, ast.Constant) else None
        code, removal = self._code, None if plain is None else removal
        is_guarded = kind is FlagUseKind.CALL and code.is_guarded(node, "ValueError")
        return FlagUse(name or "", code.source, code.span(node)[0], kind, plain, removal, is_guarded)

    def _kind_of(self, mapping: ast.AST) -> FlagUseKind:
        """CALL if the mapping goes to Paddle, or updates a mapping that does."""
        code = self._code
        method = getattr(mapping, "func", None) or getattr(code.parent[mapping], "func", None)
        holder = method.value if isinstance(method, ast.Attribute) and method.attr == "update" else mapping
        bindings = code.bindings(holder)[:1] if isinstance(holder, ast.Name) else ()
        is_variable = not self._variables.isdisjoint(bindings)
        is_table = "paddle.base.core.globals()" in code.qualified_names(holder)
        is_paddles = mapping in self._for_paddle or is_table or is_variable
        return FlagUseKind.CALL if is_paddles else FlagUseKind.ENVIRONMENT

    def _updates_environment(self, node: ast.AST) -> bool:
        call = self._code.parent[node]
        return isinstance(call, ast.Call) and self._code.qualified_names(call.func) == {"os.environ.update"}

    def _takes_flags(self, call: ast.Call) -> bool:
        names = self._code.qualified_names(call.func)
        return any(name.endswith((".set_flags", ".get_flags")) for name in names)
