"""A use of one of Paddle's flags, in whatever kind of file."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from legacy_migration import removed
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Source

WATCHED = removed.FLAGS | removed.PIR_FLAGS
NAME = re.compile(rf"(?:\b|(?<=\\n))(?:{'|'.join(sorted(WATCHED))})\b", re.ASCII)
# The name of a setting whose value is for people.
PROSE = re.compile(r"(desc|description|comment|note|doc|help|title|summary|message)s?[\d_]*$|^//|^#", re.I)

_ASSIGNMENT = re.compile(rf"(?<![^\s,;=\"'\[])({NAME.pattern})=([^\s,;\]]*)")


class Way(Enum):
    ENVIRONMENT = auto()  # it is set there
    CALL = auto()  # it reaches set_flags or get_flags, which raise
    MENTION = auto()  # it is read, or the use is not understood


class FlagUse(NamedTuple):
    name: str
    source: Source
    offset: int
    way: Way
    value: str | None = None  # None if it is computed
    removal: Fix | None = None
    is_guarded: bool = False  # the code expects that it may be missing


def literal(word: str) -> str | None:
    """A word of the shell, Docker or CMake without its quotes. None if it has a substitution."""
    return None if re.search(r"[$`\\]", word) else re.sub("[\"']", "", word)


def assignments(source: Source, start: int, end: int) -> Iterator[FlagUse]:
    """In a list such as A=1,B=2 or A=1;B=2."""
    for found in _ASSIGNMENT.finditer(source.text[start:end]):
        yield FlagUse(found[1], source, start + found.start(), Way.ENVIRONMENT, literal(found[2]))


def searched(source: Source) -> list[FlagUse]:
    """Without a parser."""
    uses = []
    for found in source.outside_comments(NAME):
        value = re.compile(r"[\\\"'\]]*[ \t]*(?:[:?]?=(?!=)|:(?![-\n])) ?[\\\"']*(\w*)").match(
            source.text, found.end()
        )
        way = Way.ENVIRONMENT if value else Way.MENTION
        uses.append(FlagUse(found[0], source, found.start(), way, (value[1] or None) if value else None))
    return uses
