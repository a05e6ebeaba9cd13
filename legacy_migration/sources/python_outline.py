"""What each function of a Python file calls or names, in order: enough to follow a job across files."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import is_within, text_of

# Beside those of functions and classes, which have their dotted names, a file has these blocks.
ON_IMPORT, AS_SCRIPT, ANY = "<import>", "<script>", "<any>"
HERE = ""  # as a module

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MAX_BINDINGS, _MAX_ASSIGNMENTS, _MAX_NAMES = 4, 3, 12
_MAIN_GUARD = re.compile(r"""__name__\s*==\s*["']__main__["']|["']__main__["']\s*==\s*__name__""")
_IS_DYNAMIC = re.compile(r"[\w.]*in_(dynamic|dygraph)_mode\(\)")
_LOOKING_UP = {"eval", "globals"}


class Reference(NamedTuple):
    module: str
    names: tuple[str, ...]


class Step(NamedTuple):
    target: Reference | ast.Call  # the call is one of those that were asked for
    at: int
    runs: bool = True  # or it is only named, and may be called
    branch_end: int | None = None  # if it sits in one


class Outline:
    def __init__(self, code: Code, marked: set[ast.Call]) -> None:
        self.blocks: dict[str, list[Step]] = defaultdict(list, {ON_IMPORT: [], AS_SCRIPT: []})
        self.variables: dict[str, list[Reference]] = {}  # at the top level, with the imports
        self.stars = sorted({code.import_of(one).module for one in code.bound_to(code.tree, "*")})
        builder = _Builder(code, marked)
        for block, step in sorted(builder.steps(), key=lambda one: one[1].at):
            self.blocks[block].append(step)
        for name in code.taken - {"*"}:
            if references := list(builder.bound(code.bound_to(code.tree, name), 0)):
                self.variables[name] = references
        self.blocks.update({name: self.blocks[name] for name in builder.names.values()})
        self.blocks[ANY] = [Step(one, 0, False) for own in self.variables.values() for one in own]
        self.blocks[ANY] += [Step(Reference(star, (ANY,)), 0, False) for star in self.stars]


class _Builder:
    def __init__(self, code: Code, marked: set[ast.Call]) -> None:
        self._code, self._marked = code, marked
        self.names: dict[ast.AST, str] = {}
        self._conditions: dict[ast.AST, str] = {}
        for node in code.parent:  # outer ones come first
            if isinstance(node, _Definition):
                outer = self.names.get(self._holder(node))
                self.names[node] = f"{outer}.{node.name}" if outer else node.name

    def steps(self) -> Iterator[tuple[str, Step]]:
        code = self._code
        for alias in code.of(ast.alias):
            module, name = code.import_of(alias)
            if not is_within(module, "paddle"):
                yield from self._placed(alias, Reference(module, (*filter(None, [name]), ON_IMPORT)), True)
        for node in *code.of(ast.Name), *code.of(ast.Attribute), *code.of(ast.Call):
            yield from self._of_expression(node)
        for definition in self.names:
            yield from self._of_definition(definition)

    def bound(self, bindings: list[ast.AST], depth: int) -> Iterator[Reference]:
        code = self._code
        for binding in bindings[:_MAX_BINDINGS]:
            if binding in self.names:
                yield Reference(HERE, tuple(self.names[binding].split(".")))
            elif isinstance(binding, ast.alias):
                module, name = code.import_of(binding)
                bare = module if binding.asname else module.partition(".")[0]
                yield Reference(module, (name,)) if name else Reference(bare, ())
            elif depth < _MAX_ASSIGNMENTS and (value := code.assigned(binding)):
                yield from self._references(value, depth + 1)

    def _of_expression(self, node: ast.AST) -> Iterator[tuple[str, Step]]:
        user = self._code.parent[node]
        if not isinstance(node, ast.Call):
            is_part = isinstance(user, ast.Attribute) or getattr(user, "func", None) is node
            for one in (
                self._references(node) if isinstance(vars(node)["ctx"], ast.Load) and not is_part else ()
            ):
                yield from self._placed(node, one, False)
        elif node in self._marked:
            yield from self._placed(node, node, True)
        elif getattr(node.func, "id", None) in _LOOKING_UP:
            yield from self._placed(node, Reference(HERE, (ANY,)), False)
        elif module := self._loaded_by(node):
            yield from self._placed(node, Reference(module, (ON_IMPORT,)), True)
        else:
            for one in self._references(node.func):
                yield from self._placed(node, one, True)

    def _of_definition(self, node: ast.AST) -> Iterator[tuple[str, Step]]:
        assert isinstance(node, _Definition)
        code, name = self._code, self.names[node]
        own, at = Reference(HERE, tuple(name.split("."))), code.span(node)[0]
        if isinstance(holder := self._holder(node), ast.ClassDef):
            yield self.names[holder], Step(own, at, node.name == "__init__")
        for base in node.bases if isinstance(node, ast.ClassDef) else ():
            yield from ((name, Step(one, at)) for one in self._references(base))
        if any("regist" in code.written(one).lower() for one in node.decorator_list):
            yield from self._placed(node, own, False)

    def _references(self, node: ast.AST, depth: int = 0) -> Iterator[Reference]:
        """An instance stands for its class."""
        code = self._code
        if isinstance(node, ast.Call):
            module = self._loaded_by(node)
            yield from [Reference(module, ())] if module else self._references(node.func, depth)
        elif isinstance(node, ast.Name):
            if node.id in ("self", "cls"):
                classes = [one for one in code.ancestors(node) if isinstance(one, ast.ClassDef)]
                yield from self.bound([*classes[:1]], depth)
            elif bindings := code.bindings(node):
                found = self.bound(bindings, depth)
                yield from (one for one in found if not is_within(one.module, "paddle"))
            elif code.bound_to(code.tree, "*"):
                yield Reference(HERE, (node.id,))
        elif isinstance(node, ast.Attribute):
            if getattr(node.value, "id", None) == "self" and (bindings := code.bindings(node)):
                yield from self.bound(bindings, depth)
            else:
                owners = (one for one in self._references(node.value, depth) if len(one.names) < _MAX_NAMES)
                yield from (one._replace(names=(*one.names, node.attr)) for one in owners)

    def _loaded_by(self, call: ast.Call) -> str | None:
        is_import = "importlib.import_module" in self._code.meanings(call.func)
        return text_of(call.args[0]) if is_import and call.args else None

    def _holder(self, node: ast.AST) -> ast.AST:
        scope = self._code.scope[node]
        while scope is not self._code.tree and not isinstance(scope, _Definition):
            scope = self._code.scope[scope]
        return scope

    def _placed(self, node: ast.AST, target: Reference | ast.Call, runs: bool) -> Iterator[tuple[str, Step]]:
        """At its end, since a call's arguments come before it."""
        code, holder = self._code, self._holder(node)
        inner, branch_end, is_guarded = node, None, False
        for outer in code.ancestors(node):
            if outer is holder:
                break
            runs &= not isinstance(outer, ast.Lambda)
            if (end := self._end_of_branch(outer, inner)) is not None:
                condition = self._condition(outer)
                if _MAIN_GUARD.fullmatch(condition):
                    is_guarded = True
                elif branch_end is None and not _IS_DYNAMIC.fullmatch(condition):
                    branch_end = end
            inner = outer
        step = Step(target, code.span(node)[1], runs, branch_end)
        blocks = [self.names[holder]] if holder in self.names else [AS_SCRIPT, ON_IMPORT][: 2 - is_guarded]
        return ((block, step) for block in blocks)

    def _end_of_branch(self, outer: ast.AST, inner: ast.AST) -> int | None:
        span = self._code.span
        if isinstance(outer, ast.If) and inner is not outer.test:
            end = span(outer.body[-1])[1]
            return end if span(inner)[0] < end else span(outer)[1]
        if isinstance(outer, ast.ExceptHandler | ast.match_case):
            return span(outer.body[-1])[1]
        is_choice = isinstance(outer, ast.IfExp | ast.BoolOp) and inner is not getattr(outer, "test", None)
        return span(inner)[1] if is_choice else None

    def _condition(self, node: ast.AST) -> str:
        if node not in self._conditions:
            self._conditions[node] = self._code.written(node.test) if isinstance(node, ast.If) else ""
        return self._conditions[node]
