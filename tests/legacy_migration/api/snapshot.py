"""Describes the installed Paddle as JSON: `python -m tests.legacy_migration.api.snapshot FILE`.

It runs on both versions. Each module, class and function is described once, under an id, whatever its paths.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import sys
import types
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import paddle

from tests.legacy_migration.api.offline import stay_offline

ROOT = Path(paddle.__file__).parent
OBJECT = "<object>"
REMAPPING = ("decorator_utils", "generated_tensor_methods_patch")
# What these calls give in static mode has members too. Their classes are not the same in PIR.
RESULTS = {
    "paddle.static.default_main_program": lambda function: function(),
    "paddle.static.default_startup_program": lambda function: function(),
    "paddle.static.data": lambda function: function("x", [1]),
    "paddle.static.Program.clone": lambda function: function(paddle.static.Program()),
    "paddle.static.Program.global_block": lambda function: function(paddle.static.Program()),
}


def module_files():
    files = {}
    for path in sorted(ROOT.rglob("*.py")):
        parts = path.relative_to(ROOT.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if all(map(str.isidentifier, parts)) and parts[-1] != "__main__":
            files[".".join(parts)] = path
            for size in range(1, len(parts)):  # a folder without __init__.py is a package too
                files.setdefault(".".join(parts[:size]), None)
    return files


FILES = module_files()


@cache
def tree_of(module):
    return ast.parse(FILES[module].read_bytes() if FILES.get(module) else "")


def names_in_source(node):
    """What a module or class binds in any branch, so also what only another build of Paddle would have."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif not (isinstance(child, ast.If) and re.search("TYPE_CHECKING|__main__", ast.unparse(child.test))):
            yield from names_in_source(child)


@cache
def fields_of(kind):
    """The attributes that a class's own methods give to its instances."""
    module = tree_of(getattr(kind, "__module__", ""))
    definitions = [node for node in module.body if getattr(node, "name", "") == kind.__name__]
    return {
        node.attr
        for definition in definitions
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    }


def is_paddles(value):
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] == "paddle"


def default_of(parameter):
    """Its source if it is a literal, OBJECT for a dtype, a place or the like, and None if there is none."""
    if parameter.default is parameter.empty:
        return None
    try:
        ast.literal_eval(repr(parameter.default))
    except (ValueError, SyntaxError):
        return OBJECT
    return repr(parameter.default)


def describe_function(function):
    """`is_opaque` if it is not bound as its signature says: a decorator or C++ takes the arguments first."""
    layers = [function]
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    codes = [getattr(layer, "__code__", None) for layer in layers]
    is_remapped = any(code and Path(code.co_filename).stem in REMAPPING for code in codes)
    try:
        signature = inspect.signature(function).parameters.values()
        parameters = [[parameter.name, parameter.kind.name, default_of(parameter)] for parameter in signature]
    except (TypeError, ValueError):
        parameters = None
    return {"parameters": parameters, "is_opaque": is_remapped or not codes[-1]}


class Snapshot:
    """The modules and classes that can be reached from `paddle`, and their functions."""

    def __init__(self):
        self.namespaces, self.functions = {}, {}
        self._ids, self._taken, self._waiting = {}, set(), []
        self._submodules = defaultdict(list)
        for name in FILES:
            self._submodules[name.rpartition(".")[0]].append(name)
        self._results = {}

    def take(self):
        loaded = set(sys.modules)
        for name in FILES:
            with suppress(Exception):  # it needs another library, or a device
                importlib.import_module(name)
        paddle.enable_static()
        for path, call in RESULTS.items():
            function = pkgutil.resolve_name(path)
            self._results[self._id_of(function)] = self._id_of(type(call(function)))
        paddle.disable_static()
        self._id_of(paddle)
        while self._waiting:
            self._describe(*self._waiting.pop())
        return {
            "version": paddle.__version__,
            "namespaces": self.namespaces,
            "functions": self.functions,
            "results": self._results,
            "loaded": sorted(loaded & FILES.keys()),
            **flags_and_uses(),
        }

    def _id_of(self, value):
        """None for a plain value, and for a module, class or function of another library."""
        value = getattr(value, "__func__", value) if isinstance(value, types.MethodType) else value
        if type(value).__name__ == "instancemethod":  # pybind11's
            value = value.__func__
        if not callable(value) and not inspect.ismodule(value):
            return None
        is_native = inspect.isbuiltin(value) or inspect.ismethoddescriptor(value)
        if not is_paddles(value) and not (is_native and getattr(value, "__module__", None) is None):
            return None
        if id(value) not in self._ids:
            if inspect.ismodule(value):  # `core` takes the __name__ of libpaddle
                name = value.__spec__.name if value.__spec__ else value.__name__
            else:
                name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
            while name in self._taken:
                name += "'"
            self._taken.add(name)
            self._ids[id(value)] = name, value  # which keeps the value, and so its id
            self._waiting.append((name, value))
        return self._ids[id(value)][0]

    def _describe(self, name, value):
        if not inspect.ismodule(value) and not inspect.isclass(value):
            self.functions[name] = describe_function(value)
            return
        members = {}
        for member in sorted(dir(value)):
            if member.isidentifier() and (member == "__init__" or not member.startswith("__")):
                with suppress(Exception):
                    members[member] = None
                    members[member] = self._id_of(getattr(value, member))
        if inspect.isclass(value):
            members |= {field: None for kind in value.__mro__ for field in fields_of(kind) - members.keys()}
            static = [
                key for key in members if isinstance(inspect.getattr_static(value, key, 0), staticmethod)
            ]
            self.namespaces[name] = {"members": members, "static": static}
            return
        self.namespaces[name] = {
            "members": members,
            "modules": {child.rpartition(".")[2]: self._module(child) for child in self._submodules[name]},
            "in_source": sorted(set(names_in_source(tree_of(name))) - members.keys()),
        }

    def _module(self, name):
        if name in sys.modules:
            return self._id_of(sys.modules[name])
        self.namespaces[name] = {
            "members": dict.fromkeys(names_in_source(tree_of(name))),
            "modules": {child.rpartition(".")[2]: self._module(child) for child in self._submodules[name]},
        }
        return name


def flags_and_uses():
    text = "\n".join(path.read_text() for path in FILES.values() if path)
    flags = paddle.base.core.globals()
    return {
        "flags": sorted(flags.keys()),
        "flags_in_source": sorted(set(re.findall(r"""["'](FLAGS_\w+)["']""", text))),
        "native_uses": sorted(set(re.findall(r"\b(?:core|_C_ops|_legacy_C_ops)\.\w+", text))),
    }


if __name__ == "__main__":
    stay_offline()
    Path(sys.argv[1]).write_text(json.dumps(Snapshot().take()))
