"""What a parser finds in a file, for the rules to judge."""

from dataclasses import dataclass, field

from legacy_migration.sources.documents import Document
from legacy_migration.sources.flags import NAME, FlagUse, searched
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.removal import Span
from legacy_migration.sources.text import Source, Unparsed


@dataclass
class Parsed:
    source: Source
    flags: list[FlagUse] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    code: Code | None = None
    failure: Unparsed | None = None  # then `flags` come from a search of the text
    prose: list[Span] = field(default_factory=list)  # a flag that is named there is not used

    def search_rest(self) -> None:
        """For the flags in forms that the parser does not know, so that none passes as clean."""
        known = {use.offset for use in self.flags}
        known.update(found.start() for span in self.prose for found in NAME.finditer(self.source.text, *span))
        self.flags += [use for use in searched(self.source) if use.offset not in known]
