"""`# legacy-migration: ignore[rule, ...]` and `ignore-file[...]`."""

import re

from legacy_migration.checker.parsers.edits import begins_line
from legacy_migration.checker.parsers.text import Source

_COMMENT = re.compile(
    r"(?:#|//)[ \t]*legacy-migration:[ \t]*ignore(-file)?(?:[ \t]*\[([^\][\n]*)\]|(?![ \t]*\[|[\w-]))"
)
_WHOLE_FILE, _ALL = 0, "*"


class Suppressions:
    """A file's suppression comments. Each holds for its line, or for the next one if it stands alone."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ignored: set[tuple[int, str]] = set()
        for match in _COMMENT.finditer(source.text):
            line = source.line_number(match.start()) + begins_line(source, match.start())
            rules = [_ALL] if match[2] is None else match[2].replace(",", " ").split()
            self._ignored.update((_WHOLE_FILE if match[1] else line, rule) for rule in rules)

    def cover(self, offset: int, rule: str) -> bool:
        line = self._source.line_number(offset)
        return any((where, what) in self._ignored for where in (line, _WHOLE_FILE) for what in (rule, _ALL))
