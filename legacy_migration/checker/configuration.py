"""`[tool.legacy-migration]` in pyproject.toml. Each file gets the nearest one, and options win over it."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from legacy_migration.checker.discovery import patterns
from legacy_migration.checker.options import FORMATS
from legacy_migration.checker.parsers.text import Source, SourceError, real_path
from legacy_migration.checker.rules import RULES
from legacy_migration.checker.rules.unchecked_file import UNCHECKED_FILE
from legacy_migration.errors import MigrationError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_NAME, _MISSPELLED = "legacy-migration", "legacy_migration"


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


_RULE_LIST, _PATTERN_LIST = 'a list of rules, such as ["fluid"]', 'a list of patterns, such as ["old/"]'
# Each key with a test of its value, and what that must be.
_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "select": (_is_texts, _RULE_LIST),
    "ignore": (_is_texts, _RULE_LIST),
    "exclude": (_is_texts, _PATTERN_LIST),
    "extend-exclude": (_is_texts, _PATTERN_LIST),
    "per-file-ignores": (
        lambda value: isinstance(value, dict) and all(map(_is_texts, value.values())),
        'a table of quoted patterns with their rules, such as {"tests/*" = ["fluid"]}',
    ),
    "respect-gitignore": (lambda value: isinstance(value, bool), "true or false"),
    "format": (lambda value: value in FORMATS, " or ".join(f'"{name}"' for name in FORMATS)),
}


class Configuration:
    """One table's settings under the command line's options. Its patterns start at its folder."""

    def __init__(self, table: Mapping[str, Any], path: Path, arguments: Namespace) -> None:
        self._folder, name = real_path(path.parent), os.path.relpath(path)
        for key, value in table.items():
            _require_valid(key, value, name)
        selected = rule_ids(table.get("select", ["ALL"]), f"{name}: select: ")
        ignored = rule_ids(table.get("ignore", ()), f"{name}: ignore: ")
        if arguments.select:
            selected, ignored = rule_ids(arguments.select), []
        # unchecked-file stays selected, or a file that the selected rules could not read would pass.
        self._ignored = frozenset(RULES.keys() - {*selected, UNCHECKED_FILE.id})
        self._ignored |= {*ignored, *rule_ids(arguments.ignore)}
        excluded = [
            *(() if arguments.exclude else table.get("exclude", ())),
            *table.get("extend-exclude", ()),
        ]
        self._excluded = patterns(excluded, f"{name}: exclude: ")
        where = f"{name}: per-file-ignores: "
        self._per_file = [
            (patterns([pattern.removeprefix("!")], where), pattern.startswith("!"), rule_ids(rules, where))
            for pattern, rules in table.get("per-file-ignores", {}).items()
        ]
        self.respects_gitignore: bool = table.get("respect-gitignore", True) and not arguments.no_gitignore
        self.format: str = arguments.format or table.get("format", "text")

    def excludes(self, path: Path, is_folder: bool) -> bool:
        return self._matches(self._excluded, path, is_folder)

    def ignored_rules(self, path: Path) -> frozenset[str]:
        return self._ignored.union(
            *(rules for spec, is_negated, rules in self._per_file if self._matches(spec, path) != is_negated)
        )

    def _matches(self, spec: GitIgnoreSpec, path: Path, is_folder: bool = False) -> bool:
        """As in git, a pattern that matches a folder holds for all that is in it."""
        if not spec.patterns:
            return False
        relative = Path(os.path.relpath(real_path(path.parent) / path.name, self._folder))
        folders = (f"{folder}/" for folder in relative.parents[:-1])
        return any(map(spec.match_file, [f"{relative}{'/' * is_folder}", *folders]))


class Configurations:
    """The configuration of each folder."""

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._nearest = cache(self._find_nearest)
        self._in_folder = cache(lambda folder: self._nearest(real_path(folder)))
        self._default = Configuration({}, Path("pyproject.toml"), arguments)
        if path := arguments.config:
            if (table := _table_in(path)) is None:
                raise MigrationError(
                    path, f"it has no [tool.{_NAME}]", "Add that table, or name another file"
                )
            self._default = Configuration(table, path, arguments)
        first = arguments.paths[0]
        self.of_run = self._in_folder(first if os.path.isdir(first) else first.parent)

    def excludes(self, path: Path, is_folder: bool) -> bool:
        return self._in_folder(path.parent).excludes(path, is_folder)

    def ignored_rules(self, path: Path) -> frozenset[str]:
        return self._in_folder(path.parent).ignored_rules(path)

    def _find_nearest(self, folder: Path) -> Configuration:
        if self._arguments.config or self._arguments.isolated:
            return self._default
        path = folder / "pyproject.toml"
        if os.path.isfile(path) and (table := _table_in(path)) is not None:
            return Configuration(table, path, self._arguments)
        return self._default if folder == folder.parent else self._nearest(folder.parent)


def rule_ids(lists: Iterable[str], where: str = "") -> list[str]:
    """Each item may hold several, between commas."""
    names = [name.strip() for names in lists for name in names.split(",")]
    for name in names:
        if name not in RULES and name != "ALL":
            remedy = f"{_suggestion(name, RULES)}`legacy-migration rules` lists them"
            raise MigrationError(f"{where}{name!r}", "there is no such rule", remedy)
    return list(RULES) if "ALL" in names else names


def _table_in(path: Path) -> dict[str, Any] | None:
    """A file that does not name this tool is not parsed: it may be test data that is broken on purpose."""
    name = os.path.relpath(path)
    try:
        text = Source.read(path).text
        tools = tomllib.loads(text).get("tool") if _NAME in text or _MISSPELLED in text else None
    except (SourceError, tomllib.TOMLDecodeError, RecursionError) as error:
        cause = str(error) if isinstance(error, SourceError) else f"its TOML is not valid ({error})"
        raise MigrationError(name, cause, "Repair it, or do without it by --isolated") from None
    if not isinstance(tools, dict):
        return None
    if _MISSPELLED in tools or not isinstance(table := tools.get(_NAME), dict | None):
        raise MigrationError(name, "the settings are not in their table", f"Put them under [tool.{_NAME}]")
    return table


def _require_valid(key: str, value: object, name: str) -> None:
    if key not in _KEYS:
        remedy = f"{_suggestion(key, _KEYS)}The settings are {', '.join(_KEYS)}"
        raise MigrationError(f"{name}: {key}", f"[tool.{_NAME}] has no such setting", remedy)
    is_valid, expected = _KEYS[key]
    if not is_valid(value):
        raise MigrationError(f"{name}: {key}", "its value is of the wrong kind", f"Write {expected}")


def _suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {match}? " for match in get_close_matches(name, list(known), n=1))
