"""CMake: the environments of tests, and set(ENV{...})."""

import re
from collections.abc import Collection, Sequence

import tree_sitter_cmake
from tree_sitter import Node

from legacy_migration.sources import flags, grammars
from legacy_migration.sources.flags import FlagUse, Way
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Fix, Intent
from legacy_migration.sources.text import Edit, Source

_VARIABLE = re.compile(rf"(\$?)ENV\{{({flags.NAME.pattern})\}}")
_LIST_ITEM = re.compile(r"(?:\\.|[^;\\])+", re.DOTALL)
_ONLY_TEXT = "message", "option", "unset"


def parse(source: Source) -> Parsed:
    root, parsed = grammars.parse(tree_sitter_cmake, source.text), Parsed(source)
    grammars.require_whole(root, "CMake syntax")
    command = previous = ""
    for node, _ in grammars.descend(root):
        if node.type.endswith("_command"):
            command = source.text[slice(*node.children[0].byte_range)].lower()
        elif "comment" in node.type or (node.type == "argument" and command in _ONLY_TEXT):
            parsed.prose.append(node.byte_range)
        elif node.type == "argument":
            start, end = node.byte_range
            # Elsewhere the list may be a pattern, or must not be empty.
            is_property, previous = previous == "ENVIRONMENT", source.text[start:end]
            for use in flags.assignments(source, start, end):
                parsed.flags.append(use._replace(removal=_removal(use, start, end) if is_property else None))
            for found in _VARIABLE.finditer(source.text, start, end):
                is_set = command == "set" and not found[1]
                value = re.compile(r"\s*([^\s)]*)").match(source.text, end)
                way, plain = (
                    (Way.ENVIRONMENT, flags.literal(value[1])) if is_set and value else (Way.MENTION, None)
                )
                parsed.flags.append(FlagUse(found[2], source, found.start(2), way, plain))
    return parsed


def syntax(source: Source, intents: Collection[Intent]) -> list[object]:
    text = grammars.as_executed(source)

    def children(node: Node) -> Sequence[Node | str]:
        if node.type != "quoted_argument":
            return node.children
        items = _LIST_ITEM.finditer(text, node.start_byte + 1, node.end_byte - 1)
        return [item[0] for item in items if Intent(item.start()) not in intents]

    return grammars.flattened(grammars.parse(tree_sitter_cmake, text), text, children)


def _removal(use: FlagUse, start: int, end: int) -> Fix | None:
    """Only from a quoted list. An argument cannot just go: the others may come in pairs."""
    text, after = use.source.text, use.offset + len(f"{use.name}={use.value}")
    if text[start] != '"' or use.value is None:
        return None
    if text[use.offset - 1] in '";' and text[after] == ";":
        return Fix([Edit(use.offset, after + 1)], [Intent(use.offset)])
    if text[use.offset - 1] in '";' and after == end - 1:
        return Fix([Edit(use.offset - (text[use.offset - 1] == ";"), after)], [Intent(use.offset)])
    return None
