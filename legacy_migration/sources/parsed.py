"""What a parser finds in a file, for the rules to judge."""

from dataclasses import dataclass, field

from legacy_migration.sources.documents import Document
from legacy_migration.sources.flags import FlagUse
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.text import Source, Unparsed


@dataclass
class Parsed:
    source: Source
    flags: list[FlagUse] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    code: Code | None = None
    failure: Unparsed | None = None  # then `flags` come from a search of the text
