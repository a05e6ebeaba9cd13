"""Which node sends which files to which, and when. Nodes go by their numbers.

Files that many nodes want spread as in a binomial tree, among those nodes alone. So a node has a number of
neighbors that is logarithmic in the job, and passes on only what it wants itself.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

Edge = tuple[int, int]  # a sender and a receiver


class Bundle(NamedTuple):
    """Files that the same nodes hold, and the same nodes want."""

    holders: Sequence[int]
    names: Sequence[str]


class Delivery(NamedTuple):
    """All that one set of nodes wants. They are in order, and some may hold a file already."""

    wanting: Sequence[int]
    bundles: Sequence[Bundle]


def second_node(node: int, count: int) -> int:
    """The one that keeps a copy of this node's files. Neighbors share a rack, and tend to fail together."""
    return (node + count // 2) % count


def deliveries(holders: Mapping[str, Sequence[int]], wanting: Mapping[str, Sequence[int]]) -> list[Delivery]:
    """By the files' names. It is quickest if files that are wanted alike have the same list."""
    groups: dict[tuple[int, ...], dict[tuple[int, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    by_identity = {id(nodes): nodes for nodes in wanting.values()}
    bundles_of = {identity: groups[tuple(sorted(nodes))] for identity, nodes in by_identity.items()}
    for name, nodes in wanting.items():
        bundles_of[id(nodes)][tuple(holders[name])].append(name)
    planned = [
        Delivery(nodes, [Bundle(held, names) for held, names in bundles.items() if not {*held} >= {*nodes}])
        for nodes, bundles in groups.items()
    ]
    return [delivery for delivery in planned if delivery.bundles]


def after_save(names_by_node: Sequence[Collection[str]], common: Sequence[str]) -> list[Delivery]:
    """Each file goes to a second node, and the `common` ones from the first node to all."""
    count = len(names_by_node)
    copies = [
        Delivery([second_node(node, count)], [Bundle([node], names)])
        for node, held in enumerate(names_by_node)
        if (names := sorted(set(held).difference(common)))
    ]
    return [Delivery(list(range(count)), [Bundle([0], common)]), *copies]


def step_count(planned: Iterable[Delivery]) -> int:
    return max((1 + (len(delivery.wanting) - 1).bit_length() for delivery in planned), default=0)


def for_each_node(planned: Iterable[Delivery], count: int) -> list[list[Delivery]]:
    """The deliveries in which each node takes part."""
    by_node: list[list[Delivery]] = [[] for _ in range(count)]
    for delivery in planned:
        wanting, outside = set(delivery.wanting), defaultdict(list)
        for node in wanting:
            by_node[node].append(delivery)
        for bundle in delivery.bundles:
            if wanting.isdisjoint(bundle.holders):
                outside[bundle.holders[0]].append(bundle)
        for node, bundles in outside.items():
            by_node[node].append(Delivery(delivery.wanting, bundles))
    return by_node


def schedule(planned: Iterable[Delivery], node: int, steps: int) -> list[dict[Edge, list[str]]]:
    """For each step, the files that this node sends and receives. Both ends have them in the same order."""
    by_step: list[dict[Edge, list[str]]] = [defaultdict(list) for _ in range(steps)]
    for wanting, bundles in planned:
        positions = {member: position for position, member in enumerate(wanting)}
        for holders, names in bundles:
            for step, edge in _edges_at(node, holders, wanting, positions):
                by_step[step][edge] += names
    return [{edge: sorted(names) for edge, names in edges.items()} for edges in by_step]


def _edges_at(
    node: int, holders: Sequence[int], wanting: Sequence[int], positions: Mapping[int, int]
) -> Iterator[tuple[int, Edge]]:
    size = len(wanting)
    root = next((positions[holder] for holder in holders if holder in positions), None)
    if root is None:
        root = holders[0] % size
        if node in (edge := (holders[0], wanting[root])):
            yield 0, edge
    if node not in positions:
        return
    distance = (positions[node] - root) % size
    if distance and node not in holders:
        level = distance.bit_length() - 1
        yield 1 + level, (wanting[(positions[node] - (1 << level)) % size], node)
    for level in range(distance.bit_length(), (size - distance - 1).bit_length()):
        if (receiver := wanting[(positions[node] + (1 << level)) % size]) not in holders:
            yield 1 + level, (node, receiver)
