"""Waiting for what must happen, however loaded the machine is."""

import socket
import time

# Only a test that fails takes this long.
PATIENCE_SECONDS = 120


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.002)


def wait_for_file(path):
    wait_until(path.exists, path.name)


def connected_pair():
    """Both ends of a TCP connection on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname(), PATIENCE_SECONDS), listener.accept()[0]
