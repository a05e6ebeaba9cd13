"""Our client against both of Paddle's servers."""

import signal
import socket
import threading

import pytest

from paddle_ucx.backend import network, store, wire
from tests.distributed.real_store import serving


@pytest.fixture(scope="module", params=[True, False], ids=["libuv", "poll"])
def paddle_client(request):
    with serving(request.param) as server:
        yield server


@pytest.fixture
def connection(paddle_client):
    with store.unregistered() as opened, opened.watched():
        yield opened


def test_paddles_client_sees_our_keys(paddle_client, connection):
    paddle_client.set("ucx/theirs", "1")
    connection.set("ours", connection.get("theirs") + "2")
    assert paddle_client.get("ucx/ours") == b"12"


def test_counts_are_not_taken_for_the_end_of_a_wait(connection):
    assert not connection.wait("late", 0)
    client = connection._client
    assert [connection.add("count", amount) for amount in (1, -2, 1 << 61)] == [1, -1, (1 << 61) - 1]
    assert not connection.wait("late", 0)
    assert connection.call(wire.add("one", 1), wire.put("late"), wire.add("other", 1)) == [1, None, 1]
    assert connection.wait("late", 0)
    assert connection._client is client


def test_a_wait_that_was_given_up_does_not_end_a_later_one(connection):
    cancelled = threading.Event()
    cancelled.set()
    assert not connection.wait("first", 0.01, cancelled)
    assert not connection.wait("second", 0)
    connection.set("first", "text")
    connection.add("any", 0)
    assert not connection.wait("second", 0.01)
    assert connection.get("first") == "text"


def test_a_batch_larger_than_the_sockets_buffers_in_both_directions(connection):
    value = bytes(range(256)) * 4096
    assert connection.call(*[wire.put("large", value), wire.get("large")] * 20) == [None, value] * 20


def test_the_largest_value_fits_and_a_larger_one_leaves_the_connection_usable(connection):
    with pytest.raises(ValueError, match="at most"):
        connection.set("largest", "x" * (wire.MAX_VALUE_BYTES + 1))
    connection.set("largest", "x" * wire.MAX_VALUE_BYTES)
    assert len(connection.get("largest")) == wire.MAX_VALUE_BYTES


def test_an_error_from_a_signal_handler_is_no_loss_of_the_store(connection, monkeypatch):
    def alarm(*_):
        raise TimeoutError("the script's own")

    def interrupted(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR2, alarm)
    monkeypatch.setattr(wire.Client, "_receive", interrupted)
    with pytest.raises(TimeoutError, match="script's own"):
        connection.add("interrupted", 5)
    signal.signal(signal.SIGUSR2, before)
    assert connection.add("uninterrupted", 7) == 7


def test_a_server_that_hangs_up_is_lost_for_good(monkeypatch):
    with network.listen() as server:
        monkeypatch.setattr(network, "master", server.getsockname)
        with store.unregistered() as connection:
            with server.accept()[0] as accepted:
                accepted.shutdown(socket.SHUT_RDWR)
            for _ in range(2):
                with pytest.raises(ConnectionError, match="rank 0 has ended"):
                    connection.get("key")
