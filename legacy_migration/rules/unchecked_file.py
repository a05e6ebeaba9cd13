"""What could not be read or parsed."""

from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.sources.parsed import Parsed


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if failure := parsed.failure:
        what = "Only searched for the flags" if parsed.source.text else "Not checked"
        yield Hit(parsed.source, failure.offset, f"{what}: {failure}")
    for document in parsed.documents:
        if failure := project.config(document)[1]:
            yield Hit(parsed.source, failure.offset, f"Checked without all that it inherits: {failure}")


RULE = Rule(
    "unchecked-file",
    "warning",
    "A file that could not be checked in full",
    "It cannot be read, is past a limit, is not valid, or inherits from one that is not. If it can be "
    "read it is still searched for the flags",
    "Mend it, or read it yourself and leave it out with `--exclude`",
    find,
    (),
    ("_base_",),  # this opens such a config to the other rules too
)
