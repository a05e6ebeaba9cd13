"""How the ranks reach each other over TCP."""

import ctypes
import os
import socket
from ipaddress import ip_address
from typing import NamedTuple

# Through libc, because wrapping a descriptor in a socket object can make it non-blocking. None of these calls
# waits, so they keep the GIL: to win it back from a busy thread would cost each of them 5 ms.
_libc = ctypes.PyDLL(None)


Address = tuple[str, int]


class Connection(NamedTuple):
    """A TCP connection of this process that Paddle's C++ code holds."""

    descriptor: int
    local_address: Address
    peer_address: Address

    def set_option(self, level: int, option: int, value: int) -> None:
        _libc.setsockopt(self.descriptor, level, option, ctypes.byref(ctypes.c_int(value)), 4)

    def limit_silence(self, seconds: int) -> None:
        """Let the kernel end it if the other host is silent that long, or with 0 never."""
        self.set_option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        self.set_option(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        self.set_option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
        self.set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, seconds > 0)

    def hang_up(self) -> None:
        """The code that holds it then reads the end of the stream."""
        _libc.shutdown(self.descriptor, socket.SHUT_RDWR)


def master() -> Address:
    """Where the store that launch sets up listens."""
    endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def local_host() -> str:
    """This host's address on its way to the master, which every rank can reach."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(master())  # picks the route and sends nothing
        address: str = probe.getsockname()[0]
    # On the master's own host, its name may stand for the loopback.
    return master()[0] if ip_address(address).is_loopback else address


def listen() -> socket.socket:
    """A server socket on a free port. If this host goes by a name, it listens on all of its addresses."""
    try:
        address = str(ip_address(local_host()))
    except ValueError:
        address = ""
    return socket.create_server((address, 0))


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
