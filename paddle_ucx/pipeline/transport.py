"""Moving parcels between ranks. Labels go over the links, and bytes over process groups."""

import atexit
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from paddle_ucx.backend import groups, places, ranks, tensors
from paddle_ucx.pipeline.actions import Lane, Message
from paddle_ucx.pipeline.links import LinkError
from paddle_ucx.pipeline.parcels import Parcel
from paddle_ucx.pipeline.team import Team

_POLL_SECONDS = 1e-4
_EXIT_SECONDS = 35  # gloo gives a call up after 30


@dataclass
class Transfer:
    message: Message
    route: groups.OneWay
    label: Any = None  # the nest, and each tensor's shape, dtype and whether it belongs on the host
    buffers: list[tensors.Memory] = field(default_factory=list)
    tasks: list[Any] = field(default_factory=list)
    started: float = 0.0
    ended: float = 0.0

    @property
    def topic(self) -> str:
        return "gradient" if self.message.is_gradient else "activation"

    def parcel(self) -> Parcel:
        nest, entries = self.label
        pairs = zip(self.buffers, entries, strict=True)
        return Parcel(nest, [one.tensor.cpu() if on_host else one.tensor for one, (_, _, on_host) in pairs])


class Transport(ABC):
    """`send` and `receive` start a transfer, and `wait` ends either."""

    def __init__(self, team: Team) -> None:
        self._links, self._device = team.links, places.current_device()
        self._routes: dict[Lane, groups.OneWay] = {}
        self._open: dict[Message, Transfer] = {}
        for members in team.pipelines:
            for lane in _lanes(len(members)):
                route = groups.OneWay(members[lane.sender], members[lane.receiver])
                if ranks.rank() in (members[lane.sender], members[lane.receiver]):
                    self._routes[lane] = route

    def send(self, message: Message, lane: Lane, parcel: Parcel) -> None:
        transfer = self._open[message] = Transfer(message, self._routes[lane])
        entries = []
        for tensor in parcel.tensors:
            on_host = places.device_of(tensor.place) == places.HOST
            buffer = tensors.memory_of(tensors.dense_on(tensor, self._device))
            entries.append((buffer.shape, buffer.dtype, on_host))
            transfer.buffers.append(buffer)
        transfer.label = parcel.nest, entries
        self._start(transfer)

    def receive(self, message: Message, lane: Lane) -> None:
        self._open[message] = Transfer(message, self._routes[lane])
        self._start(self._open[message])

    def wait(self, message: Message) -> Transfer:
        self._finish(self._open[message])
        return self._open.pop(message)

    @abstractmethod
    def attend(self) -> None:
        """Called before each action."""

    @abstractmethod
    def _start(self, transfer: Transfer) -> None: ...

    @abstractmethod
    def _finish(self, transfer: Transfer) -> None: ...

    def _announce(self, transfer: Transfer) -> None:
        self._links.tell(transfer.route.peer, transfer.topic, transfer.label)

    def _post(self, transfer: Transfer) -> None:
        """A receive first waits for its label, unless it has it."""
        route = transfer.route
        if not route.is_sender:
            transfer.label = transfer.label or self._links.take(route.peer, transfer.topic)
            entries = transfer.label[1]
            transfer.buffers = [
                tensors.allocate(tuple(shape), dtype, self._device) for shape, dtype, _ in entries
            ]
        transfer.started = time.time()
        transfer.tasks = [route.post(buffer) for buffer in transfer.buffers if buffer.nbytes]


class ThreadTransport(Transport):
    """For gloo, whose calls block and time out: a thread for each lane calls it once both ends are ready.

    The threads go on after a failure, so that no call of a peer's is left without its match.
    """

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self._queues = {route: SimpleQueue[Transfer]() for route in self._routes.values()}
        self._gate, self._in_gloo, self._is_closed = threading.Condition(), 0, False
        atexit.register(self._close)
        for queue in self._queues.values():
            threading.Thread(target=self._serve, args=(queue,), name="ucx-lane", daemon=True).start()

    def attend(self) -> None:
        """The threads need no help."""

    def _start(self, transfer: Transfer) -> None:
        if transfer.route.is_sender:
            self._announce(transfer)
        self._queues[transfer.route].put(transfer)

    def _finish(self, transfer: Transfer) -> None:
        self._links.wait_until(lambda: transfer.ended, transfer.route.peer)

    def _serve(self, queue: SimpleQueue[Transfer]) -> None:
        while True:
            self._carry(queue.get())

    def _close(self) -> None:
        """A thread that comes back from Paddle while Python shuts down aborts the process."""
        with self._gate:
            self._gate.wait_for(lambda: not self._in_gloo, _EXIT_SECONDS)
            self._is_closed = True

    def _post_if_open(self, transfer: Transfer) -> None:
        with self._gate:
            self._gate.wait_for(lambda: not self._is_closed)
            self._in_gloo += 1
        try:
            self._post(transfer)
        finally:
            with self._gate:
                self._in_gloo -= 1
                self._gate.notify_all()

    def _carry(self, transfer: Transfer) -> None:
        peer, ready = transfer.route.peer, f"ready for {transfer.topic}"
        try:
            if transfer.route.is_sender:
                self._links.take(peer, ready, timed=False)
            else:
                self._links.tell(peer, ready)
                transfer.label = self._links.take(peer, transfer.topic, timed=False)
            self._post_if_open(transfer)
        except LinkError:
            return
        except Exception as error:
            # Gloo calls a dead peer a timeout. The links know better, a moment later.
            if not self._links.has_failed_within(1):
                self._links.fail(f"rank {ranks.rank()} cannot exchange tensors with rank {peer} ({error})")
            return
        transfer.tasks, transfer.ended = [], time.time()
        self._links.wake(peer)


class StreamTransport(Transport):
    """For cards. Each group has a stream, which events put between a tensor's making and its use."""

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self._unannounced: deque[Transfer] = deque()
        # A group connects at its first use, and blocks until the peer does. All go through them in one order.
        for route in self._routes.values():
            route.post(tensors.allocate((1,), "uint8", self._device)).wait()
            places.synchronize(self._device)

    def attend(self) -> None:
        """Post the receives whose shapes have come, in their order."""
        while self._unannounced and self._links.has(
            self._unannounced[0].route.peer, self._unannounced[0].topic
        ):
            self._post(self._unannounced.popleft())

    def _start(self, transfer: Transfer) -> None:
        if not transfer.route.is_sender:
            self._unannounced.append(transfer)
            return
        # A send may not overtake the receives before it: that order is what rules out a deadlock.
        while self._unannounced:
            self._post(self._unannounced.popleft())
        self._announce(transfer)
        self._post(transfer)

    def _finish(self, transfer: Transfer) -> None:
        def is_done() -> bool:
            self.attend()
            return bool(transfer.started) and all(task.is_completed() for task in transfer.tasks)

        # The host waits too, while the card works off what is queued. If only the stream did, a dead peer
        # would leave the host stuck in a later call to the card, where no error can reach it.
        self._links.wait_until(is_done, transfer.route.peer, _POLL_SECONDS)
        for task in transfer.tasks:
            task.wait()
        transfer.ended = time.time()


def transport_for(team: Team) -> Transport:
    return ThreadTransport(team) if groups.is_gloo() else StreamTransport(team)


def _lanes(size: int) -> list[Lane]:
    directions = [ends for upper in range(size - 1) for ends in ((upper, upper + 1), (upper + 1, upper))]
    return [Lane(*ends, for_gradients) for ends in directions for for_gradients in (False, True)]
