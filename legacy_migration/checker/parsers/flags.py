"""A use of one of Paddle's flags, in whatever kind of file."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from legacy_migration import removed
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.text import Source

WATCHED: set[str] = removed.FLAGS | removed.PIR_FLAGS
NAME = re.compile(rf"(?:\b|(?<=\\n))(?:{'|'.join(sorted(WATCHED))})\b", re.ASCII)
# The name of a setting whose value is for people.
PROSE = re.compile(r"(desc|description|comment|note|doc|help|title|summary|message)s?[\d_]*$|^//|^#", re.I)

_ASSIGNMENT = re.compile(rf"(?<![^\s,;=\"'\[])({NAME.pattern})=([^\s,;\]]*)")
_VALUE = re.compile(r"[\\\"'\]]*[ \t]*(?:[:?]?=(?!=)|:(?![-\n])) ?[\\\"']*(\w*)")  # in any language


class FlagUseKind(Enum):
    """What a file does with a flag."""

    ENVIRONMENT = auto()  # it is set there
    CALL = auto()  # it reaches set_flags or get_flags, which raise
    MENTION = auto()  # it is read, or the use is not understood


class FlagUse(NamedTuple):
    """One occurrence of a flag that a rule knows."""

    name: str
    source: Source
    offset: int
    kind: FlagUseKind
    value: str | None = None  # None if it is computed
    removal: Fix | None = None
    is_guarded: bool = False  # the code expects that it may be missing

    @property
    def selects_new_executor(self) -> bool:
        return self.value is not None and removed.means_new_executor(self.value)


def literal(word: str) -> str | None:
    """A word of the shell, Docker or CMake without its quotes. None if it has a substitution."""
    return None if re.search(r"[$`\\]", word) else re.sub("[\"']", "", word)


def assignments(source: Source, start: int, end: int) -> Iterator[FlagUse]:
    """The flags in a list such as A=1,B=2 or A=1;B=2."""
    for match in _ASSIGNMENT.finditer(source.text[start:end]):
        yield FlagUse(match[1], source, start + match.start(), FlagUseKind.ENVIRONMENT, literal(match[2]))


def search_flags(source: Source) -> list[FlagUse]:
    """Find the flags without a parser."""
    uses = []
    for match in source.outside_comments(NAME):
        value = _VALUE.match(source.text, match.end())
        kind = FlagUseKind.ENVIRONMENT if value else FlagUseKind.MENTION
        uses.append(FlagUse(match[0], source, match.start(), kind, (value[1] or None) if value else None))
    return uses
