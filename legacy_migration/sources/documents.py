"""Settings as a tree: a document of YAML or JSON, or the options of one command."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from legacy_migration.sources.removal import Intent
from legacy_migration.sources.text import Source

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
    notation: object = (
        None  # all that its parser tells of it beside the entries, such as a tag and the quotes
    )

    @cached_property
    def fields(self) -> "dict[str, Entry]":
        """With those that YAML's `<<` merges in."""
        merged: dict[str, Entry] = {}
        for entry in self.entries or ():
            if entry.key == "<<":
                listed = entry.value.entries if entry.value.is_list else [entry]
                for one in reversed(listed or ()):
                    merged |= one.value.fields
        return merged | {entry.key: entry for entry in self.entries or () if entry.key != "<<"}


class Entry(NamedTuple):
    key: str
    start: int
    end: int  # an alias ends where it stands, and its value where that was written
    value: Value


class Setting(NamedTuple):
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
    source: Source
    root: Value
    is_command: bool = False

    @cached_property
    def settings(self) -> list[Setting]:
        """A mapping or list that aliases repeat is gone through once, where it is written."""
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
    """A document, and behind it those that it inherits from as in PaddleFleetX."""

    layers: list[Document] = field(default_factory=list)

    def get(self, *keys: str) -> Setting | None:
        for layer in self.layers:
            entry, is_final = _look_up(layer, keys)
            if is_final:
                return entry and Setting(layer.source, keys, entry)
        return None

    def own(self, *keys: str) -> Setting | None:
        """What a finding may point at. A command answers only for its options: its config is checked too."""
        setting = self.get(*keys)
        is_foreign = setting and self.layers[0].is_command and setting.source is not self.layers[0].source
        return None if is_foreign else setting

    def named(self, key: str) -> Iterator[Setting]:
        """As `own`, at any depth."""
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


def flattened(roots: list[Value], intents: Collection[Intent]) -> list[object]:
    """The trees as a list that can be compared, without the entries that are to go. No alias is expanded."""
    items: list[object] = [len(roots)]
    numbers: dict[Value, int] = {}
    waiting = list(roots)
    while waiting:
        if (value := waiting.pop()) in numbers:
            items.append(numbers[value])
            continue
        numbers[value] = len(numbers)
        kept = [entry for entry in value.entries or () if Intent(entry.start) not in intents]
        keys = len(kept) if value.is_list else [entry.key for entry in kept]
        items.append((keys, value.notation if kept or value.entries is None else None))
        if any(entry.key == "<<" for entry in kept):  # a merged setting must not take a removed one's place
            items.append({key for key, entry in value.fields.items() if Intent(entry.start) not in intents})
        waiting += [entry.value for entry in kept]
    return items
