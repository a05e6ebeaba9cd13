"""Which of a project's files may be loaded without an import statement."""

import ast
import re
from functools import cached_property
from itertools import chain
from pathlib import Path

from legacy_migration.project import Project, module_of
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_imports import IMPORTERS
from legacy_migration.sources.python_lookups import LOADERS
from legacy_migration.sources.python_names import text_of

_PATH_LOADERS = {"run_path", "spec_from_file_location", "SourceFileLoader", "load_source", "exec"}
_NAME_LOADERS = {*LOADERS, "run_module", "iter_modules", "walk_packages", "module_from_spec"}
_LOADERS = _PATH_LOADERS | _NAME_LOADERS
_LISTING = re.compile(r"\b(?:vars|dir|getmembers)\(|__dict__|__all__")
QUOTED = re.compile(r"""["']([\w.]+)(?=["':{%])""")


class DynamicImports:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.path_loaders: list[Path] = []  # the files that run Python by its path
        self._name_loaders: dict[Path, Path] = {}  # those that import computed names, by their folders
        self._build_scripts: dict[Path, str] = {}  # their texts
        self.lists_members = False  # a loader may take all that a module has
        for path, text in project.python_texts():
            used = self._loaders_in(path, text)
            self.lists_members |= bool(used and _LISTING.search(text))
            if used & _PATH_LOADERS:
                self.path_loaders.append(path)
                if path.name == "setup.py" and "setuptools" in text:
                    self._build_scripts[path] = text
            if used & _NAME_LOADERS:
                self._name_loaders[path] = self._name_loaders[path.parent] = path

    def loader_of(self, path: Path) -> Path | None:
        """A file that may load this one."""
        above = [self._name_loaders[folder] for folder in path.parents if folder in self._name_loaders]
        by_path = (loader for loader in self.path_loaders if self._may_run(loader, path))
        if loader := next(chain(by_path, above), None):
            return loader
        if self._name_loaders and not self._module_names.isdisjoint((module_of(path), path.parent.name)):
            return next(iter(self._name_loaders.values()))
        return None

    def _may_run(self, loader: Path, path: Path) -> bool:
        """A package's build script runs a file that it names, to learn the version."""
        return loader not in self._build_scripts or path.stem in self._build_scripts[loader]

    @cached_property
    def _module_names(self) -> set[str]:
        """The words of strings and configs that may name a module."""
        names: set[str] = set()
        for path, text in self._project.python_texts():
            for quoted in QUOTED.findall(text):
                if (path in self._name_loaders or "." in quoted) and not quoted.endswith(".py"):
                    names.update(quoted.split("."))
        return names.union(*(possible_modules(text) for _, text in self._project.other_texts()))

    def _loaders_in(self, path: Path, text: str) -> set[str]:
        """`legacy-migration run` loads one script, and nothing after it."""
        words = {word for word in _LOADERS if word in text and re.search(rf"{word}\b(?<!\w{word})", text)}
        if "pydoc" not in text:
            words.discard("locate")  # a common name for other things
        if not words or path.parent.name == "legacy_migration":
            return set()
        if not (code := self._project.parse(path).code):
            return words
        used = {alias.name for alias in code.of(ast.alias) if alias.asname}
        for node in code.names_and_attributes:
            name = node.id if isinstance(node, ast.Name) else node.attr
            if name in words and not (name in IMPORTERS and _is_given_known_module(code, node)):
                used.add(name)
        return words & used


def possible_modules(config: str) -> list[str]:
    """Its words, but for the names of scripts and folders."""
    return re.findall(r"\b\w+\b(?!\.py\b|/)", config)


def _is_given_known_module(code: Code, function: ast.AST) -> bool:
    call = code.parent[function]
    if not isinstance(call, ast.Call) or call.func is not function or not call.args:
        return False
    if len(call.args) > 3 or any(keyword.arg == "fromlist" for keyword in call.keywords):
        return False
    return bool(text_of(call.args[0])) or getattr(call.args[0], "id", None) == "__name__"
