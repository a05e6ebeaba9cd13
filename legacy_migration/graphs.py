"""Walking a directed graph."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reached(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """With the starts."""
    waiting = list(seen := set(starts))
    for node in waiting:
        for one in successors(node):
            if one not in seen:
                seen.add(one)
                waiting.append(one)
    return seen


def reaching(ends: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """With the ends."""
    predecessors = defaultdict(list)
    for node, successors in edges.items():
        for one in successors:
            predecessors[one].append(node)
    return reached(ends, predecessors.__getitem__)
