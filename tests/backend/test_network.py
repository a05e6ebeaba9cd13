import pytest

from paddle_ucx.backend import network
from paddle_ucx.backend.network import Route
from tests.processes import free_port

# The master's host takes its own name for the loopback.
MASTER = Route("127.0.0.1", "127.0.1.1")
FIRST, SECOND = Route("192.0.2.2", "192.0.2.1"), Route("192.0.2.3", "192.0.2.1")
# Other addresses of the loopback stand in for the master's real ones, since a test can bind them.
NEAR, FAR = Route("192.0.2.2", "127.0.0.2"), Route("198.51.100.2", "127.0.0.3")


@pytest.mark.parametrize(
    ("local", "callers", "listens_at", "called_at"),
    [
        (MASTER, [MASTER], "127.0.0.1", ["127.0.0.1"]),
        (FIRST, [FIRST], "127.0.0.1", ["127.0.0.1"]),
        (FIRST, [FIRST, SECOND, MASTER], "192.0.2.2", ["192.0.2.2"] * 3),
        (MASTER, [MASTER, NEAR], "127.0.0.2", ["127.0.0.2"] * 2),
        (MASTER, [MASTER, NEAR, FAR], "0.0.0.0", ["127.0.0.1", "127.0.0.2", "127.0.0.3"]),
    ],
)
def test_a_rank_listens_where_its_callers_reach_it(local, callers, listens_at, called_at):
    assert network.listening_host(local, callers) == listens_at
    assert [network.calling_host(caller, local, listens_at) for caller in callers] == called_at


def test_a_master_behind_a_nat_listens_on_its_route_to_the_caller(monkeypatch):
    monkeypatch.setattr(network, "_ends_of_route", lambda host: ("198.51.100.7", host))
    caller = Route("203.0.113.2", "203.0.113.1")
    assert network.listening_host(MASTER, [caller]) == "198.51.100.7"
    assert network.calling_host(caller, MASTER, "198.51.100.7") == "203.0.113.1"


def test_a_server_takes_the_first_free_port():
    ports = [free_port(), free_port()]
    with network.listen(ports=ports) as first, network.listen(ports=ports) as second:
        assert [first.getsockname(), second.getsockname()] == [("127.0.0.1", port) for port in ports]
        with pytest.raises(OSError, match="already in use"):
            network.listen(ports=ports)
