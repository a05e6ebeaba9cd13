"""The flags and commands in YAML and JSON: environments, Kubernetes' `env`, PaddleFleetX's `flags`."""

import re
from collections.abc import Iterator

from legacy_migration.checker.parsers import flags, shell
from legacy_migration.checker.parsers.documents import Config, Document, Setting, Value
from legacy_migration.checker.parsers.edits import (
    Fix,
    TreeChange,
    begins_line,
    ends_line,
    listed_removal,
    without,
)
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit, Source

_ENVIRONMENT = re.compile(r"env|variables|flags", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"({flags.NAME.pattern})=(\S*)")
_ARGUMENTS = {"args", "argv", "arguments", "command", "cmd", "entrypoint", "runargs"}
# An anchor, a tag, and the header of a block or an opening quote.
_OPENING = re.compile(r"(?:[&!]\S*\s+)*(?:[|>].*\n|[\"'])?")


def read(source: Source, documents: list[Document], can_edit: bool) -> ParsedFile:
    parsed = ParsedFile(source, documents=list(documents))
    for document in documents:
        for setting in document.settings:
            if use := _flag_use(setting, can_edit):
                parsed.flags.append(use)
            elif setting.entry.value.start >= setting.entry.start:  # no alias: that is read at its anchor
                _read_commands(parsed, setting)
    return parsed


def inherited_flags(config: Config) -> Iterator[FlagUse]:
    for name in flags.WATCHED if len(config.layers) > 1 else ():
        for setting in config.find_reportable(name):
            if setting.source is not config.source and (use := _flag_use(setting, can_edit=False)):
                yield use


def _flag_use(setting: Setting, can_edit: bool) -> FlagUse | None:
    source, entry, item = setting.source, setting.entry, setting
    if entry.key in flags.WATCHED:
        name, value = entry.key, setting.text
    elif entry.key == "name" and setting.text in flags.WATCHED and setting.parent:
        item, given = setting.parent, setting.parent.entry.value.fields.get("value")
        name, value = setting.text, given.value.text if given else None
    elif entry.key.isdecimal() and (match := _ASSIGNMENT.fullmatch(setting.text or "")):
        name, value = match[1], match[2]
    else:
        return None
    section = item.keys[-2] if len(item.keys) > 1 else ""
    removal = _removal(item) if can_edit and _ENVIRONMENT.search(section) else None
    offset = max(entry.start, source.text.find(name, entry.start, entry.end))
    kind = FlagUseKind.CALL if section == "flags" else FlagUseKind.ENVIRONMENT
    return FlagUse(name, source, offset, kind, value, removal)


def _read_commands(parsed: ParsedFile, setting: Setting) -> None:
    value, keys = setting.entry.value, [key.lower() for key in setting.keys[-2:]]
    if any(map(flags.PROSE.search, keys if keys[-1].isdecimal() else keys[-1:])) and value.entries is None:
        parsed.prose.append((value.start, value.end))
    elif value.is_list and keys[-1] in _ARGUMENTS:
        items = [entry.value for entry in value.entries or () if entry.value.entries is None]
        words = [_inside(parsed.source, item) for item in items]
        shell.read_words(parsed, [span for span in words if span[0] < span[1]], nesting=1)
    elif value.entries is None:
        start, end = _inside(parsed.source, value)
        is_literal_block = "|" in parsed.source.text[value.start : start]
        shell.read_embedded(parsed, start, end, joins_lines=not is_literal_block)


def _inside(source: Source, scalar: Value) -> tuple[int, int]:
    opening = _OPENING.match(source.text, scalar.start, scalar.end)
    assert opening
    return opening.end(), scalar.end - opening[0].endswith(("'", '"'))


def _removal(item: Setting) -> Fix | None:
    assert item.parent
    source, entry, container = item.source, item.entry, item.parent.entry.value
    entries = container.entries or []
    siblings, change = (container.start, len(entries)), TreeChange(entry.start)
    written = source.text[entry.start : entry.end]
    if "&" in written:  # an alias may need the anchor
        return None
    previous = entries[item.position - 1] if item.position else None
    if container.is_list and previous and (previous.value.text or "").startswith("-"):
        return None  # an option such as -e would take the next item
    if container.has_commas:
        previous_end = previous.end if previous else None
        if re.search(r"#|//|/\*", written):
            return None
        return listed_removal(source, (entry.start, entry.end), previous_end, siblings, change)
    line_start = source.line_around(entry.start)[0]
    start = source.text.rfind("-", line_start, entry.start) if container.is_list else entry.start
    if start < 0 or not begins_line(source, start) or not ends_line(source, entry.end):
        return None
    parts = entry.value.entries if container.is_list and not entry.value.has_commas else None
    spans = [(part.start, part.end) for part in parts or [entry]]
    spans[0] = start, spans[0][1]
    if any(re.search("[#\n]", source.text[a:b]) for a, b in spans):
        return None
    edits = [without(source, *span) for span in spans]
    if len(entries) == 1:
        # Left empty it would be null, which its reader may not take.
        key = re.compile(r"[^:\n]*:(?:[ \t]+&\S+)?").match(source.text, item.parent.entry.start)
        if not key or "!" in source.text[key.end() : start]:
            return None
        edits.append(Edit(key.end(), key.end(), " []" if container.is_list else " {}"))
    return Fix(edits, [change], siblings)
