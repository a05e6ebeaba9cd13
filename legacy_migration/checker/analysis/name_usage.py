"""Who may see a module's name: whether its import is unused, and whether a new name can shadow another.

Modules are known by the last part of their names, so a use of one counts for all of the same name.
"""

import ast
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import count
from pathlib import Path

from legacy_migration.checker.analysis.dynamic_imports import QUOTED_NAME, DynamicImports, possible_modules
from legacy_migration.checker.analysis.dynamic_lookups import scopes_with_lookups
from legacy_migration.checker.analysis.graphs import ancestors, descendants
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.module_finder import module_name
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_imports import Import, modules_loaded_by_call
from legacy_migration.checker.parsers.python_names import RUNTIME

# Ways to the globals of any loaded module. Each begins with a literal, which makes the search quick.
_REFLECTION = [
    re.compile(pattern)
    for pattern in (
        r"f_globals|f_locals",
        r"__globals__",
        r"getmodule\(",
        r"""sys\.modules(?:\[|\.get\(|\.values|\.items)(?!\s*(?:__name__|["'](?!__main__)[\w.]+["'])\s*[\]),])""",
        r"""__main__(?<=\(["']__main__)""",
    )
]
_IMPORT_IN_TEXT = re.compile(
    r"from +([\w.]+) +import *\*|import +([\w.]+(?:(?: +as +\w+)?, *[\w.]+)*)"
    r"|%run +(?:-\w+ +)*([\w./]+?)(?:\.py)?(?![\w./])"
)


@dataclass
class _ModuleUses:
    """What a file does with the module objects that it may have imported, by the modules' names."""

    variables: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    attributes: set[tuple[str, str]] = field(default_factory=set)
    passed_on: set[str] = field(default_factory=set)
    used_names: set[str] = field(default_factory=set)
    has_lookups: bool = True


class NameUsage:
    """An analysis of which files may use a module's top-level names."""

    def __init__(self, index: ProjectIndex, dynamic_imports: DynamicImports) -> None:
        self._index, self._dynamic_imports = index, dynamic_imports
        self._module_uses, self._mentions = cache(self._find_module_uses), cache(self._find_mentions)
        self._user, self._package_user = cache(self._find_user), cache(self._find_package_user)
        self._scopes_with_lookups, self._is_defined = cache(scopes_with_lookups), cache(self._find_is_defined)
        self.free_name = cache(self._find_free_name)

    def reason_to_keep(self, code: PythonCode, alias: ast.alias, name: str) -> str | None:
        """Why an import that its file never names may still be needed."""
        is_global = alias in code.bound_to(code.tree, name)
        if (code.tree if is_global else code.scope[alias]) in self._scopes_with_lookups(code):
            return "the file looks names up at run time"
        if not is_global:
            return "it is an attribute of the class" if isinstance(code.scope[alias], ast.ClassDef) else None
        if code.source.path.stem == "__init__":
            return "the package's users may import it"
        if alias.asname == alias.name:
            return "the repeated name marks it as exported"
        if not self._index.files.is_complete:
            return "not all of the project's files could be read"
        for path in self._index.files.names_of(code.source.path):
            user = self._user(module_name(path), name) or self._package_user(path)
            if user := user or self._dynamic_imports.loader_of(path):
                return f"{os.path.relpath(user)} may use it"
            if path in self._runs_with_reflection:
                return "it runs with code that reads other modules' globals"
        return None

    def _find_free_name(self, code: PythonCode, name: str) -> str:
        """The local name under which to import the runtime's `name`. Star imports skip a leading `_`."""
        is_visible = self._is_visible_elsewhere(code, name)
        if not is_visible and name not in code.taken and not code.bound_to(code.tree, "*"):
            return name
        stem = "_" * is_visible + (f"Legacy{name}" if name[0].isupper() else f"legacy_{name}")
        names = (stem if number == 1 else f"{stem}{number}" for number in count(1))
        return next(local for local in names if local not in code.taken and not self._is_defined(name, local))

    def _find_is_defined(self, name: str, local: str) -> bool:
        """Whether any file uses `local` for something other than the runtime's `name`."""
        word, same = re.compile(rf"\b{local}\b"), f"from {RUNTIME} import {name} as {local}"
        texts = self._index.python_texts.values()
        return any(local in text and same not in text and word.search(text) for text in texts)

    def _is_visible_elsewhere(self, code: PythonCode, name: str) -> bool:
        index, dynamic = self._index, self._dynamic_imports
        is_package = code.source.path.stem == "__init__"
        if is_package or self._scopes_with_lookups(code) or not index.files.is_complete:
            return True
        if any(isinstance(code.scope[alias], ast.ClassDef) for alias in code.of(ast.alias)):
            return True
        paths = index.files.names_of(code.source.path)
        return (dynamic.lists_members and any(map(dynamic.loader_of, paths))) or any(
            self._user(module, name)
            or any(imported.name == "*" for _, imported in index.importers(module))
            or any(module in index.python_texts[path] for path in dynamic.path_loaders)
            for module in map(module_name, paths)
        )

    def _find_user(self, module: str, name: str) -> Path | None:
        """A file that may get the name from the module, also through others that pass it on."""
        queue = list(seen := {(module, name)})
        for module, name in queue:
            if user := self._mentions(name).get(module) or self._non_python_importers.get(module):
                return user
            for path, imported in self._index.importers(module):
                if (variables := self._variables_leading_to(path, imported, module, name)) is None:
                    return path
                if path.stem == "__init__" and variables - {module}:  # the package's users may take them
                    return path
                new = {(module_name(path), variable) for variable in variables} - seen
                seen |= new
                queue += new
        return None

    def _variables_leading_to(self, path: Path, imported: Import, module: str, name: str) -> set[str] | None:
        """The importer's variables that lead to the name, or None if it may use the name itself."""
        if imported.name in (name, "__dict__"):
            return None
        if imported.name not in (None, "*", module):
            return set()
        uses = self._module_uses(path)
        if uses.has_lookups or module in uses.passed_on or (module, name) in uses.attributes:
            return None
        if imported.name != "*":
            return uses.variables.get(module)
        return None if name in uses.used_names else {name}

    def _find_package_user(self, path: Path) -> Path | None:
        """A file that imports one of the module's packages, and may get to it by attributes."""
        names = [module_name(path)]
        for package in self._index.files.package_names(path):
            names.append(package)
            for importer, (module, name) in self._index.importers(package):
                if name == package or (name in (None, "*") and module.endswith(package)):
                    uses = self._module_uses(importer)
                    if uses.has_lookups or not uses.passed_on.isdisjoint(names):
                        return importer
        return None

    def _find_module_uses(self, path: Path) -> _ModuleUses:
        if not (code := self._index.parse_file(path).code):
            return _ModuleUses()
        uses = _ModuleUses(used_names=code.used_names, has_lookups=code.tree in scopes_with_lookups(code))
        modules_by_variable = defaultdict(set)
        for alias in code.of(ast.alias):
            parts = alias.name.split(".")
            modules_by_variable[alias.asname or parts[0]].add(parts[-1] if alias.asname else parts[0])
            for part in parts:
                uses.variables[part].add(alias.asname or parts[0])
        for module in modules_loaded_by_call(code.source.text):
            uses.passed_on.update(module.split("."))
        for node in code.names_and_attributes:
            user = code.parent[node]
            if isinstance(node, ast.Attribute):
                modules = {node.attr}
            else:  # an unbound name may come from a star import
                modules = modules_by_variable[node.id] if code.bindings(node) else {node.id}
            if isinstance(user, ast.Attribute) and not user.attr.startswith(("__dict", "__getattr")):
                uses.attributes.update((module, user.attr) for module in modules)
            elif not code.call_of(node) and isinstance(node.ctx, ast.Load):
                uses.passed_on |= modules
        return uses

    def _find_mentions(self, name: str) -> dict[str, Path]:
        """The modules with which a dotted path or a config pairs the name, each with a file that does."""
        mentions: dict[str, Path] = {}
        dotted = re.compile(rf"{name}\b(?<=[.:]{name})")
        for path in self._index.files_with(name):
            text = self._index.python_texts[path]
            if f'"{name}"' in text or f"'{name}'" in text:  # a config that is written in Python
                mentions.update((quoted.rpartition(".")[2], path) for quoted in QUOTED_NAME.findall(text))
            for match in dotted.finditer(text):
                before = text[max(0, match.start() - 80) : match.start() - 1]
                mentions.setdefault(re.split(r"\W", before)[-1], path)
        for path, text in self._index.other_texts():
            if name in text and re.search(rf"\b{name}\b", text):
                mentions.update(dict.fromkeys(possible_modules(text), path))
        return mentions

    @cached_property
    def _non_python_importers(self) -> dict[str, Path]:
        """The notebooks and commands that import all of a module, by that module."""
        return {
            re.split("[./]", module.split()[0])[-1]: path
            for path, text in self._index.other_texts()
            if "import" in text or "%run" in text
            for groups in _IMPORT_IN_TEXT.findall(text)
            for module in "".join(groups).split(",")
        }

    @cached_property
    def _runs_with_reflection(self) -> set[Path]:
        """The files that share a process with code which reads other modules' globals."""
        index, texts = self._index, self._index.python_texts.items()
        readers = [path for path, text in texts if any(pattern.search(text) for pattern in _REFLECTION)]
        readers += [path for path, _ in index.importers("__main__")]
        readers += [path for path, imported in index.importers("modules") if imported.module == "sys"]
        graph = index.import_graph if readers else {}
        return descendants(ancestors(readers, graph), graph.get)
