import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.pipeline.links import LinkError, Links, connect, neighbours


@given(st.integers(1, 9), st.integers(1, 6))
def test_the_tree_joins_all_ranks_and_all_neighbouring_stages(count, length):
    pipelines = [list(range(first, count * length, count)) for first in range(count)]
    reached = [0]
    for rank in reached:
        children = neighbours(rank, pipelines)[1]
        assert all(neighbours(child, pipelines)[0] == rank for child in children)
        assert rank + count in children or rank + count >= count * length
        reached += children
    assert sorted(reached) == list(range(count * length))


@pytest.fixture
def ends():
    """Two ranks' connections, made while callers without the secret come first."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        address = listener.getsockname()
        for greeting in b"", b"GET / HTTP/1.1\r\n\r\n", b"guess!00000001":
            with socket.create_connection(address, 5) as stranger:
                stranger.sendall(greeting)
        parent = thread.submit(connect, 0, listener, None, [1], "secret")
        with socket.create_server(("127.0.0.1", 0)) as unused:
            child = connect(1, unused, (0, *address), [], "secret")
        return parent.result(20), child


def test_a_rank_that_ends_between_steps_is_missed_only_when_needed(ends):
    parent, child = map(Links, (0, 1), ends)
    with child.in_step(5):
        child.tell(0, "topic", {"text": "line\nbreak"})
    ends[1][0].shutdown(socket.SHUT_RDWR)
    with parent.in_step(5):
        assert not parent.has_failed_within(0.2)
        assert parent.take(1, "topic") == {"text": "line\nbreak"}
        with pytest.raises(LinkError, match="rank 1 has ended"):
            parent.take(1, "topic")


def test_a_rank_that_ends_in_a_step_stops_the_others_unasked(ends):
    parent, child = map(Links, (0, 1), ends)
    with child.in_step(5):
        ends[1][0].shutdown(socket.SHUT_RDWR)
        assert parent.has_failed_within(20)
    assert parent.failure == "rank 1 has ended"
