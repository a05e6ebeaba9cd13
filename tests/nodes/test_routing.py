"""The routes of files between nodes."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_ucx.nodes import routing


def carried_out(planned, holders, count):
    """Each node's own schedule, played through. Returns what the nodes hold, and the files on each edge."""
    held = [{name for name, nodes in holders.items() if node in nodes} for node in range(count)]
    steps, sent = routing.step_count(planned), Counter()
    schedules = [
        routing.schedule(own, node, steps) for node, own in enumerate(routing.for_each_node(planned, count))
    ]
    for step in range(steps):
        edges = {edge: names for schedule in schedules for edge, names in schedule[step].items()}
        for (sender, receiver), names in edges.items():
            assert schedules[sender][step][sender, receiver] == schedules[receiver][step][sender, receiver]
            assert held[sender].issuperset(names)
        for edge, names in edges.items():
            assert held[edge[1]].isdisjoint(names)
            held[edge[1]].update(names)
            sent[edge] += len(names)
    return held, sent


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data(), st.integers(2, 13))
def test_each_node_gets_what_it_wants_once_and_nothing_else(data, count):
    nodes = st.lists(st.integers(0, count - 1), min_size=1, unique=True)
    names = [f"file{number}" for number in range(data.draw(st.integers(1, 6)))]
    holders, wanting = ({name: data.draw(nodes) for name in names} for _ in range(2))
    held, _ = carried_out(routing.deliveries(holders, wanting), holders, count)
    assert held == [
        {name for name in names if node in holders[name] + wanting[name]} for node in range(count)
    ]


@pytest.mark.parametrize("count", [2, 3, 8, 9])
def test_after_a_save_any_one_node_can_be_lost(count):
    files = [[f"of{node}"] + ["manifest"] * (not node) for node in range(count)]
    holders = {name: [node] for node, names in enumerate(files) for name in names}
    held, _ = carried_out(routing.after_save(files, ["manifest"]), holders, count)
    copies = Counter(name for names in held for name in names)
    assert copies == {"manifest": count} | {f"of{node}": 2 for node in range(count)}
    assert max(map(len, held)) == 3


def test_a_node_has_few_neighbors_when_all_want_the_files_of_all():
    count = 128
    holders = {f"of{node}": [node, routing.second_node(node, count)] for node in range(count)}
    held, sent = carried_out(
        routing.deliveries(holders, dict.fromkeys(holders, range(count))), holders, count
    )
    assert held == [set(holders)] * count
    assert max(Counter(node for edge in sent for node in edge).values()) <= 2 * 7
    sent_by_node = Counter()
    for (sender, _), files in sent.items():
        sent_by_node[sender] += files
    assert max(sent_by_node.values()) <= count
