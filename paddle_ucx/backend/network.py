"""How the ranks reach each other over TCP."""

import ctypes
import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

# Through libc, because wrapping a descriptor in a socket object can make it non-blocking. None of these calls
# waits, so they keep the GIL: to win it back from a busy thread would cost each of them 5 ms.
_libc = ctypes.PyDLL(None)


Address = tuple[str, int]

LOOPBACK = "127.0.0.1"
_ALL_ADDRESSES = "0.0.0.0"


class Route(NamedTuple):
    """Both ends of a host's way to the master. Every rank can reach the source, unless `is_loopback`."""

    source: str
    master: str

    @property
    def is_loopback(self) -> bool:
        """On the master's own host, its name may stand for the loopback, and elsewhere for a real address."""
        return ip_address(self.source).is_loopback


class Connection(NamedTuple):
    """A TCP connection of this process that other code holds, such as Paddle's C++."""

    descriptor: int
    local_address: Address
    peer_address: Address

    def set_option(self, level: int, option: int, value: int) -> None:
        _libc.setsockopt(self.descriptor, level, option, ctypes.byref(ctypes.c_int(value)), 4)

    def limit_silence(self, seconds: int) -> None:
        """Let the kernel end it if the other host is silent that long, or with 0 only after hours.

        The probes go on in any case, or a firewall would forget a connection that idles until a preemption.
        """
        self.set_option(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2 if seconds else 120)
        self.set_option(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)
        self.set_option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
        self.set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.set_option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1 if seconds else 60)

    def hang_up(self) -> None:
        """The code that holds it then reads the end of the stream."""
        _libc.shutdown(self.descriptor, socket.SHUT_RDWR)


def master() -> Address:
    """Where the store that launch sets up listens."""
    endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def route_to_master() -> Route:
    return Route(*_ends_of_route(master()[0]))


def listening_host(local: Route, callers: Iterable[Route]) -> str:
    """The address at which ranks with those routes reach this host."""
    remote = [caller for caller in callers if caller.source != local.source]
    if not remote:
        return LOOPBACK
    if not local.is_loopback:
        return local.source
    hosts = set(map(_master_address_for, remote))
    return hosts.pop() if len(hosts) == 1 else _ALL_ADDRESSES


def calling_host(local: Route, listener: Route, host: str) -> str:
    """Where this host reaches a rank that listens at `host`. A NAT may stand in front of the master."""
    if listener.is_loopback and not local.is_loopback:
        return local.master
    return LOOPBACK if host == _ALL_ADDRESSES else host


def _master_address_for(caller: Route) -> str:
    """On the master's host: the address at which that caller's packets arrive."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.bind((caller.master, 0))
        return caller.master
    with suppress(OSError):
        return _ends_of_route(caller.source)[0]
    return _ALL_ADDRESSES


def _ends_of_route(host: str) -> tuple[str, str]:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, master()[1]))  # picks the route and sends nothing
        return probe.getsockname()[0], probe.getpeername()[0]


def listen(host: str = LOOPBACK, ports: Sequence[int] = (0,)) -> socket.socket:
    """A server socket on the first of these ports that is free. One in TIME_WAIT is, and 0 stands for any."""
    for port in ports[:-1]:
        with suppress(OSError):
            return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    return socket.create_server((host, ports[-1]), backlog=socket.SOMAXCONN)


def connections() -> list[Connection]:
    return [
        Connection(descriptor, local, peer)
        for descriptor in map(int, os.listdir("/proc/self/fd"))
        if (peer := _address("getpeername", descriptor)) and (local := _address("getsockname", descriptor))
    ]


def clients_of(port: int) -> list[Connection]:
    """The connections that this process has accepted on a port."""
    return [connection for connection in connections() if connection.local_address[1] == port]


def send_without_delay(port: int) -> list[Connection]:
    """A store's client sends a request in pieces with Nagle's algorithm on, which costs 40 ms a call."""
    to_store = [connection for connection in connections() if connection.peer_address[1] == port]
    for connection in to_store:
        connection.set_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return to_store


def _address(call: str, descriptor: int) -> Address | None:
    """Paddle's store knows only IPv4."""
    address = ctypes.create_string_buffer(128)
    failed = getattr(_libc, call)(descriptor, address, ctypes.byref(ctypes.c_uint(len(address))))
    if failed or ctypes.c_ushort.from_buffer(address).value != socket.AF_INET:
        return None
    return socket.inet_ntoa(address.raw[4:8]), int.from_bytes(address.raw[2:4], "big")
