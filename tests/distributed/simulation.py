"""Thousands of ranks in one thread, which run the real coordinator against a store that counts.

Each rank is a greenlet, and runs until it waits for a key. Only the socket and the server are replaced: the
requests are the real ones, and so are their sizes. No time passes, so no round is slow and no rank is lost.
"""

import random
from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from greenlet import getcurrent, greenlet

from paddle_ucx.backend import network, ranks, store, wire
from paddle_ucx.distributed import coordinator, monitor


def bytes_moved(request, reply):
    """By a call, in both directions, without TCP's headers."""
    sizes = {wire.ADD: wire.AMOUNT.size, wire.WAIT: wire.CODE.size, wire.GET: wire.LENGTH.size, wire.SET: 0}
    return (
        len(request.encoded()) + sizes[request.command] + (len(reply) if request.command == wire.GET else 0)
    )


class Simulation:
    """A job of `world_size` ranks, within a `with` block. With a seed, they take turns in a random order.

    Attributes:
        calls, bytes: Of each rank's connections in the last `run`. `store_bytes` is the sum, which is all
            that rank 0's process receives and sends.
        keys: What the store holds.
    """

    def __init__(self, world_size, seed=None):
        self.world_size, self.rank = world_size, 0
        self.calls, self.bytes, self.keys = Counter(), Counter(), {}
        self._random = None if seed is None else random.Random(seed)
        self._ready, self._waiters = deque(), defaultdict(list)
        self._coordinators, self._shared = defaultdict(dict), {}

    @property
    def store_bytes(self):
        return self.bytes.total()

    def __enter__(self):
        self._patches = ExitStack()
        for module, replacements in self._replacements().items():
            self._patches.enter_context(mock.patch.multiple(module, **replacements))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def run(self, program):
        """Call `program(rank)` on every rank, and return the results. An error on any is raised."""
        self.calls.clear()
        self.bytes.clear()
        results, self._scheduler = {}, getcurrent()
        running = [
            greenlet(lambda rank=rank: results.__setitem__(rank, program(rank)))
            for rank in range(self.world_size)
        ]
        self._ready.extend(range(self.world_size))
        try:
            while self._ready:
                if self._random:
                    self._ready.rotate(self._random.randrange(len(self._ready)))
                self._become(self._ready.popleft())
                running[self.rank].switch()
                self._wait_for_ranks()
            stuck = [rank for rank in range(self.world_size) if rank not in results]
            assert not stuck, f"ranks {stuck[:10]} wait forever"
        finally:
            self._ready.clear()
            self._waiters.clear()
            self._scheduler = None
            for rank, unfinished in enumerate(running):
                while unfinished:
                    self._become(rank)
                    unfinished.throw()
            self._become(0)
        return [results[rank] for rank in range(self.world_size)]

    def serve(self, request):
        command, key, argument = request
        reply = None
        if command == wire.GET:
            reply = self.keys[key]
        elif command == wire.ADD:
            stored = int(self.keys.get(key, 0)) + 2 * argument
            assert stored < 1 << 63
            self.keys[key], reply = b"%d" % stored, stored // 2
        elif command == wire.SET:
            self.keys[key] = argument
        if command in (wire.ADD, wire.SET):
            self._ready.extend(self._waiters.pop(key, ()))
        self.calls[self.rank] += 1
        self.bytes[self.rank] += bytes_moved(request, reply)
        if command == wire.WAIT and key not in self.keys:
            self._waiters[key].append(self.rank)
            self._pause()
        elif self._random:
            self._ready.append(self.rank)
            self._pause()
        return reply

    def _replacements(self):
        return {
            ranks: {"rank": lambda: self.rank, "world_size": lambda: self.world_size},
            network: {"master": lambda: (network.LOOPBACK, 0)},
            wire: {"Client": lambda *_: _Client(self)},
            store: {"shared": self._shared_store, "_paddle_addresses": list, "_permanent": []},
            monitor: {"start": lambda: None},
            coordinator: {"_coordinators": {}},
        }

    def _wait_for_ranks(self):
        """Nothing outside the ranks can wake one."""

    def _pause(self):
        if self._scheduler:  # not while the ranks are ended after a failure
            self._scheduler.switch()

    def _become(self, rank):
        self.rank, coordinator._coordinators = rank, self._coordinators[rank]

    def _shared_store(self):
        rank = self.rank
        if rank not in self._shared:
            self._shared[rank] = store.connect()
        return self._shared[rank]


class _Client:
    connection = SimpleNamespace(limit_silence=lambda seconds: None)

    def __init__(self, simulation):
        self.send_now = self._serve = simulation.serve

    def can_send(self, requests):
        return True

    def call(self, requests):
        return list(map(self._serve, requests))

    def wait(self, key, seconds, hang_ups=()):
        self._serve(wire.Request(wire.WAIT, key))
        return True

    def close(self):
        pass
