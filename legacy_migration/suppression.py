"""`# legacy-migration: ignore[rule, ...]` and `ignore-file[...]`."""

import re

from legacy_migration.sources.removal import begins_line
from legacy_migration.sources.text import Source

_COMMENT = re.compile(
    r"(?:#|//)[ \t]*legacy-migration:[ \t]*ignore(-file)?(?:[ \t]*\[([^\][\n]*)\]|(?![ \t]*\[|[\w-]))"
)
_WHOLE_FILE, _ALL = 0, "*"


class Suppressions:
    """A comment speaks for its line, or for the next one if it stands alone."""

    def __init__(self, source: Source) -> None:
        self._ignored: set[tuple[int, str]] = set()
        for found in _COMMENT.finditer(source.text):
            line = source.line_number(found.start()) + begins_line(source, found.start())
            rules = [_ALL] if found[2] is None else found[2].replace(",", " ").split()
            self._ignored.update((_WHOLE_FILE if found[1] else line, rule) for rule in rules)

    def cover(self, line: int, rule: str) -> bool:
        return any((where, what) in self._ignored for where in (line, _WHOLE_FILE) for what in (rule, _ALL))
