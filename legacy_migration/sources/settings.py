"""The flags and commands in YAML and JSON: environments, Kubernetes' `env`, PaddleFleetX's `flags`."""

import re

from legacy_migration.sources import flags, shell
from legacy_migration.sources.documents import Document, Setting, Value
from legacy_migration.sources.flags import FlagUse, Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Fix, Intent, begins_line, ends_line, listed_removal, without
from legacy_migration.sources.text import Edit, Source

_ENVIRONMENT = re.compile(r"env|variables|flags", re.IGNORECASE)
_ARGUMENTS = {"args", "argv", "arguments", "command", "cmd", "entrypoint", "runargs"}
# An anchor, a tag, and the header of a block or an opening quote.
_OPENING = re.compile(r"(?:[&!]\S*\s+)*(?:[|>].*\n|[\"'])?")


def read(source: Source, documents: list[Document], can_edit: bool) -> Parsed:
    parsed = Parsed(source, documents=list(documents))
    for document in documents:
        for setting in document.settings:
            if use := flag_use(setting, can_edit):
                parsed.flags.append(use)
            elif (
                setting.entry.value.start >= setting.entry.start
            ):  # an alias's value is read where it is written
                _read_commands(parsed, setting)
    return parsed


def flag_use(setting: Setting, can_edit: bool) -> FlagUse | None:
    source, entry, item = setting.source, setting.entry, setting
    if entry.key in flags.WATCHED:
        name, value = entry.key, setting.text
    elif entry.key == "name" and setting.text in flags.WATCHED and setting.parent:
        item, given = setting.parent, setting.parent.entry.value.fields.get("value")
        name, value = setting.text, given.value.text if given else None
    elif entry.key.isdecimal() and (
        found := re.fullmatch(rf"({flags.NAME.pattern})=(\S*)", setting.text or "")
    ):
        name, value = found[1], found[2]
    else:
        return None
    section = item.keys[-2] if len(item.keys) > 1 else ""
    removal = _removal(item) if can_edit and _ENVIRONMENT.search(section) else None
    offset = max(entry.start, source.text.find(name, entry.start, entry.end))
    return FlagUse(name, source, offset, Way.CALL if section == "flags" else Way.ENVIRONMENT, value, removal)


def _read_commands(parsed: Parsed, setting: Setting) -> None:
    value, keys = setting.entry.value, [key.lower() for key in setting.keys[-2:]]
    if any(map(flags.PROSE.search, keys if keys[-1].isdecimal() else keys[-1:])) and value.entries is None:
        parsed.prose.append((value.start, value.end))
    elif value.is_list and keys[-1] in _ARGUMENTS:
        words = [
            _inside(parsed.source, one.value) for one in value.entries or () if one.value.entries is None
        ]
        shell.read_words(parsed, [span for span in words if span[0] < span[1]], nesting=1)
    elif value.entries is None:
        start, end = _inside(parsed.source, value)
        shell.read_embedded(parsed, start, end, folded="|" not in parsed.source.text[value.start : start])


def _inside(source: Source, scalar: Value) -> tuple[int, int]:
    opening = _OPENING.match(source.text, scalar.start, scalar.end)
    assert opening
    return opening.end(), scalar.end - opening[0].endswith(("'", '"'))


def _removal(item: Setting) -> Fix | None:
    assert item.parent
    source, entry, container = item.source, item.entry, item.parent.entry.value
    entries = container.entries or []
    siblings, intent = (container.start, len(entries)), Intent(entry.start)
    written = source.text[entry.start : entry.end]
    if "&" in written:  # an alias may need the anchor
        return None
    previous = entries[item.position - 1] if item.position else None
    if container.is_list and previous and (previous.value.text or "").startswith("-"):
        return None  # an option such as -e would take the next item
    if container.has_commas:
        previous_end = previous.end if previous else None
        is_plain = not re.search(r"#|//|/\*", written)
        return (
            listed_removal(source, (entry.start, entry.end), previous_end, siblings, intent)
            if is_plain
            else None
        )
    line_start = source.line_around(entry.start)[0]
    start = source.text.rfind("-", line_start, entry.start) if container.is_list else entry.start
    if start < 0 or not begins_line(source, start) or not ends_line(source, entry.end):
        return None
    parts = entry.value.entries if container.is_list and not entry.value.has_commas else None
    spans = [(one.start, one.end) for one in parts or [entry]]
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
    return Fix(edits, [intent], siblings)
