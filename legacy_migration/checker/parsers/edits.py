"""Fixes, and the edits that take an item out of any file and leave its comments and neighbors."""

import re
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from legacy_migration.checker.parsers.text import Edit, Source

Span = tuple[int, int]

_BLANKS = re.compile(r"[ \t]*")
_TO_NEXT_WORD = re.compile(r"(?:[ \t]|\\\n)*")
_TO_COMMA = re.compile(r"(?:\s|\\\n|(?:#|//)[^\n]*\n)*,")
_HEADER = re.compile(r"(?:[ \t\f]*(?:#.*)?\n)*(?:[ \t\f]*#.*)?")
_DIRECTIVES = (
    re.compile(r"\A#!.*"),
    re.compile(r"\A(?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)"),
    re.compile(r"(?m)^[ \t]*#(?:SBATCH|PBS|BSUB|\$ -|[ \t]*(?i:syntax|escape|check)[ \t]*=).*"),
)


class Action(Enum):
    """A kind of change to a syntax tree."""

    REMOVE = auto()
    REPLACE = auto()
    RENAME = auto()
    INSERT_AFTER = auto()
    ADD_KEYWORD = auto()


class TreeChange(NamedTuple):
    """A change of the syntax tree. The target is a Python node's address, or else where a setting begins."""

    target: Hashable
    action: Action = Action.REMOVE
    text: str = ""


class Fix(NamedTuple):
    """Edits that are made together or not at all, and what they are meant to do to the tree.

    `siblings` is where the item's block or list begins, and how many items it has. Its last item needs
    another edit than the others, so one round of fixing never takes them all.
    """

    edits: Sequence[Edit]
    changes: Sequence[TreeChange]
    siblings: tuple[int, int] | None = None


class FileChange(NamedTuple):
    """A file before and after any number of rounds of edits."""

    before: Source
    after: Source
    line_origins: Sequence[int | None]  # for each line of `after`, its index in `before`

    @classmethod
    def unchanged(cls, source: Source) -> "FileChange":
        return cls(source, source, range(source.text.count("\n") + 1))

    def edited(self, edits: Sequence[Edit]) -> "FileChange":
        """The edits are of `after`, in the order of its text."""
        source, done = self.after, 0
        origins: list[int | None] = []
        for edit in edits:
            first, last = source.line_number(edit.start), source.line_number(edit.end)
            origins += self.line_origins[done:first]
            if last > first and edit.end == source.start_of_line(last):  # entire lines were removed
                origins[-1] = self.line_origins[last - 1]
            origins += [None] * edit.text.count("\n")
            done = last
        return FileChange(self.before, source.edited(edits), [*origins, *self.line_origins[done:]])


def begins_line(source: Source, offset: int) -> bool:
    return bool(_BLANKS.fullmatch(source.text, source.line_around(offset)[0], offset))


def is_continued(source: Source, offset: int) -> bool:
    """Whether the line before its own ends in a backslash."""
    return source.text.endswith("\\\n", 0, source.line_around(offset)[0])


def directives(text: str) -> list[list[str]]:
    """The comments that count only above a file's first statement: `#!`, coding, Slurm's and Docker's."""
    header = text[: _end_of(_HEADER, text, 0)]
    return [pattern.findall(header) for pattern in _DIRECTIVES]


def activates_directive(source: Source, edit: Edit) -> bool:
    return directives(source.text[: edit.start] + source.text[edit.end :]) != directives(source.text)


def ends_line(source: Source, offset: int) -> bool:
    """Whether at most a comment follows."""
    after = _end_of(_BLANKS, source.text, offset)
    return source.text[after : after + 1] in ("", "\n", "#")


def without(source: Source, start: int, end: int) -> Edit:
    """Remove the span and the blanks beside it, or its lines if they hold nothing else."""
    after = _end_of(_BLANKS, source.text, end)
    if after < source.line_around(end)[1]:
        return Edit(start, after)
    if begins_line(source, start):
        return Edit(source.line_around(start)[0], min(after + 1, len(source.text)))
    while source.text[start - 1] in " \t":
        start -= 1
    return Edit(start, after)


def word_removal(source: Source, word: Span, previous_end: int | None) -> Edit:
    """Remove a word from a command. For the last word, give the end of the one before."""
    if previous_end is None:
        return Edit(word[0], _end_of(_TO_NEXT_WORD, source.text, word[1]))
    return Edit(previous_end, word[1])


def listed_removal(
    source: Source, item: Span, previous_end: int | None, siblings: Span, change: TreeChange
) -> Fix | None:
    """Remove an item between commas. `previous_end` is that of the item before, if there is one."""
    edits = _without_item(source, item, previous_end, is_alone=siblings[1] == 1)
    return Fix(edits, [change], siblings) if edits else None


def _without_item(source: Source, item: Span, previous_end: int | None, is_alone: bool) -> list[Edit]:
    start, end = item
    if comma := _TO_COMMA.match(source.text, end):
        if comma[0].strip() == ",":
            return [without(source, start, comma.end())]
        return [without(source, start, end), Edit(comma.end() - 1, comma.end())]
    if previous_end is None:
        return [without(source, start, end)] if is_alone else []
    if not (comma := _TO_COMMA.match(source.text, previous_end)):
        return []
    if re.fullmatch(r"(?:[ \t]|\\\n)*", source.text[comma.end() : start]):
        return [Edit(comma.end() - 1, end)]
    return [Edit(comma.end() - 1, comma.end()), without(source, start, end)]


def _end_of(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset
