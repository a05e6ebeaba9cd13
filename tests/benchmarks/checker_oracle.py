"""Which of a tree's names of Paddle's fail on the installed version: `python checker_oracle.py TREE RESULT`.

It shares nothing with the checker. It reads the imports itself, and really imports and looks up each name.
"""

import ast
import importlib
import inspect
import json
import re
import sys
import warnings
from functools import cache
from pathlib import Path

CALL = "()"
# These are called for real. For other functions the path ends, and a class stands for its instances.
CALLED = {"default_main_program", "default_startup_program", "Program", "global_block", "Executor"}
KEPT = []  # a block does not keep its program alive
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


class File:
    """A path is a module's name, and the attributes and calls that follow it."""

    def __init__(self, path):
        self.tree = ast.parse(path.read_bytes())
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.variables, self.imports = {}, []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.alias):
                self._add_import(node, self.parents[node])
            elif isinstance(node, ast.arg):
                self._bind(node, node.arg, node.annotation and ast.Call(node.annotation))
            elif isinstance(node, ast.ClassDef):
                self._bind_members(node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bind(
                    node, node.id, getattr(self.parents[node], "targets", None) and self.parents[node].value
                )

    def _add_import(self, alias, statement):
        name = alias.asname or alias.name.split(".")[0]
        if isinstance(statement, ast.Import):
            path = bound = (alias.name,)
            bound = bound if alias.asname else (name,)
        else:
            path = bound = ("." * statement.level + (statement.module or ""), alias.name)
        self._bind(alias, name, bound)
        self.imports.append((alias, name, path[:1] if alias.name == "*" else path))

    def _bind_members(self, definition):
        for node in ast.walk(definition):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
                value = getattr(self.parents[node], "targets", None) and self.parents[node].value
                self.variables.setdefault((definition, node.attr), []).append(value)
        for node in definition.body:
            self.variables.setdefault((definition, getattr(node, "name", None)), [None])

    def _paths_of_member(self, node, depth):
        """What `self.name` was given, or else the base class's member."""
        definition = next((outer for outer in self._around(node) if isinstance(outer, ast.ClassDef)), None)
        if not definition or depth > 3:
            return []
        if values := self.variables.get((definition, node.attr)):
            return list({path for value in values for path in self.paths(value, depth + 1)})
        return [(*path, CALL, node.attr) for base in definition.bases[:1] for path in self.paths(base)]

    def _bind(self, node, name, value):
        self.variables.setdefault((self._scopes(node)[0], name), []).append(value)

    def _scopes(self, node):
        return [outer for outer in self._around(node) if isinstance(outer, (*FUNCTIONS, ast.Module))]

    def _around(self, node):
        while node := self.parents.get(node):
            yield node

    def paths(self, node, depth=0):
        if isinstance(node, ast.Attribute) and is_self(node.value):
            return self._paths_of_member(node, depth)
        if isinstance(node, ast.Attribute):
            return [(*path, node.attr) for path in self.paths(node.value, depth)]
        if isinstance(node, ast.Call):
            return [(*path, CALL) for path in self.paths(node.func, depth)]
        if not isinstance(node, ast.Name) or depth > 3:
            return []
        values = next(
            filter(None, (self.variables.get((scope, node.id)) for scope in self._scopes(node))), []
        )
        found = ([value] if isinstance(value, tuple) else self.paths(value, depth + 1) for value in values)
        return list({path for paths in found for path in paths})

    def uses(self):
        """Each import and attribute: its lines, its path, and for an import in a `try` the other ways."""
        for alias, name, path in self.imports:
            attempt = next((outer for outer in self._around(alias) if isinstance(outer, ast.Try)), None)
            others = [
                other_path
                for other, other_name, other_path in self.imports
                if other_name == name and other is not alias and attempt in self._around(other)
            ]
            yield alias, path, others
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Attribute):
                paths = self.paths(node)
                is_variable = is_self(node.value)  # its value was counted where it was assigned
                yield from (
                    (node, path, None) for path in paths if not is_variable or path[-2:] == (CALL, node.attr)
                )


@cache
def source_of(kind):
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return ""


def is_field(kind, name):
    """Whether the class's methods give it to its instances."""
    return any(
        re.search(rf"self\.{name}\b[^=\n(]*=[^=]", source_of(base)) for base in getattr(kind, "__mro__", ())
    )


def failing_step(path):
    """The index of the step that fails, None if none does, or -1 if the path cannot be followed."""
    try:
        value, name = importlib.import_module(path[0]), ""
    except ImportError as error:
        return 0 if (error.name or "").startswith("paddle") else -1
    for index, step in enumerate(path[1:], 1):
        if step == CALL and name in CALLED:
            KEPT.append(value := value())
        elif step == CALL and not inspect.isclass(value):
            return -1
        elif name == CALL and not hasattr(value, step) and is_field(value, step):
            return None if index == len(path) - 1 else -1
        elif step != CALL and not hasattr(value, step):
            try:
                value = importlib.import_module(f"{value.__name__}.{step}")
            except (ImportError, AttributeError):
                return index
        elif step != CALL:
            value = getattr(value, step)
        name = step
    return None


def states(tree):
    """By file, line, column and name: "works", "fails", or "has a fallback" for an import."""
    results = {}
    for file in sorted(tree.rglob("*.py")):
        for node, path, others in File(file).uses():
            if path[0].split(".")[0] != "paddle":
                continue
            step = failing_step(path)
            # An attribute of what already failed further left is not counted again.
            if step is None or step == len(path) - 1 or (step == 0 and others is not None):
                state = "works" if step is None else "fails"
                if state == "fails" and any(
                    other[0][:6] == "paddle" and failing_step(other) is None for other in others or ()
                ):
                    state = "has a fallback"
                line = node.end_lineno if others is None else node.lineno
                results[f"{file.relative_to(tree)}:{line}:{node.col_offset}:{'.'.join(path)}"] = state
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    importlib.import_module("paddle").enable_static()
    Path(sys.argv[2]).write_text(json.dumps(states(Path(sys.argv[1]))))
