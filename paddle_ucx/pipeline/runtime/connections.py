"""Making the control plane's connections: on which ports, and only between the ranks of this job.

The listener sends a nonce. The caller answers with who it is, a nonce of its own and an HMAC of all that, and
the listener with another HMAC. So each proves that it has the job's secret, and neither sends it.
"""

import hmac
import os
import re
import secrets
import selectors
import socket
import struct
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from paddle_ucx.backend import network
from paddle_ucx.errors import PipelineError

Ports = tuple[int, int] | range

PORTS_VARIABLE = "PADDLE_UCX_PORTS"
CONNECT_SECONDS = 120
# Beyond this many unfinished handshakes the oldest is dropped, or stray clients could use up the descriptors.
MAX_HANDSHAKES = 256

_EXAMPLE = "(20000, 20100)"
_RETRY_SECONDS = 0.05
_NONCE_BYTES = _PROOF_BYTES = 32
_CLAIM = struct.Struct(f"!II{_NONCE_BYTES}s")  # a Caller, and its nonce
_ports: range | None = None


class Caller(NamedTuple):
    """The end of a connection that opens it."""

    rank: int
    for_watchdog: bool = False


class _Handshake(NamedTuple):
    """What a listener has sent to a client, and has received so far."""

    nonce: bytes
    received: bytearray


def use_ports(ports: Ports | None) -> None:
    """Listen only on these from now on. None changes nothing, and checks the variable if that applies."""
    global _ports
    if ports is None:
        allowed_ports()
    elif isinstance(ports, range):
        _ports = _port_range("ports", ports, ports.step == 1 and (ports.start, ports.stop - 1), _EXAMPLE)
    else:
        _ports = _port_range("ports", ports, ports, _EXAMPLE)


def allowed_ports() -> range | None:
    """Those given to `use_ports`, or else in the environment. None stands for any."""
    if _ports or not (text := os.environ.get(PORTS_VARIABLE, "").strip()):
        return _ports
    match = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})", text)
    return _port_range(PORTS_VARIABLE, text, match and list(map(int, match.groups())), "20000-20100")


def _port_range(name: str, given: object, ends: object, example: str) -> range:
    match ends:
        case [int(first), int(last)] if 1 <= first <= last <= 65535:
            return range(first, last + 1)
    raise PipelineError(
        name, f"it is {given!r}", f"Give the first and the last port, from 1 to 65535, as in {example}"
    )


class Listener:
    """Accepts the expected callers on a thread of its own, until it is closed, and drops other clients."""

    def __init__(self, rank: int, host: str, expected: Collection[Caller], secret: bytes) -> None:
        self.connections: dict[Caller, socket.socket] = {}  # the user's to close
        self._rank, self._expected, self._secret = rank, expected, secret
        self._server = _listen(rank, host)
        self._server.setblocking(False)
        self.address: network.Address = self._server.getsockname()
        self._handshakes: dict[socket.socket, _Handshake] = {}  # the oldest first
        self._stop, self._stopped = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        for source in self._server, self._stopped:
            self._selector.register(source, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="ucx-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.send(b"\0")
        self._thread.join()
        self._selector.close()
        for opened in self._server, self._stop, self._stopped, *self._handshakes:
            opened.close()

    def _serve(self) -> None:
        while self._stopped not in (ready := {key.fileobj for key, _ in self._selector.select()}):
            for client in [client for client in self._handshakes if client in ready]:
                try:
                    self._read(client)
                except OSError:
                    self._drop(client)
            if self._server in ready:
                self._accept()

    def _accept(self) -> None:
        try:
            client, _ = self._server.accept()
        except (BlockingIOError, ConnectionError):
            return  # it has left already
        except OSError:  # no descriptor is free
            if self._handshakes:
                self._drop(next(iter(self._handshakes)))
            else:
                time.sleep(_RETRY_SECONDS)
            return
        if len(self._handshakes) >= MAX_HANDSHAKES:
            self._drop(next(iter(self._handshakes)))
        self._handshakes[client] = _Handshake(secrets.token_bytes(_NONCE_BYTES), bytearray())
        self._selector.register(client, selectors.EVENT_READ)
        client.setblocking(False)
        with suppress(OSError):  # the next read finds out
            client.sendall(self._handshakes[client].nonce)

    def _read(self, client: socket.socket) -> None:
        nonce, received = self._handshakes[client]
        received += _receive_some(client, _CLAIM.size + _PROOF_BYTES - len(received))
        if len(received) < _CLAIM.size + _PROOF_BYTES:
            return
        claim, proof = bytes(received[: _CLAIM.size]), received[_CLAIM.size :]
        caller = Caller._make(_CLAIM.unpack(claim)[:2])
        callers_proof, listeners_proof = _proofs(self._secret, self._rank, nonce, claim)
        if not hmac.compare_digest(proof, callers_proof) or caller not in self._expected:
            client.sendall(bytes(_PROOF_BYTES))  # so that a rank of another job does not try again
            raise ConnectionRefusedError
        client.sendall(listeners_proof)
        self._selector.unregister(client)
        del self._handshakes[client]
        if caller in self.connections:  # it was cut off before our proof arrived
            self.connections[caller].close()
        self.connections[caller] = client

    def _drop(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        del self._handshakes[client]
        client.close()


def _listen(rank: int, host: str) -> socket.socket:
    ports = allowed_ports()
    try:
        if ports is None:
            return network.listen(host)
        # The ranks of a host begin at different ports: of two that race for one, both can lose.
        first = rank % len(ports)
        return network.listen(host, [*ports[first:], *ports[:first]])
    except OSError as error:
        which = f"any of the ports {ports[0]}-{ports[-1]}" if ports else "any port"
        raise PipelineError(
            f"rank {rank}",
            f"it cannot listen at {host} on {which} ({os.strerror(error.errno or 0)})",
            f"Give `ports` or {PORTS_VARIABLE} a range with a free port for each rank of the host",
        ) from error


def call(caller: Caller, rank: int, address: network.Address, secret: bytes) -> socket.socket:
    """Connect with the Listener of that rank, which must exist already."""
    deadline = time.monotonic() + CONNECT_SECONDS
    try:
        while True:
            with ExitStack() as on_failure, suppress(ConnectionResetError, BrokenPipeError):
                connection = on_failure.enter_context(socket.create_connection(address, _time_left(deadline)))
                nonce = _receive(connection, _NONCE_BYTES, deadline)
                claim = _CLAIM.pack(*caller, secrets.token_bytes(_NONCE_BYTES))
                callers_proof, listeners_proof = _proofs(secret, rank, nonce, claim)
                connection.sendall(claim + callers_proof)
                if not hmac.compare_digest(_receive(connection, _PROOF_BYTES, deadline), listeners_proof):
                    raise ConnectionRefusedError("what listens there is not that rank of this job")
                on_failure.pop_all()
                return connection
            time.sleep(_RETRY_SECONDS)  # a crowd of stray clients has pushed this one out
    except OSError as error:
        raise PipelineError(
            f"rank {caller.rank}",
            f"it cannot connect with rank {rank} at {address[0]}:{address[1]} ({error.strerror or error})",
            "Let the hosts open TCP connections to each other. Behind a firewall, give `ports` or "
            f"{PORTS_VARIABLE} a range that is open",
        ) from error


def _proofs(secret: bytes, listening_rank: int, nonce: bytes, claim: bytes) -> list[bytes]:
    """The caller's and the listener's. They differ, so that neither end can echo the other's."""
    transcript = listening_rank.to_bytes(4, "big") + nonce + claim
    return [hmac.digest(secret, role + transcript, "sha256") for role in (b"caller", b"listener")]


def _receive(connection: socket.socket, size: int, deadline: float) -> bytes:
    received = b""
    while len(received) < size:
        connection.settimeout(_time_left(deadline))
        received += _receive_some(connection, size - len(received))
    return received


def _receive_some(connection: socket.socket, limit: int) -> bytes:
    if part := connection.recv(limit):
        return part
    raise ConnectionResetError


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) > 0:
        return seconds
    raise TimeoutError("timed out")
