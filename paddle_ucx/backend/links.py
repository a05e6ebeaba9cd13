"""One-way gloo groups of two ranks, which carry host memory beside any device's collectives."""

import fcntl
import os
import socket
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from paddle.base import core

from paddle_ucx.backend import places, store, tensors
from paddle_ucx.backend.protocols import Array
from paddle_ucx.backend.tensors import Memory

MESSAGE_BYTES = 4 << 20

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915
# Paddle numbers its own groups from 0, and finds a communicator by that number alone.
_FIRST_GROUP_ID = 1 << 30


class Link:
    """This rank's end. Both ends make it at the same time, and one thread uses it at a time.

    Its calls raise ConnectionError, after which it is ruined. gloo gives up on a peer after 30 seconds.

    Args:
        name: The same at both ends, and new in the job.
        host: The address at which the other end reaches this one.
    """

    def __init__(self, name: str, is_sender: bool, host: str) -> None:
        number = _FIRST_GROUP_ID + zlib.crc32(name.encode()) % _FIRST_GROUP_ID
        with _as_connection_errors(), store.prefixed(f"links/{name}") as meeting, _on_interface_of(host):
            group = core.ProcessGroupGloo.create(meeting, int(not is_sender), 2, number)
        self._group, self._is_sender = group, is_sender
        self._header = tensors.allocate((2,), "int64", places.HOST)
        self._payload = tensors.allocate((MESSAGE_BYTES,), "uint8", places.HOST)
        self.buffer: Array = self._payload.array()

    def send(self, size: int, tag: int) -> None:
        """The first bytes of `buffer`, and a signed 64-bit number."""
        self._header.array()[:] = size, tag
        self._carry(self._header)
        self._carry_payload(size)

    def receive(self) -> tuple[Array, int]:
        """The bytes are valid until the next call."""
        self._carry(self._header)
        size, tag = map(int, self._header.array())
        self._carry_payload(size)
        return np.asarray(self.buffer[:size]), tag

    def _carry_payload(self, size: int) -> None:
        if size:
            self._carry(tensors.view(self._payload, (size,), "uint8"))

    def _carry(self, memory: Memory) -> None:
        with _as_connection_errors():
            if self._is_sender:
                self._group.send(memory.tensor, 1, True)
            else:
                self._group.recv(memory.tensor, 0, True)


@contextmanager
def _as_connection_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ConnectionError(str(error).strip().splitlines()[0]) from error


@contextmanager
def _on_interface_of(host: str) -> Iterator[None]:
    """By default gloo listens at the host's name, which often stands for the loopback."""
    if os.environ.get(_INTERFACE_VARIABLE) or not (interface := _interface_of(host)):
        yield
        return
    os.environ[_INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        del os.environ[_INTERFACE_VARIABLE]


def _interface_of(host: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == host:
                    return name
    return None
