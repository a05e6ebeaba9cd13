"""Which of a project's files may be loaded without an import statement."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

from legacy_migration.checker.analysis.dynamic_lookups import LOOKUP_FUNCTIONS
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.module_finder import module_name
from legacy_migration.checker.parsers.python_imports import IMPORT_FUNCTIONS
from legacy_migration.checker.parsers.python_names import last_name, text_of

_BY_PATH = {"run_path", "spec_from_file_location", "SourceFileLoader", "load_source", "exec"}
_BY_NAME = {*LOOKUP_FUNCTIONS, "run_module", "iter_modules", "walk_packages", "module_from_spec"}
_LISTS_MEMBERS = re.compile(r"\b(?:vars|dir|getmembers)\(|__dict__|__all__")
QUOTED_NAME = re.compile(r"""["']([\w.]+)(?=["':{%])""")


class DynamicImports:
    """The files of a project that load modules by path or by a computed name."""

    def __init__(self, index: ProjectIndex) -> None:
        self._index = index

    @cached_property
    def path_loaders(self) -> list[Path]:
        return [path for path, functions in self._loaders.items() if functions & _BY_PATH]

    @cached_property
    def lists_members(self) -> bool:
        """Whether a loader may take all that a module has."""
        return any(_LISTS_MEMBERS.search(self._index.python_texts[path]) for path in self._loaders)

    def loader_of(self, path: Path) -> Path | None:
        return next(self.loaders_of(path), None)

    def loaders_of(self, path: Path) -> Iterator[Path]:
        """The files that may load this one."""
        yield from (loader for loader in self.path_loaders if self._may_run(loader, path))
        yield from (loader for folder in path.parents for loader in self._name_loaders.get(folder, ()))
        if self._name_loaders and not self._module_names.isdisjoint((module_name(path), path.parent.name)):
            yield from chain.from_iterable(self._name_loaders.values())

    def _may_run(self, loader: Path, path: Path) -> bool:
        """A package's build script runs only a file that it names, to learn the version."""
        text = self._index.python_texts[loader]
        return loader.name != "setup.py" or "setuptools" not in text or path.stem in text

    @cached_property
    def _loaders(self) -> dict[Path, set[str]]:
        texts = self._index.python_texts.items()
        return {path: functions for path, text in texts if (functions := self._load_functions(path, text))}

    @cached_property
    def _name_loaders(self) -> dict[Path, list[Path]]:
        """The files that import computed names, by their folders."""
        loaders = defaultdict(list)
        for path, functions in self._loaders.items():
            if functions & _BY_NAME:
                loaders[path.parent].append(path)
        return dict(loaders)

    @cached_property
    def _module_names(self) -> set[str]:
        """The words of strings and configs that may name a module."""
        names: set[str] = set()
        for path, text in self._index.python_texts.items():
            for quoted in QUOTED_NAME.findall(text):
                if (path in self._name_loaders.get(path.parent, ()) or "." in quoted) and not quoted.endswith(
                    ".py"
                ):
                    names.update(quoted.split("."))
        return names.union(*(possible_modules(text) for _, text in self._index.other_texts()))

    def _load_functions(self, path: Path, text: str) -> set[str]:
        """The functions with which the file loads a module that it does not spell out."""
        words = {word for word in _BY_PATH | _BY_NAME if word in text}
        words = {word for word in words if re.search(rf"{word}\b(?<!\w{word})", text)}
        if "pydoc" not in text:
            words.discard("locate")  # a common name for other things
        if not words or not (code := self._index.parse_file(path).code):
            return words
        used = {alias.name for alias in code.of(ast.alias) if alias.asname}
        for node in code.names_and_attributes:
            name = last_name(node)
            if name in words and not (name in IMPORT_FUNCTIONS and _names_its_module(code.call_of(node))):
                used.add(name)
        return words & used


def possible_modules(config: str) -> list[str]:
    """A config's words, except the names of scripts and folders."""
    return re.findall(r"\b\w+\b(?!\.py\b|/)", config)


def _names_its_module(call: ast.Call | None) -> bool:
    if not call or not 0 < len(call.args) <= 3 or any(keyword.arg == "fromlist" for keyword in call.keywords):
        return False
    return bool(text_of(call.args[0])) or getattr(call.args[0], "id", None) == "__name__"
