"""Reachability in a directed graph."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)
Label = TypeVar("Label")


def descendants(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node] | None]) -> set[Node]:
    """The start nodes, and all that they lead to."""
    queue = list(seen := set(starts))
    for node in queue:
        for successor in successors(node) or ():
            if successor not in seen:
                seen.add(successor)
                queue.append(successor)
    return seen


def ancestors(ends: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """The end nodes, and all that lead to them."""
    return descendants(ends, reverse(edges).get)


def origins(
    starts: Mapping[Node, Label], successors: Callable[[Node], Iterable[Node] | None]
) -> dict[Node, Label]:
    """As `descendants`, each with the label of the nearest start."""
    queue = list(labels := dict(starts))
    for node in queue:
        for successor in successors(node) or ():
            if successor not in labels:
                labels[successor] = labels[node]
                queue.append(successor)
    return labels


def reverse(edges: Mapping[Node, Iterable[Node]]) -> dict[Node, list[Node]]:
    predecessors = defaultdict(list)
    for node, successors in edges.items():
        for successor in successors:
            predecessors[successor].append(node)
    return dict(predecessors)
