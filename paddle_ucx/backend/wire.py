"""The protocol of Paddle's TCPStore, from tcp_store.h. Keys and values follow their lengths.

Both of its servers, with libuv and without, take a connection's requests in order, and a WAIT does not hold
up those after it. The one with libuv loses count if a connection has two WAITs.
"""

import errno
import select
import socket
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from paddle_ucx.backend import network
from paddle_ucx.backend.network import Address

CODE, LENGTH, AMOUNT = struct.Struct("i"), struct.Struct("N"), struct.Struct("q")
ADD, GET, SET, WAIT = 0, 1, 3, 4
STOP_WAIT = CODE.pack(1)
MAX_VALUE_BYTES = 16 << 20  # for more the server hangs up

# Paddle's client sends the slash too. Keys of up to 15 bytes take the server the least memory.
_KEY_PREFIX = b"/ucx/"
_RECEIVE_BYTES = 1 << 16


class Request(NamedTuple):
    """One call to the store."""

    command: int
    key: str
    argument: Any = None

    def encoded(self) -> bytes:
        start = CODE.pack(self.command) + with_length(_KEY_PREFIX + self.key.encode())
        if self.command == ADD:
            # Counts are stored doubled, so that no reply begins as the end of a WAIT does.
            return start + AMOUNT.pack(2 * self.argument)
        if self.command != SET:
            return start
        if len(self.argument) > MAX_VALUE_BYTES:
            raise ValueError(f"the store takes at most {MAX_VALUE_BYTES} bytes for a key")
        return start + with_length(self.argument)


def add(key: str, amount: int) -> Request:
    """Its reply is the new count, of up to 62 bits."""
    return Request(ADD, key, amount)


def get(key: str) -> Request:
    """Of a key that is known to be set."""
    return Request(GET, key)


def put(key: str, value: bytes = b"") -> Request:
    """Its reply is None, and nothing waits for it."""
    return Request(SET, key, value)


def reset(key: str, count: int = 0) -> Request:
    return put(key, b"%d" % (2 * count))


class Client:
    """Unlike Paddle's client it sends requests in batches, survives signals, and can stop waiting.

    Attributes:
        patience: For how many seconds the server may be silent within a call, before SilentServerError.
    """

    def __init__(self, server: Address, connecting_seconds: float) -> None:
        self._socket = socket.create_connection(server, connecting_seconds)
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = network.Connection(self._socket.fileno(), self._socket.getsockname(), server)
        self.patience: float | None = None
        self._received = bytearray()
        self._awaited: str | None = None
        self._is_woken = False
        self._is_in_step = True  # not after an exception within a call

    def can_send(self, requests: Iterable[Request]) -> bool:
        """Whether their replies could be told from those still to come. If not, use a new client."""
        return self._is_in_step and (
            self._awaited is None
            or all(
                command in (ADD, SET) or (command, key) == (WAIT, self._awaited)
                for command, key, _ in requests
            )
        )

    def call(self, requests: Sequence[Request]) -> list[Any]:
        encoded = b"".join(request.encoded() for request in requests)
        self._is_in_step = False
        self._send(encoded)
        replies = [self._reply(request.command) for request in requests]
        self._is_in_step = True
        return replies

    def send_now(self, request: Request) -> None:
        """A small SET, which any thread may send while another waits, and so may a signal handler."""
        self._socket.sendall(request.encoded())

    def wait(self, key: str, seconds: float | None, hang_ups: Iterable[int] = ()) -> bool:
        """Whether the key is set in time, and before one of those sockets ends. A further call waits on."""
        if self._awaited is None:
            self._is_in_step = False
            self._send(Request(WAIT, key).encoded())
            self._awaited, self._is_woken, self._is_in_step = key, False, True
        if not (self._is_woken or self._received or self._poll(select.POLLIN, seconds, hang_ups)):
            return False
        self._is_in_step = False
        if not self._is_woken:
            self._take(CODE.size)
        self._awaited, self._is_in_step = None, True
        return True

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also for the copies that forked processes have

    def _reply(self, command: int) -> Any:
        if command == GET:
            return self._take(LENGTH.unpack(self._take(LENGTH.size))[0])
        if command != ADD:
            return None
        if (start := self._take(CODE.size)) == STOP_WAIT:
            self._is_woken, start = True, self._take(CODE.size)
        return AMOUNT.unpack(start + self._take(AMOUNT.size - CODE.size))[0] // 2

    def _send(self, encoded: bytes) -> None:
        rest = memoryview(encoded)
        while rest:
            try:
                rest = rest[self._socket.send(rest, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                # The server without libuv reads no request while it cannot send a reply.
                if self._require(select.POLLIN | select.POLLOUT) & select.POLLIN:
                    self._receive()

    def _take(self, size: int) -> bytes:
        while len(self._received) < size:
            self._require(select.POLLIN)
            self._receive()
        taken = bytes(self._received[:size])
        del self._received[:size]
        return taken

    def _receive(self) -> None:
        if not (received := self._socket.recv(_RECEIVE_BYTES)):
            raise OSError(errno.ECONNRESET, "the store has hung up")
        self._received += received

    def _require(self, events: int) -> int:
        # Ticks rather than a deadline, which would have passed when a suspended job wakes up.
        ticks = 0
        while not (ready := self._poll(events, None if self.patience is None else 1)):
            if (ticks := ticks + 1) >= (self.patience or 0):
                raise SilentServerError
        return ready

    def _poll(self, events: int, seconds: float | None, hang_ups: Iterable[int] = ()) -> int:
        poller = select.poll()
        for descriptor in hang_ups:
            poller.register(descriptor, select.POLLRDHUP)
        poller.register(self._socket, events)
        return dict(poller.poll(None if seconds is None else 1000 * seconds)).get(self._socket.fileno(), 0)


class SilentServerError(OSError):
    """The server's host answers, and its process does not."""


def with_length(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def read_number(stream: BinaryIO, kind: struct.Struct) -> int:
    return int(kind.unpack(stream.read(kind.size))[0])


def read_bytes(stream: BinaryIO) -> bytes:
    return stream.read(read_number(stream, LENGTH))
