""".env files."""

import io

from dotenv.parser import parse_stream

from legacy_migration.sources import flags
from legacy_migration.sources.flags import FlagUse, Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Fix, without
from legacy_migration.sources.text import Source, Unparsed


def parse(source: Source) -> Parsed:
    parsed, end = Parsed(source), 0
    for binding in parse_stream(io.StringIO(source.text)):
        text = binding.original.string
        start, end = end + len(text) - len(text.lstrip()), end + len(text)
        if binding.error:
            raise Unparsed("this line is not NAME=value", start)
        if binding.key in flags.WATCHED:
            value = None if binding.value is None or "$" in binding.value else binding.value
            statement = text.partition("#")[0].strip()
            is_plain = value is not None and "#" not in value
            removal = Fix([without(source, start, start + len(statement))]) if is_plain else None
            offset = source.text.index(binding.key, start)
            parsed.flags.append(FlagUse(binding.key, source, offset, Way.ENVIRONMENT, value, removal))
        elif flags.PROSE.search(binding.key or ""):
            parsed.prose.append((start, end))
    return parsed
