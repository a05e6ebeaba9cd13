"""tree-sitter, with offsets in characters."""

from collections.abc import Iterator
from functools import cache
from types import ModuleType

from tree_sitter import Language, Node, Parser

from legacy_migration.sources.text import Unparsed

MAX_DEPTH = 500


@cache
def _language(grammar: ModuleType) -> Language:
    return Language(grammar.language())


def parse(grammar: ModuleType, text: str) -> Node:
    # One byte for each character. These languages give no other than ASCII a meaning.
    return Parser(_language(grammar)).parse(text.encode("ascii", "replace") + b"\n").root_node


def require_whole(root: Node, language: str) -> None:
    if root.has_error:
        faults = (node for node, _ in descend(root) if node.is_error or node.is_missing)
        raise Unparsed(f"the {language} here is not understood", next(faults, root).start_byte)


def descend(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each node in the order of the text, with its parent."""
    waiting = [(root, root, 0)]
    while waiting:
        node, parent, depth = waiting.pop()
        yield node, parent
        # Lists such as a && b && c nest once for each item.
        if (depth := depth + (node.type != "list")) > MAX_DEPTH:
            raise Unparsed(f"it is nested more than {MAX_DEPTH} levels deep", node.start_byte)
        waiting += [(child, node, depth) for child in reversed(node.children)]
