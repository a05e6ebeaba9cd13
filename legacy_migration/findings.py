"""Rules, and what they find."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Fix
from legacy_migration.sources.text import Source

if TYPE_CHECKING:
    from legacy_migration.project import Project

Severity = Literal["error", "warning"]


class Hit(NamedTuple):
    """The remedy and the severity are the rule's, unless they are given."""

    source: Source
    offset: int
    message: str
    remedy: str | None = None
    severity: Severity | None = None
    fix: Fix | str | None = None  # or why the usual one is not made
    follows: str | None = None  # the rule whose fix in this file cures it too, or lets it be fixed


@dataclass(frozen=True)
class Rule:
    """`words` spare most files a closer look: the rule needs all the words of one of the strings.

    Quotes make one word of several. A word that many strings begin with is searched for only once.
    """

    id: str
    severity: Severity
    summary: str
    reason: str
    replacement: str
    find: Callable[[Parsed, "Project"], Iterable[Hit]]
    words: tuple[str, ...]
    config_words: tuple[str, ...] = ()  # more of them, for files other than Python
    fixes: str | None = None
    is_supplied: bool = False  # by legacy_migration.install()


class Finding(NamedTuple):
    path: str
    line: int
    column: int
    rule: str
    severity: Severity
    message: str
    remedy: str
    excerpt: str  # what may be shown of the line
    excerpt_column: int
    fixable: bool = False
