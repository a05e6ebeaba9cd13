"""The protocol of Paddle's TCPStore, from tcp_store.h. Keys and values follow their lengths."""

import socket
import struct
from typing import BinaryIO

from paddle_ucx.backend.network import Address

CODE, LENGTH, _AMOUNT = struct.Struct("i"), struct.Struct("N"), struct.Struct("q")
_ADD, GET, SET, WAIT = 0, 1, 3, 4
STOP_WAIT = 1
_KEY_PREFIX = b"/"  # as Paddle's client sends it, or the two would not see each other's keys


class Client:
    """Unlike Paddle's client it can wait for weeks, on a daemon thread, while other threads call `set`."""

    def __init__(self, server: Address, connecting_seconds: float) -> None:
        self._socket = socket.create_connection(server, connecting_seconds)
        self._socket.settimeout(None)
        self._replies = self._socket.makefile("rb")

    def keep_alive(self) -> None:
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            self._socket.setsockopt(socket.IPPROTO_TCP, option, 60)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def get(self, key: str) -> bytes:
        self._send(WAIT, key)
        self._reply(CODE)
        self._send(GET, key)
        return self._replies.read(self._reply(LENGTH))

    def set(self, key: str, text: str) -> None:
        """It gets no reply."""
        self._send(SET, key, with_length(text.encode()))

    def add(self, key: str, amount: int) -> int:
        self._send(_ADD, key, _AMOUNT.pack(amount))
        return self._reply(_AMOUNT)

    def close(self) -> None:
        with self._socket, self._replies:
            self._socket.shutdown(socket.SHUT_RDWR)  # also for the copies that forked processes have

    def _send(self, command: int, key: str, rest: bytes = b"") -> None:
        self._socket.sendall(CODE.pack(command) + with_length(_KEY_PREFIX + key.encode()) + rest)

    def _reply(self, kind: struct.Struct) -> int:
        try:
            return read_number(self._replies, kind)
        except struct.error:
            raise ConnectionResetError from None


def with_length(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def read_number(stream: BinaryIO, kind: struct.Struct) -> int:
    return int(kind.unpack(stream.read(kind.size))[0])


def read_bytes(stream: BinaryIO) -> bytes:
    return stream.read(read_number(stream, LENGTH))
