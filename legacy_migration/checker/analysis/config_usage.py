"""Which scripts a config is for, by the commands and files that name it, and which Engines those make."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.analysis.call_graph import AS_SCRIPT, CallGraphBuilder, Node, named
from legacy_migration.checker.analysis.dynamic_imports import DynamicImports
from legacy_migration.checker.analysis.engines import ENGINES, RUNTIME_ENGINE, EngineUsage
from legacy_migration.checker.analysis.flag_scope import HARMLESS_PACKAGES
from legacy_migration.checker.analysis.graphs import ancestors, descendants, reverse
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
    """A config's name in a file."""

    path: Path
    written: str  # with `*` for what is computed
    text: str  # of the whole file
    offset: int

    @property
    def command(self) -> str:
        return _command_at(self.text, self.offset)


class ConfigUsage:
    """The users of a project's configs. Wherever None is the answer, they are not all known."""

    def __init__(self, index: ProjectIndex, engines: EngineUsage, dynamic_imports: DynamicImports) -> None:
        self._index, self._engines, self._dynamic_imports = index, engines, dynamic_imports
        self._engines_of_script, self._scripts_of = cache(self._find_engines), cache(self._find_scripts)
        self._mentions_by_target = cache(self._find_mentions_by_target)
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
            by_target = self._mentions_by_target(current.name)
            unresolved = (
                mention for mention in by_target.get(None, ()) if _ends_with(current, mention.written)
            )
            mentions = [
                mention for mention in (*by_target.get(current, ()), *unresolved) if mention.path != current
            ]
            if not mentions:
                return None
            mentions += [mention for mention in self._mentions["*"] if _ends_with(current, mention.written)]
            for mention in mentions:
                users = self._users(mention)
                if users == set() and _CONFIG_SUFFIX.fullmatch(mention.path.suffix):
                    queue += {mention.path} - seen
                    seen.add(mention.path)
                elif not users:
                    return None
                scripts.update(users or ())
        return scripts

    def _find_mentions_by_target(self, name: str) -> dict[Path | None, list[_Mention]]:
        by_target = defaultdict(list)
        for mention in self._mentions.get(name, ()):
            by_target[_nearest(mention.written, mention.path)].append(mention)
        return by_target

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
            written = _COMPUTED.sub("*", file) or f"{module.replace('.', '/')}.py"
            if (near := _nearest(written, path)) and near in self._index.python_texts:
                scripts.add(near)
                continue
            same_name = self._by_name.get(os.path.basename(written), ())
            if not (matches := {script for script in same_name if _ends_with(script, written)}):
                return None
            scripts |= matches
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
        # The calls tell about what is imported, unless the script itself looks it up by a computed name.
        loaded = (engine for path in files for engine in self._loaded_engines.get(path, ()))
        if script in self._engines.files or script in self._loaded_engines or not files.issuperset(loaded):
            return None
        return set()

    @cached_property
    def _loaded_engines(self) -> dict[Path, list[Path]]:
        """The files with an Engine that each file may load by a computed name or path."""
        return reverse({path: set(self._dynamic_imports.loaders_of(path)) for path in self._engines.files})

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
                name = os.path.basename(mention.written)
                mentions["*" if "*" in name else name].append(mention)
        return mentions


def _mentions_in(text: str, path: Path) -> Iterator[_Mention]:
    for suffix in _CONFIG_SUFFIX.finditer(text):
        backwards = _PATH_BACKWARDS.match(text[max(0, suffix.start() - _MAX_PATH) : suffix.start()][::-1])
        if backwards and backwards[0].strip("./"):
            yield _Mention(path, _COMPUTED.sub("*", backwards[0][::-1] + suffix[0]), text, suffix.start())


def _command_at(text: str, offset: int) -> str:
    """The line, with those that backslashes join to it."""
    before, after = text[max(0, offset - _MAX_COMMAND) : offset], text[offset : offset + _MAX_COMMAND]
    return before.replace("\\\n", " ").rpartition("\n")[2] + after.replace("\\\n", " ").partition("\n")[0]


def _nearest(written: str, mentioning: Path) -> Path | None:
    """A command mostly starts in its own folder, or in one above."""
    candidates = (folder / written for folder in mentioning.parents)
    return next((real_path(path) for path in candidates if os.path.isfile(path)), None)


def _ends_with(path: Path, written: str) -> bool:
    """Only what follows the last `..` or computed folder counts."""
    *folders, name = os.path.normpath(written).split("/")
    known = takewhile(lambda folder: folder not in ("", "..") and "*" not in folder, reversed(folders))
    return all(map(fnmatchcase, reversed(path.parts), [name, *known]))
