"""Dockerfiles: ENV and ARG, and the commands in RUN, CMD and ENTRYPOINT."""

from collections.abc import Collection

import tree_sitter_containerfile
from tree_sitter import Node

from legacy_migration.checker.parsers import flags, grammars, shell
from legacy_migration.checker.parsers.edits import Fix, TreeChange, without, word_removal
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Source

_ASSIGNING = "env_instruction", "arg_instruction"


def parse(source: Source) -> ParsedFile:
    root, parsed = grammars.parse(tree_sitter_containerfile, source.text), ParsedFile(source)
    grammars.require_no_errors(root, "Dockerfile syntax")
    for node, parent in grammars.descend(root):
        if node.type in _ASSIGNING:
            _read_pairs(parsed, node, is_removable=parent == root)
        elif node.type in ("shell_command", "heredoc_block"):
            shell.read_embedded(parsed, node.start_byte, node.end_byte)
        elif node.type == "label_instruction":
            parsed.prose.append(node.byte_range)
        elif node.type == "json_string_array":
            words = [child.byte_range for child in node.named_children if child.type == "json_string"]
            shell.read_words(parsed, words)
    return parsed


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    def counts(node: Node) -> bool:
        if node.type in _ASSIGNING:
            return any(map(counts, _pairs(node)))
        return node.type not in ("line_continuation", "\n") and TreeChange(node.start_byte) not in changes

    text = grammars.as_executed(source)
    root = grammars.parse(tree_sitter_containerfile, text)
    return grammars.flattened(root, text, lambda node: list(filter(counts, node.children)))


def _pairs(instruction: Node) -> list[Node]:
    return [child for child in instruction.named_children if child.type.endswith("_pair")]


def _read_pairs(parsed: ParsedFile, instruction: Node, is_removable: bool) -> None:
    source = parsed.source
    pairs = _pairs(instruction)
    has_comments = any(child.type == "comment" for child in instruction.children)
    for pair in pairs:
        key, *values = pair.named_children
        if (name := source.text[key.start_byte : key.end_byte]) not in flags.WATCHED:
            continue
        value = flags.literal(source.text[values[0].start_byte : values[-1].end_byte]) if values else None
        removal = None
        if is_removable and value is not None and not has_comments:
            if len(pairs) == 1:
                edit = without(source, instruction.start_byte, pair.end_byte)
            else:
                previous_end = pairs[-2].end_byte if pair == pairs[-1] else None
                edit = word_removal(source, pair.byte_range, previous_end)
            removal = Fix([edit], [TreeChange(pair.start_byte)], (instruction.start_byte, len(pairs)))
        parsed.flags.append(FlagUse(name, source, key.start_byte, FlagUseKind.ENVIRONMENT, value, removal))
