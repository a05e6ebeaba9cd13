"""Which scripts a config is for, by the commands and files that name it, and which Engines those make."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.analysis.call_graph import AS_SCRIPT, CallGraphBuilder, Node, named
from legacy_migration.checker.analysis.dynamic_imports import DynamicImports
from legacy_migration.checker.analysis.engines import ENGINES, RUNTIME_ENGINE, EngineUsage
from legacy_migration.checker.analysis.flag_scope import HARMLESS_PACKAGES
from legacy_migration.checker.analysis.graphs import ancestors, descendants
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.symbols import Definition
from legacy_migration.checker.parsers.documents import Config
from legacy_migration.checker.parsers.text import real_path

_CONFIG_SUFFIX = re.compile(r"\.(?:ya?ml|jsonc?)\b")
_PATH_BACKWARDS = re.compile(r"[\w./${}%*+@-]*")
_COMPUTED = re.compile(r"\$?\{[^}]*\}|\$\w+|%s")
_SCRIPT = re.compile(r"(?<![\w./${}-])(?:([\w./${}-]+\.py)\b|-m +(?!paddle\b)([\w.]+))")
_MAX_PATH, _MAX_COMMAND = 300, 10_000  # characters that are searched before a suffix, and around a mention


class _Mention(NamedTuple):
    """A config's name in a file. In its parts, `*` stands for what is computed."""

    path: Path
    parts: tuple[str, ...]
    command: str  # the line, with those that backslashes join to it


class ConfigUsage:
    """The users of a project's configs. Wherever None is the answer, they are not all known."""

    def __init__(self, index: ProjectIndex, engines: EngineUsage, dynamic_imports: DynamicImports) -> None:
        self._index, self._engines, self._dynamic_imports = index, engines, dynamic_imports
        self._engines_of_script, self._scripts_of = cache(self._find_engines), cache(self._find_scripts)
        self.scripts_in = cache(lambda path: self._scripts_named(index.read(path).text, path))

    def engines_of(self, config: Config) -> set[str] | None:
        """The classes of the Engines in the jobs that use a config, or a command's options."""
        path, document = real_path(config.source.path), config.layers[0]
        if document.is_command:
            scripts = self._scripts_named(_command_at(config.source.text, document.root.start), path) or None
        else:
            scripts = self._scripts_of(path)
        classes = list(map(self._engines_of_script, scripts or ()))
        return None if scripts is None or None in classes else set().union(*filter(None, classes))

    def _find_scripts(self, config: Path) -> set[Path] | None:
        """Those of the configs that inherit from it count too."""
        scripts: set[Path] = set()
        queue = list(seen := {config})
        for current in queue:
            mentions = [
                mention for mention in self._mentions.get(current.name, ()) if _names(mention, current)
            ]
            if not (mentions := [mention for mention in mentions if mention.path != current]):
                return None
            for mention in *mentions, *(other for other in self._mentions["*"] if _names(other, current)):
                users = self._users(mention)
                if users == set() and _CONFIG_SUFFIX.fullmatch(mention.path.suffix):
                    queue += {mention.path} - seen
                    seen.add(mention.path)
                elif not users:
                    return None
                scripts.update(users or ())
        return scripts

    def _users(self, mention: _Mention) -> set[Path] | None:
        """The scripts in the mention's command. If that sets a variable, those of the whole file."""
        scripts = self._scripts_named(mention.command, mention.path)
        if scripts == set() and mention.path in self._index.python_texts:
            return ancestors([mention.path], self._index.import_graph)
        is_base = "_base_" in mention.command
        return self.scripts_in(mention.path) if scripts == set() and not is_base else scripts

    def _scripts_named(self, text: str, path: Path) -> set[Path] | None:
        scripts: set[Path] = set()
        for file, module in _SCRIPT.findall(text):
            parts = _parts(file or f"{module.replace('.', '/')}.py")
            same_name = self._by_name.get(parts[-1], ())
            if not (matches := {script for script in same_name if _ends_with(script, parts)}):
                return None
            # A command mostly starts in its own folder, or in one above.
            near = (folder.joinpath(*parts) for folder in path.parents)
            scripts |= next(({script} for script in near if script in matches), matches)
        return scripts

    def _find_engines(self, script: Path) -> set[str] | None:
        index, graph = self._index, self._index.import_graph
        code, files = index.parse_file(script).code, descendants([script], graph.get)
        if not code or not index.files.is_complete:
            return None
        call_graph, engine_calls = self._calls
        starts: list[Node] = [Definition(script, AS_SCRIPT)]
        if classes := set().union(
            *(engine_calls.get(node, ()) for node in descendants(starts, call_graph.get))
        ):
            return classes
        for imported in map(code.import_of, code.of(ast.alias)):  # an installed library may make an Engine
            is_known = imported.module.partition(".")[0] in HARMLESS_PACKAGES
            if not is_known and not index.files.finder.has_source(imported, script):
                return None
        return None if not files.isdisjoint(self._engine_loaders) or script in self._engines.files else set()

    @cached_property
    def _engine_loaders(self) -> set[Path]:
        return {loader for path in self._engines.files for loader in self._dynamic_imports.loaders_of(path)}

    @cached_property
    def _calls(self) -> tuple[dict[Node, list[Node]], dict[Node, set[str]]]:
        """Imports do not tell: PaddleFleetX's scripts without an Engine import the module that has one."""
        builder, classes = CallGraphBuilder(self._index.files.finder), {}
        for path in ancestors(self._engines.files, self._index.import_graph):
            if code := self._index.parse_file(path).code:
                builder.add(path, code, set(calls := code.calls(*ENGINES)))
                classes.update(
                    dict.fromkeys(list[Node](calls), self._engines.files.get(path, {RUNTIME_ENGINE}))
                )
        return named(builder.build()), classes

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        scripts = defaultdict(list)
        for path in self._index.python_texts:
            scripts[path.name].append(path)
        return scripts

    @cached_property
    def _mentions(self) -> dict[str, list[_Mention]]:
        """By the config's name, or by `*` if that is computed."""
        mentions = defaultdict(list)
        for path, text in chain(self._index.python_texts.items(), self._index.other_texts()):
            for mention in _mentions_in(text, path) if path.suffix != ".toml" else ():
                mentions["*" if "*" in mention.parts[-1] else mention.parts[-1]].append(mention)
        return mentions


def _mentions_in(text: str, path: Path) -> Iterator[_Mention]:
    for suffix in _CONFIG_SUFFIX.finditer(text):
        backwards = _PATH_BACKWARDS.match(text[max(0, suffix.start() - _MAX_PATH) : suffix.start()][::-1])
        if backwards and backwards[0].strip("./"):
            yield _Mention(path, _parts(backwards[0][::-1] + suffix[0]), _command_at(text, suffix.start()))


def _command_at(text: str, offset: int) -> str:
    before, after = text[max(0, offset - _MAX_COMMAND) : offset], text[offset : offset + _MAX_COMMAND]
    return before.replace("\\\n", " ").rpartition("\n")[2] + after.replace("\\\n", " ").partition("\n")[0]


def _parts(written: str) -> tuple[str, ...]:
    """The end of a path, after its last `..` or computed folder."""
    *folders, name = os.path.normpath(_COMPUTED.sub("*", written)).split("/")
    start = max((at + 1 for at, part in enumerate(folders) if part in ("", "..") or "*" in part), default=0)
    return *folders[start:], name


def _names(mention: _Mention, config: Path) -> bool:
    """A config that lies beside the mention takes the place of its namesakes."""
    if not _ends_with(config, mention.parts):
        return False
    beside = mention.path.parent.joinpath(*mention.parts)
    return "../" in mention.command or not os.path.isfile(beside) or real_path(beside) == config


def _ends_with(path: Path, parts: tuple[str, ...]) -> bool:
    return all(map(fnmatchcase, reversed(path.parts), reversed(parts)))
