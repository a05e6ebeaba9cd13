"""YAML, from the parser's events: nothing is constructed and no alias is expanded."""

import re
from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from legacy_migration.checker.parsers import settings
from legacy_migration.checker.parsers.documents import MAX_DEPTH, Document, Entry, Value, flattened
from legacy_migration.checker.parsers.edits import TreeChange
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Source, SourceError

MAX_ALIASED = 1_000_000

_TAG = r"\{\{(?:[^{}]|\{[^{}]*\})*\}\}|\{%[^%]*%\}|\{#[^#]*#\}"
_TEMPLATE = re.compile(rf"(?P<alone>^[ \t]*(?:(?:{_TAG})[ \t]*)+(?=$|#))|{_TAG}", re.MULTILINE)
_COMPUTED = "$"
# The parser's messages quote the file after these words.
_QUOTED_INPUT = re.compile(r""",? but (?:found|got).*|(?<!expected)(?<! or) ["'](?!<).*["']""", re.DOTALL)


def parse(source: Source) -> ParsedFile:
    """Template tags are masked by text of the same length, so that offsets hold."""
    text = _TEMPLATE.sub(_masked, source.text)
    roots = _lenient_roots(text)
    return settings.read(source, [Document(source, root) for root in roots], can_edit=text == source.text)


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    return flattened(_lenient_roots(source.text), changes)


def _lenient_roots(text: str) -> list[Value]:
    """Retry with blanks for tabs and no-break spaces. Too wide a tab fails most surely, so 8 is first."""
    try:
        return _roots(text)
    except SourceError as error:
        failure = error
    if "\t" in text or "\xa0" in text:
        for width in 8, 4, 2:
            with suppress(SourceError):
                return _roots(text.replace("\xa0", " "), width)
    raise failure


def _masked(tag: re.Match[str]) -> str:
    is_value = not tag["alone"] and tag[0].startswith("{{")
    return _COMPUTED * len(tag[0]) if is_value else re.sub(".", " ", tag[0])


@dataclass
class _Open:
    """A mapping or list whose end has not come yet."""

    value: Value
    anchor: str | None
    size_before: int
    key: Value | None = None


def _roots(text: str, tab_width: int | None = None) -> list[Value]:
    builder, extra = _Builder(), (tab_width or 1) - 1
    tab_ends = [tab.end() + extra * count for count, tab in enumerate(re.finditer("\t", text), 1)]
    try:
        for event in YAML(typ="safe").parse(text.replace("\t", " " * tab_width) if tab_width else text):
            marks = event.start_mark.index, event.end_mark.index
            builder.add(event, *(index - extra * bisect_right(tab_ends, index) for index in marks))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "it is not valid")
        problem = _QUOTED_INPUT.sub("", problem)
        raise SourceError(f"its YAML is not valid ({problem})", mark.index if mark else 0) from None
    return builder.roots


class _Builder:
    """A builder of values from the parser's events."""

    def __init__(self) -> None:
        self.roots: list[Value] = []
        self._open: list[_Open] = []
        self._anchors: dict[str | None, tuple[Value, int]] = {}  # each with its size when expanded
        self._written = self._aliased = 0

    def add(self, event: events.Event, start: int, end: int) -> None:
        self._written += 1
        if isinstance(event, events.ScalarEvent):
            value = Value(start, end, None if _COMPUTED in event.value else event.value)
            value.notation = event.tag, event.style, event.value
            self._anchors[event.anchor] = value, 1
            self._attach(value, start, end)
        elif isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise SourceError("this alias has no anchor before it, or lies within it", start)
            value, size = self._anchors[event.anchor]
            self._aliased += size
            if self._aliased > MAX_ALIASED:
                raise SourceError(f"its aliases expand to more than {MAX_ALIASED:,} values", start)
            self._attach(value, start, end)
        elif isinstance(event, events.CollectionStartEvent):
            if len(self._open) == MAX_DEPTH:
                raise SourceError(f"it is nested more than {MAX_DEPTH} levels deep", start)
            is_list = isinstance(event, events.SequenceStartEvent)
            value = Value(
                start, end, entries=[], is_list=is_list, has_commas=bool(event.flow_style), notation=event.tag
            )
            self._open.append(_Open(value, event.anchor, self._written + self._aliased))
        elif isinstance(event, events.CollectionEndEvent):
            closed = self._open.pop()
            value = closed.value
            value.end = value.entries[-1].end if value.entries and not value.has_commas else end
            self._anchors[closed.anchor] = value, self._written + self._aliased - closed.size_before
            self._attach(value, value.start, value.end)

    def _attach(self, value: Value, start: int, end: int) -> None:
        if not self._open:
            self.roots.append(value)
            return
        parent = self._open[-1]
        entries = parent.value.entries
        assert entries is not None
        if parent.value.is_list:
            entries.append(Entry(str(len(entries)), start, end, value))
        elif parent.key is None:
            parent.key = Value(start, end, value.text)
        else:
            entries.append(Entry(parent.key.text or "", parent.key.start, end, value))
            parent.key = None
