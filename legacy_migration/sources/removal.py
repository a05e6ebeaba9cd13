"""Taking one item out of a file, and leaving its comments and neighbours as they are."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from legacy_migration.sources.text import Edit, Source

Span = tuple[int, int]

_BLANKS = re.compile(r"[ \t]*")
_TO_NEXT_WORD = re.compile(r"(?:[ \t]|\\\n)*")
_TO_COMMA = re.compile(r"(?:\s|\\\n|(?:#|//)[^\n]*\n)*,")


class Fix(NamedTuple):
    """Edits that are made together or not at all.

    `siblings` is where the item's block or list begins, and how many items it has. Its last item goes
    another way than the others, so one round of fixing never takes them all.
    """

    edits: Sequence[Edit]
    siblings: tuple[int, int] | None = None


def begins_line(source: Source, offset: int) -> bool:
    return bool(_BLANKS.fullmatch(source.text, source.line_around(offset)[0], offset))


def ends_line(source: Source, offset: int) -> bool:
    """Whether at most a comment follows."""
    after = _after(_BLANKS, source, offset)
    return source.text[after : after + 1] in ("", "\n", "#")


def without(source: Source, start: int, end: int) -> Edit:
    """The span and the blanks beside it, or its whole lines if they hold nothing else."""
    after = _after(_BLANKS, source, end)
    if after < source.line_around(end)[1]:
        return Edit(start, after)
    if begins_line(source, start):
        return Edit(source.line_around(start)[0], min(after + 1, len(source.text)))
    while source.text[start - 1] in " \t":
        start -= 1
    return Edit(start, after)


def word_removal(source: Source, word: Span, previous_end: int | None) -> Edit:
    """Of a word in a command with continuation lines. For the last one, give the end of the one before."""
    return (
        Edit(word[0], _after(_TO_NEXT_WORD, source, word[1]))
        if previous_end is None
        else Edit(previous_end, word[1])
    )


def listed_removal(source: Source, item: Span, previous_end: int | None, siblings: Span) -> Fix | None:
    """Of an item between commas. `previous_end` is that of the item before, if there is one."""
    start, end = item
    if comma := _TO_COMMA.match(source.text, end):
        if comma[0].strip() == ",":
            return Fix([without(source, start, comma.end())], siblings)
        return Fix([without(source, start, end), Edit(comma.end() - 1, comma.end())], siblings)
    if previous_end is None:
        return Fix([without(source, start, end)], siblings) if siblings[1] == 1 else None
    if not (comma := _TO_COMMA.match(source.text, previous_end)):
        return None
    if re.fullmatch(r"(?:[ \t]|\\\n)*", source.text[comma.end() : start]):
        return Fix([Edit(comma.end() - 1, end)], siblings)
    return Fix([Edit(comma.end() - 1, comma.end()), without(source, start, end)], siblings)


def _after(pattern: re.Pattern[str], source: Source, offset: int) -> int:
    found = pattern.match(source.text, offset)
    return found.end() if found else offset
