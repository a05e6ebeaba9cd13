""".env files."""

import io
from collections.abc import Collection, Iterator

from dotenv.parser import Binding, parse_stream

from legacy_migration.checker.parsers import flags
from legacy_migration.checker.parsers.edits import Fix, TreeChange, is_continued, without
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Source, SourceError


def parse(source: Source) -> ParsedFile:
    parsed = ParsedFile(source)
    for binding, start, end in _bindings(source.text):
        if binding.key in flags.WATCHED:
            value = None if binding.value is None or "$" in binding.value else binding.value
            statement = source.text[start:end].partition("#")[0].strip()
            # A shell that sources the file joins the lines.
            is_plain = value is not None and "#" not in value and not is_continued(source, start)
            edit = without(source, start, start + len(statement))
            removal = Fix([edit], [TreeChange(start)]) if is_plain else None
            offset = source.text.index(binding.key, start)
            parsed.flags.append(FlagUse(binding.key, source, offset, FlagUseKind.ENVIRONMENT, value, removal))
        elif flags.PROSE.search(binding.key or ""):
            parsed.prose.append((start, end))
    return parsed


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    return [
        (binding.key, binding.value, source.text.startswith("export", start))
        for binding, start, _ in _bindings(source.text)
        if binding.key is not None and TreeChange(start) not in changes
    ]


def _bindings(content: str) -> Iterator[tuple[Binding, int, int]]:
    end = 0
    for binding in parse_stream(io.StringIO(content)):
        text = binding.original.string
        start, end = end + len(text) - len(text.lstrip()), end + len(text)
        if binding.error:
            raise SourceError("this line is not NAME=value", start)
        yield binding, start, end
