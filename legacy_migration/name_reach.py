"""Who may see a module's name: whether its import is unused, and whether a new one can shadow another.

Modules are known by their last names, so namesakes answer for each other.
"""

import ast
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import count, takewhile
from pathlib import Path

from legacy_migration.dynamic_imports import QUOTED, DynamicImports, possible_modules
from legacy_migration.graphs import reached, reaching
from legacy_migration.project import Project, module_of
from legacy_migration.sources import python_imports
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_lookups import open_scopes
from legacy_migration.sources.python_names import RUNTIME

# Ways to the globals of whichever module is loaded. Each begins with a literal, which makes the search quick.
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
class _Uses:
    """What a file does with the modules that it may have imported as objects, by their names."""

    variables: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    attributes: set[tuple[str, str]] = field(default_factory=set)
    passed_on: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    has_lookups: bool = True


class NameReach:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._uses, self._owners = cache(self._find_uses), cache(self._find_owners)
        self._open_scopes, self._taker = cache(open_scopes), cache(self._find_taker)
        self._package_user, self._is_defined = cache(self._find_package_user), cache(self._find_is_defined)
        self.free_name = cache(self._find_free_name)

    def hidden_use(self, code: Code, alias: ast.alias, name: str) -> str | None:
        """Why an import that its own file never names may still be needed."""
        is_global = alias in code.bound_to(code.tree, name)
        if (code.tree if is_global else code.scope[alias]) in self._open_scopes(code):
            return "the file looks names up at run time"
        if not is_global:
            return "it is an attribute of the class" if isinstance(code.scope[alias], ast.ClassDef) else None
        if code.source.path.stem == "__init__":
            return "the package's users may import it"
        if alias.asname == alias.name:
            return "the repeated name marks it as exported"
        if not self._project.is_complete:
            return "not all of the project's files could be read"
        for path in self._project.names_of(code.source.path):
            user = self._taker(module_of(path), name) or self._package_user(path)
            if user := user or self._project.once(DynamicImports).loader_of(path):
                return f"{os.path.relpath(user)} may use it"
            if path in self._beside_reflection:
                return "it runs with code that reads other modules' globals"
        return None

    def _find_free_name(self, code: Code, name: str) -> str:
        """For an import of the runtime's `name`. A star import passes over one with an underscore."""
        is_shared = self._is_shared(code, name)
        if not is_shared and name not in code.taken and not code.bound_to(code.tree, "*"):
            return name
        stem = "_" * is_shared + (f"Legacy{name}" if name[0].isupper() else f"legacy_{name}")
        candidates = (stem if number == 1 else f"{stem}{number}" for number in count(1))
        return next(
            local for local in candidates if local not in code.taken and not self._is_defined(name, local)
        )

    def _find_is_defined(self, name: str, local: str) -> bool:
        """Anywhere in the project, as something else."""
        word, same = re.compile(rf"\b{local}\b"), f"from {RUNTIME} import {name} as {local}"
        texts = (text for _, text in self._project.python_texts() if local in text)
        return any(same not in text and word.search(text) for text in texts)

    def _is_shared(self, code: Code, name: str) -> bool:
        project = self._project
        if self._open_scopes(code) or code.source.path.stem == "__init__" or not project.is_complete:
            return True
        if any(isinstance(code.scope[alias], ast.ClassDef) for alias in code.of(ast.alias)):
            return True
        dynamic, paths = project.once(DynamicImports), project.names_of(code.source.path)
        if dynamic.lists_members and any(map(dynamic.loader_of, paths)):
            return True
        return any(
            self._taker(module, name)
            or any(wanted.name == "*" for _, wanted in project.importers(module))
            or any(module in project.read(path).text for path in dynamic.path_loaders)
            for module in map(module_of, paths)
        )

    def _find_taker(self, module: str, name: str) -> Path | None:
        """A file that may get the name from the module, also by way of others that pass it on."""
        waiting = list(seen := {(module, name)})
        for module, name in waiting:
            if taker := self._owners(name).get(module) or self._other_importers.get(module):
                return taker
            for path, wanted in self._project.importers(module):
                if wanted.name in (name, "__dict__"):
                    return path
                if (passed := self._passed_on(path, wanted, module, name)) is None:
                    return path
                if path.stem == "__init__" and passed - {module}:  # for the package's users
                    return path
                new = {(module_of(path), variable) for variable in passed} - seen
                seen |= new
                waiting += new
        return None

    def _passed_on(
        self, path: Path, wanted: python_imports.Import, module: str, name: str
    ) -> set[str] | None:
        """The importer's variables that lead to the name, or None if it may use the name itself."""
        if wanted.name not in (None, "*", module):
            return set()
        uses = self._uses(path)
        if uses.has_lookups or module in uses.passed_on or (module, name) in uses.attributes:
            return None
        if wanted.name != "*":
            return uses.variables.get(module)
        return None if name in uses.loaded else {name}

    def _find_package_user(self, path: Path) -> Path | None:
        """A file that imports one of its packages, and may come to it by attributes."""
        folders = takewhile(lambda folder: folder.parent not in self._project.outside, path.parents)
        names = [module_of(path)]
        for package in (folder.name for folder in folders):
            names.append(package)
            for importer, wanted in self._project.importers(package):
                if wanted.name == package or (wanted.name in (None, "*") and wanted.module.endswith(package)):
                    uses = self._uses(importer)
                    if uses.has_lookups or not uses.passed_on.isdisjoint(names):
                        return importer
        return None

    def _find_uses(self, path: Path) -> _Uses:
        if not (code := self._project.parse(path).code):
            return _Uses()
        uses = _Uses(loaded=code.loaded, has_lookups=code.tree in open_scopes(code))
        modules = defaultdict(set)
        for alias in code.of(ast.alias):
            parts = alias.name.split(".")
            modules[alias.asname or parts[0]].add(parts[-1] if alias.asname else parts[0])
            for part in parts:
                uses.variables[part].add(alias.asname or parts[0])
        for loaded in python_imports.loaded_by_call(code.source.text):
            uses.passed_on.update(loaded.split("."))
        for node in code.names_and_attributes:
            user = code.parent[node]
            if isinstance(node, ast.Attribute):
                meant = {node.attr}
            else:
                meant = modules[node.id] if code.bindings(node) else {node.id}  # a star may bring it
            for module in meant:
                if isinstance(user, ast.Attribute) and not user.attr.startswith(("__dict", "__getattr")):
                    uses.attributes.add((module, user.attr))
                elif getattr(user, "func", None) is not node and isinstance(node.ctx, ast.Load):
                    uses.passed_on.add(module)
        return uses

    def _find_owners(self, name: str) -> dict[str, Path]:
        """The modules with which a dotted path or a config pairs the name."""
        owners: dict[str, Path] = {}
        dotted = re.compile(rf"{name}\b(?<=[.:]{name})")
        for path, text in self._project.python_texts():
            if name not in text:
                continue
            if f'"{name}"' in text or f"'{name}'" in text:  # a config that is written in Python
                owners.update((quoted.rpartition(".")[2], path) for quoted in QUOTED.findall(text))
            for match in dotted.finditer(text):
                owners.setdefault(
                    re.split(r"\W", text[max(0, match.start() - 80) : match.start() - 1])[-1], path
                )
        for path, text in self._project.other_texts():
            if name in text and re.search(rf"\b{name}\b", text):
                owners.update(dict.fromkeys(possible_modules(text), path))
        return owners

    @cached_property
    def _other_importers(self) -> dict[str, Path]:
        """The notebooks and commands that import all of a module."""
        return {
            re.split("[./]", module.split()[0])[-1]: path
            for path, text in self._project.other_texts()
            if "import" in text or "%run" in text
            for groups in _IMPORT_IN_TEXT.findall(text)
            for module in "".join(groups).split(",")
        }

    @cached_property
    def _beside_reflection(self) -> set[Path]:
        """The files that share a process with code which reads other modules' globals."""
        project = self._project
        readers = [
            path for path, text in project.python_texts() if any(way.search(text) for way in _REFLECTION)
        ]
        readers += [path for path, _ in project.importers("__main__")]
        readers += [path for path, wanted in project.importers("modules") if wanted.module == "sys"]
        if not readers:
            return set()
        return reached(reaching(readers, project.imports), lambda path: project.imports.get(path, ()))
