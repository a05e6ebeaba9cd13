"""Settings as a tree: a document of YAML or JSON, or the options of one command."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from legacy_migration.checker.parsers.edits import TreeChange
from legacy_migration.checker.parsers.text import Source, SourceError

Keys = tuple[str, ...]
MAX_DEPTH = 100


@dataclass(eq=False)
class Value:
    """A scalar, a mapping, or a list whose keys are its indexes."""

    start: int
    end: int
    text: str | None = None  # of a scalar that is not computed
    entries: "list[Entry] | None" = None
    is_list: bool = False
    has_commas: bool = False
    notation: object = None  # how it is written, such as its tag and its quotes

    @cached_property
    def fields(self) -> "dict[str, Entry]":
        """The entries by their keys, with those that YAML's `<<` merges in."""
        merged: dict[str, Entry] = {}
        for entry in self.entries or ():
            if entry.key == "<<":
                listed = entry.value.entries if entry.value.is_list else [entry]
                for base in reversed(listed or ()):
                    merged |= base.value.fields
        return merged | {entry.key: entry for entry in self.entries or () if entry.key != "<<"}


class Entry(NamedTuple):
    """A key of a mapping or an index of a list, with its value."""

    key: str
    start: int
    end: int  # an alias ends where it stands, and its value where that was written
    value: Value


class Setting(NamedTuple):
    """An entry with the keys that lead to it."""

    source: Source
    keys: Keys
    entry: Entry
    parent: "Setting | None" = None
    position: int = 0  # among the parent's entries

    @property
    def text(self) -> str | None:
        return self.entry.value.text

    @property
    def is_on(self) -> bool:
        return (self.text or "").lower() in ("true", "yes", "on", "1")


@dataclass(eq=False)
class Document:
    """A document of YAML or JSON, or the options of one command."""

    source: Source
    root: Value
    is_command: bool = False

    @cached_property
    def settings(self) -> list[Setting]:
        """A mapping or list that aliases repeat is visited once, where it is written."""
        return list(self._below(Setting(self.source, (), Entry("", 0, 0, self.root)), set()))

    @cached_property
    def by_key(self) -> dict[str, list[Setting]]:
        index = defaultdict(list)
        for setting in self.settings:
            index[setting.entry.key].append(setting)
        return dict(index)

    def _below(self, parent: Setting, seen: set[Value]) -> Iterator[Setting]:
        seen.add(parent.entry.value)
        for position, entry in enumerate(parent.entry.value.entries or ()):
            yield (setting := Setting(self.source, (*parent.keys, entry.key), entry, parent, position))
            if entry.value.entries and entry.value not in seen:
                yield from self._below(setting, seen)


@dataclass
class Config:
    """A document, followed by those that it inherits from as in PaddleFleetX."""

    layers: list[Document]
    failure: SourceError | None = None  # why a base is missing

    @property
    def source(self) -> Source:
        return self.layers[0].source

    def get(self, *keys: str) -> Setting | None:
        for layer in self.layers:
            entry, is_final = _look_up(layer, keys)
            if is_final:
                return entry and Setting(layer.source, keys, entry)
        return None

    def get_reportable(self, *keys: str) -> Setting | None:
        """As `get`, but for a command only its options: the config that it names is checked by itself."""
        setting = self.get(*keys)
        is_foreign = setting and self.layers[0].is_command and setting.source is not self.source
        return None if is_foreign else setting

    def find_reportable(self, key: str) -> Iterator[Setting]:
        """As `get_reportable`, for a key at any depth."""
        for depth, layer in enumerate(self.layers[:1] if self.layers[0].is_command else self.layers):
            for setting in layer.by_key.get(key, ()):
                if not any(_look_up(nearer, setting.keys)[1] for nearer in self.layers[:depth]):
                    yield setting


def _look_up(layer: Document, keys: Keys) -> tuple[Entry | None, bool]:
    """The entry, and whether that is the answer whatever the layer's bases hold."""
    value, entry, replaces = layer.root, None, False
    for key in keys:
        inherited = value.fields.get("_inherited_")
        replaces |= value.entries is None or value.is_list
        replaces |= bool(inherited and (inherited.value.text or "").lower() in ("false", "no", "off"))
        if (entry := value.fields.get(key)) is None:
            return None, replaces
        value = entry.value
    return entry, True


def flattened(roots: list[Value], changes: Collection[TreeChange]) -> list[object]:
    """The trees as a list that can be compared, without the entries that are to go. No alias is expanded."""
    items: list[object] = [len(roots)]
    numbers: dict[Value, int] = {}
    removed = {change.target for change in changes}
    waiting = list(roots)
    while waiting:
        if (value := waiting.pop()) in numbers:
            items.append(numbers[value])
            continue
        numbers[value] = len(numbers)
        kept = [entry for entry in value.entries or () if entry.start not in removed]
        keys = len(kept) if value.is_list else [entry.key for entry in kept]
        items.append((keys, value.notation if kept or value.entries is None else None))
        if any(entry.key == "<<" for entry in kept):  # a merged setting must not take a removed one's place
            items.append({key for key, entry in value.fields.items() if entry.start not in removed})
        waiting += [entry.value for entry in kept]
    return items
