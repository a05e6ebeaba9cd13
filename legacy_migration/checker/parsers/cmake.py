"""CMake: the environments of tests, and set(ENV{...})."""

import re
from collections.abc import Collection, Sequence

import tree_sitter_cmake
from tree_sitter import Node

from legacy_migration.checker.parsers import flags, grammars
from legacy_migration.checker.parsers.edits import Fix, TreeChange
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Edit, Source

_VARIABLE = re.compile(rf"(\$?)ENV\{{({flags.NAME.pattern})\}}")
_LIST_ITEM = re.compile(r"(?:\\.|[^;\\])+", re.DOTALL)
_ARGUMENT = re.compile(r"\s*([^\s)]*)")
_ONLY_TEXT = "message", "option", "unset"


def parse(source: Source) -> ParsedFile:
    root, parsed = grammars.parse(tree_sitter_cmake, source.text), ParsedFile(source)
    grammars.require_no_errors(root, "CMake syntax")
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
            for match in _VARIABLE.finditer(source.text, start, end):
                value = _ARGUMENT.match(source.text, end) if command == "set" and not match[1] else None
                kind = FlagUseKind.ENVIRONMENT if value else FlagUseKind.MENTION
                literal = flags.literal(value[1]) if value else None
                parsed.flags.append(FlagUse(match[2], source, match.start(2), kind, literal))
    return parsed


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    text = grammars.as_executed(source)

    def children(node: Node) -> Sequence[Node | str]:
        if node.type != "quoted_argument":
            return node.children
        items = _LIST_ITEM.finditer(text, node.start_byte + 1, node.end_byte - 1)
        return [item[0] for item in items if TreeChange(item.start()) not in changes]

    return grammars.flattened(grammars.parse(tree_sitter_cmake, text), text, children)


def _removal(use: FlagUse, start: int, end: int) -> Fix | None:
    """Remove a flag from a quoted list. An entire argument must stay, since arguments may come in pairs."""
    text, after = use.source.text, use.offset + len(f"{use.name}={use.value}")
    if text[start] != '"' or use.value is None:
        return None
    if text[use.offset - 1] in '";' and text[after] == ";":
        return Fix([Edit(use.offset, after + 1)], [TreeChange(use.offset)])
    if text[use.offset - 1] in '";' and after == end - 1:
        return Fix([Edit(use.offset - (text[use.offset - 1] == ";"), after)], [TreeChange(use.offset)])
    return None
