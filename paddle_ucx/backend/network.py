"""How the ranks reach each other over TCP."""

import ctypes
import os
import socket
from ipaddress import ip_address


def master() -> tuple[str, int]:
    """Where the store that launch sets up listens."""
    endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def own_host() -> str:
    """This host's address on its way to the master, which every rank can reach."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(master())  # picks the route and sends nothing
        address: str = probe.getsockname()[0]
    # On the master's own host, its name may stand for the loopback.
    return master()[0] if ip_address(address).is_loopback else address


def listen() -> socket.socket:
    """On a free port of `own_host`. A name may mean another address elsewhere, so it takes them all."""
    try:
        address = str(ip_address(own_host()))
    except ValueError:
        address = ""
    return socket.create_server((address, 0))


def send_without_delay(port: int) -> None:
    """A store's client sends a request in pieces with Nagle's algorithm on, which costs 40 ms a call."""
    # Through libc, because wrapping a descriptor in a socket object can make it non-blocking.
    libc, address = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    for descriptor in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        connected = not libc.getpeername(descriptor, address, ctypes.byref(ctypes.c_uint(len(address))))
        if connected and int.from_bytes(address.raw[2:4], "big") == port:
            libc.setsockopt(
                descriptor, socket.IPPROTO_TCP, socket.TCP_NODELAY, ctypes.byref(ctypes.c_int(1)), 4
            )
