"""The differences between Paddle 2.6.2 and 3.3.1, from tables that `make api-tables` generates.

docs/api-changes.md describes them. Each is read when it is first needed. In a path, "()" is a call's result.
"""

import json
import pkgutil
from collections.abc import Set
from functools import cache, lru_cache
from typing import Any, NamedTuple

_CACHED_PATHS = 50_000


@cache
def table(name: str) -> dict[str, Any]:
    entries: dict[str, Any] = json.loads(pkgutil.get_data(__name__, f"{name}.json") or b"")
    return entries


class Removal(NamedTuple):
    """The first part of a path that Paddle 3 lacks."""

    path: str  # up to that part, as it was spelled
    owner: str  # the table's name for its module or class
    name: str
    successor: str | None  # a path to the same function or class that both versions have
    is_in_other_builds: bool  # Paddle 3's own code still uses it, but the CPU wheel lacks it


class Function(NamedTuple):
    """A function in the tables of calls and of static programs."""

    key: str
    bound: int  # 1 if the call gives `self` by itself


def _step(owner: str | None, part: str, is_module: bool = False) -> str | None:
    entry = table("names").get(owner or "", {})
    members: dict[str, str] = entry.get("members", {})
    modules: dict[str, str] = entry.get("modules", {})
    if part.endswith("()"):  # a function's result, or an instance
        target = members.get(part) or members.get(part[:-2])
        return target if target and _is_class(target) else None
    # A package may have a function with the name of its module.
    return (is_module and modules.get(part)) or members.get(part) or modules.get(part)


def _is_class(owner: str) -> bool:
    return "is_class" in table("names")[owner]


@lru_cache(_CACHED_PATHS)
def find_removal(path: str, imported_parts: int = 1) -> Removal | None:
    """The first `imported_parts` of the path are imported as modules, and the others are attributes."""
    parts = path.split(".")
    owner: str | None = parts[0]
    for position, part in enumerate(parts[1:], 1):
        if not owner or not (entry := table("names").get(owner)):
            break
        name, is_module = part.rstrip("()"), position < imported_parts
        if name in entry.get("removed", ()) or (is_module and name in entry.get("removed_modules", ())):
            successor, builds = entry.get("successors", {}).get(name), entry.get("other_builds", ())
            return Removal(".".join([*parts[:position], name]), owner, name, successor, name in builds)
        owner = _step(owner, part, is_module)
    return None


def _owner_at(parts: list[str]) -> dict[str, Any]:
    owner = "paddle" if parts[:1] == ["paddle"] else None
    for part in parts[1:]:
        owner = _step(owner, part)
    entry: dict[str, Any] = table("names").get(owner or "", {})
    return entry


def removed_members(path: str) -> list[str]:
    return list(_owner_at(path.split(".")).get("removed", ()))


@lru_cache(_CACHED_PATHS)
def find_function(path: str) -> Function | None:
    """What a call of this path runs. For a class that is its `__init__`."""
    *parts, name = path.split(".")
    entry = _owner_at(parts)
    if key := entry.get("functions", {}).get(name):
        return Function(key, 0)
    if key := entry.get("methods", {}).get(name):
        return Function(key, int(parts[-1].endswith("()")))
    key = _constructor(entry.get("members", {}).get(name))
    return Function(key, 1) if key else None


def _constructor(owner: str | None) -> str | None:
    key: str | None = table("names").get(owner or "", {}).get("methods", {}).get("__init__")
    return key


class _Words(NamedTuple):
    """An entry of the table of names, by the words with which a file uses it."""

    removed: frozenset[str]
    owners: dict[str, list[str]]
    functions: dict[str, Function]
    words: frozenset[str]  # all of these


@cache
def _words_of(owner: str) -> _Words:
    entry = table("names")[owner]
    functions = {name: Function(key, 0) for name, key in entry.get("functions", {}).items()}
    functions |= {
        name: Function(key, 1) for name, key in entry.get("methods", {}).items() if name != "__init__"
    }
    owners: dict[str, list[str]] = {}
    for name, target in *entry.get("members", {}).items(), *entry.get("modules", {}).items():
        owners.setdefault(name.rstrip("()"), []).append(target)
        if not name.endswith("()") and (key := _constructor(target)):
            functions[name] = Function(key, 1)
    removed = frozenset([*entry.get("removed", ()), *entry.get("removed_modules", ())])
    return _Words(removed, owners, functions, removed.union(owners, functions))


class Reach(NamedTuple):
    """The removed names and the functions to which some paths lead, each with its last word."""

    removed: Set[str]
    functions: Set[tuple[str, Function]]
    variables: Set[str]  # the words that may stand for such a function with no dot before them


def within_reach(words: frozenset[str], starts: Set[str]) -> Reach:
    """From these modules and classes, by the words in any order."""
    removed, functions, waiting = set(), set(), list(seen := set(starts))
    for entry in map(_words_of, waiting):
        for word in entry.words & words:
            if word in entry.removed:
                removed.add(word)
            if word in entry.functions:
                functions.add((word, entry.functions[word]))
            for owner in entry.owners.get(word, ()):
                if owner not in seen:
                    seen.add(owner)
                    waiting.append(owner)
    return Reach(removed, functions, words)


@lru_cache(_CACHED_PATHS)
def along_path(path: str) -> tuple[Reach, Set[str], Set[str]]:
    """What the path itself meets, the classes on its way, and the modules that it may end at."""
    removed, functions, owners, classes = set(), set(), {"paddle"}, set()
    for name in path.split(".")[1:]:
        entries = list(map(_words_of, owners))
        removed |= {name for entry in entries if name in entry.removed}
        functions |= {(name, entry.functions[name]) for entry in entries if name in entry.functions}
        owners = {owner for entry in entries for owner in entry.owners.get(name, ())}
        classes |= set(filter(_is_class, owners))
    return Reach(removed, functions, set()), classes, owners - classes


class InBase(NamedTuple):
    """What 3.3.1's `paddle.base` has at a path."""

    missing: str | None  # the path up to its first part that does not exist
    is_module: bool = False


@lru_cache(_CACHED_PATHS)
def find_in_base(path: str, imported_parts: int = 2) -> InBase:
    parts = path.split(".")
    entry = table("base")["paddle.base"]
    for position, part in enumerate(parts[2:], 2):
        name, kind = part.rstrip("()"), "modules" if position < imported_parts else "members"
        targets = entry.get(kind, {})
        if name not in targets and position == imported_parts:  # `from package import module`
            targets = entry.get("modules", {})
        if name not in targets and not name.startswith("__"):
            return InBase(".".join([*parts[:position], name]))
        if not (entry := table("base").get(targets.get(name))):
            return InBase(None)
    return InBase(None, "modules" in entry)
