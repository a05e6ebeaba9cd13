"""tree-sitter, with offsets in characters."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import ModuleType

from tree_sitter import Language, Node, Parser

from legacy_migration.checker.parsers.text import Source, SourceError

MAX_DEPTH = 500


@cache
def _language(grammar: ModuleType) -> Language:
    return Language(grammar.language())


def parse(grammar: ModuleType, text: str) -> Node:
    # One byte for each character. Only ASCII has a meaning in these languages.
    return Parser(_language(grammar)).parse(text.encode("ascii", "replace") + b"\n").root_node


def as_executed(source: Source) -> str:
    """The text as these languages read it: a lone CR ends no line, unless the file has no LF at all."""
    return source.text_with_crs if "\n" in source.text_with_crs else source.text


def flattened(root: Node, text: str, children: Callable[[Node], Sequence[Node | str]]) -> list[object]:
    """The tree as a list that can be compared. `children` gives those that count, or words in their place."""
    require_no_errors(root, "syntax")
    items: list[object] = []
    waiting: list[Node | str] = [root]
    while waiting:
        if isinstance(node := waiting.pop(), str):
            items.append(node)
        elif node.child_count or node == root:
            kept = children(node)
            items.append((node.type, len(kept)))
            waiting += kept
        else:
            items.append((node.type, text[node.start_byte : node.end_byte]))
    return items


def require_no_errors(root: Node, language: str) -> None:
    if root.has_error:
        faults = (node for node, _ in descend(root) if node.is_error or node.is_missing)
        raise SourceError(f"the {language} here is not understood", next(faults, root).start_byte)


def descend(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each node in the order of the text, with its parent."""
    waiting = [(root, root, 0)]
    while waiting:
        node, parent, depth = waiting.pop()
        yield node, parent
        # Lists such as a && b && c nest once for each item.
        if (depth := depth + (node.type != "list")) > MAX_DEPTH:
            raise SourceError(f"it is nested more than {MAX_DEPTH} levels deep", node.start_byte)
        waiting += [(child, node, depth) for child in reversed(node.children)]
