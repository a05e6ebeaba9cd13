"""What a parser finds in a file, for the rules to judge."""

from dataclasses import dataclass, field

from legacy_migration.checker.parsers.documents import Document
from legacy_migration.checker.parsers.edits import Span
from legacy_migration.checker.parsers.flags import NAME, FlagUse, search_flags
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.text import Source, SourceError


@dataclass
class ParsedFile:
    """A file with its flags, its settings and its Python code, as far as it has them."""

    source: Source
    flags: list[FlagUse] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    code: PythonCode | None = None
    failure: SourceError | None = None  # then `flags` come from a search of the text
    prose: list[Span] = field(default_factory=list)  # a flag that is named there is not used

    @property
    def calls_install(self) -> bool:
        return bool(self.code and self.code.calls_install)

    def search_remaining_flags(self) -> None:
        """Add the flags in forms that the parser does not know, so that none passes as clean."""
        known = {use.offset for use in self.flags}
        known.update(match.start() for span in self.prose for match in NAME.finditer(self.source.text, *span))
        self.flags += [use for use in search_flags(self.source) if use.offset not in known]
