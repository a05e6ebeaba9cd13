"""What could not be read or parsed."""

from collections.abc import Iterator

from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.documents import Config
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.rules.base import Rule, Violation


def _find_in_file(parsed: ParsedFile, _: Project) -> Iterator[Violation]:
    if failure := parsed.failure:
        what = "Only searched for the flags" if parsed.source.text else "Not checked"
        what = "This cell was only searched for the flags" if parsed.code else what
        yield Violation(parsed.source, failure.offset, f"{what}: {failure}")


def _find_in_config(config: Config, _: Project) -> Iterator[Violation]:
    if failure := config.failure:
        yield Violation(config.source, failure.offset, f"Checked without all that it inherits: {failure}")


UNCHECKED_FILE = Rule(
    id="unchecked-file",
    severity="warning",
    summary="A file that could not be checked in full",
    reason="It cannot be read, is past a limit, is not valid, or inherits from one that is not. If it can be "
    "read it is still searched for the flags",
    replacement="Fix it, or read it yourself and leave it out with `--exclude`",
    identifiers=[{"_base_"}],  # which also shows the other rules what such a config inherits
    in_file=_find_in_file,
    in_config=_find_in_config,
)
RULES = (UNCHECKED_FILE,)
