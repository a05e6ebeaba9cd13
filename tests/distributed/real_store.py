"""Paddle's real server in this process, and simulated ranks that reach it over real sockets."""

import heapq
import math
import select
import socket
import threading
import time
from contextlib import contextmanager
from unittest import mock

import paddle
from greenlet import getcurrent

from paddle_ucx.backend import network, store, wire
from paddle_ucx.distributed import monitor
from tests.distributed.simulation import Simulation
from tests.processes import free_port


@contextmanager
def serving(with_libuv=True):
    flag, address = "FLAGS_tcp_store_using_libuv", (network.LOOPBACK, free_port())
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: with_libuv})
    server = store.core.TCPStore(*address, True, 0, 60)
    paddle.set_flags(before)
    with mock.patch.object(network, "master", return_value=address):
        yield server


class OnRealStore(Simulation):
    """Within `serving`. Time passes, and rank 0's monitor runs. It does not count calls."""

    def __init__(self, world_size):
        super().__init__(world_size)
        self._poller, self._sleepers, self._deadlines = select.epoll(), {}, []
        # In place of Paddle's own. The server has made that of rank 0.
        self._lifelines = {rank: socket.create_connection(network.master()) for rank in range(1, world_size)}
        self._clients = [[] for _ in range(world_size)]

    def __exit__(self, *_):
        for rank in range(self.world_size):
            self.kill(rank)
        for thread in threading.enumerate():
            if thread.name == "ucx-monitor":
                thread.join()
        self._poller.close()
        super().__exit__()

    def kill(self, rank):
        for connection in filter(None, [self._lifelines.get(rank), *self._clients[rank]]):
            connection.close()

    def _replacements(self):
        simulation = self

        class Client(wire.Client):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                simulation._clients[simulation.rank].append(self)

            def _poll(self, events, seconds, hang_ups=()):
                if getcurrent().parent is None:  # the monitor's thread
                    return super()._poll(events, seconds, hang_ups)
                return simulation._sleep(self._socket.fileno(), events, seconds)

        def addresses():
            return [self._lifelines[self.rank].getsockname()] if self.rank else []

        replacements = super()._replacements()
        replacements[store]["_paddle_addresses"] = addresses
        del replacements[network]
        return replacements | {wire: {"Client": Client}, monitor: {"_thread": None}}

    def _sleep(self, descriptor, events, seconds):
        sleeper = self._sleepers[descriptor] = [self.rank, 0]
        self._poller.register(descriptor, events)
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        heapq.heappush(self._deadlines, (deadline, descriptor, sleeper))
        self._pause()
        return sleeper[1]

    def _wait_for_ranks(self):
        while self._sleepers and not self._ready:
            due = dict(self._poller.poll(0.01, len(self._sleepers)))
            while self._deadlines and self._deadlines[0][0] < time.monotonic():
                _, descriptor, sleeper = heapq.heappop(self._deadlines)
                if self._sleepers.get(descriptor) is sleeper:
                    due.setdefault(descriptor, 0)
            for descriptor, events in due.items():
                self._poller.unregister(descriptor)
                sleeper = self._sleepers.pop(descriptor)
                sleeper[1] = events
                self._ready.append(sleeper[0])
