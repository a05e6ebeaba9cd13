import socket
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.pipeline.runtime import control_plane
from paddle_ucx.pipeline.runtime.control_plane import (
    ControlPlane,
    PipelineStoppedError,
    Timeouts,
    Topic,
    neighbors,
)
from tests.pipeline.waiting import PATIENCE_SECONDS, connected_pair, wait_until

TOPIC = Topic("topic")


@given(st.integers(1, 9), st.integers(1, 6))
def test_the_tree_joins_all_ranks_and_all_neighboring_stages(count, length):
    pipelines = [list(range(first, count * length, count)) for first in range(count)]
    reached = [0]
    for rank in reached:
        children = neighbors(rank, pipelines)[1]
        assert all(neighbors(child, pipelines)[0] == rank for child in children)
        assert rank + count in children or rank + count >= count * length
        reached += children
    assert sorted(reached) == list(range(count * length))


@pytest.fixture
def ends():
    """Two ranks' connections with each other."""
    child, parent = connected_pair()
    return {1: parent}, {0: child}


def test_a_rank_that_ends_between_steps_is_missed_only_when_needed(ends):
    parent, child = map(ControlPlane, (0, 1), ends)
    with child.in_step(Timeouts()):
        child.send(0, TOPIC, {"text": "line\nbreak"})
    ends[1][0].shutdown(socket.SHUT_WR)
    wait_until(lambda: parent._disconnected, "the end of the connection")
    with parent.in_step(Timeouts()):
        assert parent.recv(1, TOPIC) == {"text": "line\nbreak"}
        assert parent.failure is None
        with pytest.raises(PipelineStoppedError, match="rank 1 has ended"):
            parent.recv(1, TOPIC)


def test_a_rank_that_ends_in_a_step_stops_the_others_unasked(ends):
    parent, child = map(ControlPlane, (0, 1), ends)
    with child.in_step(Timeouts()):
        ends[1][0].shutdown(socket.SHUT_RDWR)
        assert parent.has_failed_within(PATIENCE_SECONDS)
    assert parent.failure == "rank 1 has ended"


def test_a_timeout_names_the_stuck_rank_and_not_a_neighbor_that_waits_for_it(monkeypatch):
    monkeypatch.setattr(control_plane, "BLAME_SECONDS", PATIENCE_SECONDS)
    upper, lower = connected_pair(), connected_pair()
    first, middle, last = map(
        ControlPlane, range(3), [{1: upper[0]}, {0: upper[1], 2: lower[0]}, {1: lower[1]}]
    )
    cause = "rank 2 has not answered in 0.01 s"
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(middle.recv, 2, TOPIC)
        wait_until(lambda: middle._awaited_peer == 2, "the middle rank to wait")
        with first.in_step(Timeouts(0.01)), pytest.raises(PipelineStoppedError, match=cause):
            first.recv(1, TOPIC)
    assert last.has_failed_within(PATIENCE_SECONDS)
    assert str(waiting.exception()) == last.failure == cause


def test_a_timeout_names_a_neighbor_that_cannot_even_answer_for_itself(ends, monkeypatch):
    monkeypatch.setattr(control_plane, "BLAME_SECONDS", 0.01)
    parent = ControlPlane(0, ends[0])
    with parent.in_step(Timeouts(0.01)), pytest.raises(PipelineStoppedError, match="rank 1 has not answered"):
        parent.recv(1, TOPIC)


@pytest.mark.parametrize(("silence", "milliseconds"), [(None, 120_000), (7.5, 7500), (inf, 2**31 - 1)])
def test_the_kernel_is_told_how_long_a_host_may_be_silent(ends, silence, milliseconds):
    with ControlPlane(0, ends[0]).in_step(Timeouts(5, silence) if silence else Timeouts(5)):
        assert ends[0][1].getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == milliseconds
