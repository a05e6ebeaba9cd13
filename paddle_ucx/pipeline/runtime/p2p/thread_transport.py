"""Transfers over gloo, whose calls block and time out."""

import atexit
import threading
from queue import SimpleQueue

from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.pipeline.runtime.control_plane import PipelineStoppedError, Topic
from paddle_ucx.pipeline.runtime.group import PipelineGroup
from paddle_ucx.pipeline.runtime.p2p.transport import Transfer, Transport
from paddle_ucx.pipeline.runtime.profile import Timestamp
from paddle_ucx.pipeline.schedule.actions import Message

_EXIT_SECONDS = 35  # gloo gives a call up after 30
_READY = {content: Topic[None](f"ready for {content}") for content in ("activation", "gradient")}


class ThreadTransport(Transport):
    """A transport with a thread for each channel, which calls gloo once both ends are ready.

    The threads continue after a failure, so that no call of a peer's is left without its match.
    """

    def __init__(self, group: PipelineGroup) -> None:
        super().__init__(group)
        self._queues = {endpoint: SimpleQueue[Transfer]() for endpoint in self._endpoints.values()}
        self._condition, self._calls_in_gloo, self._is_closed = threading.Condition(), 0, False
        atexit.register(self._close)
        for queue in self._queues.values():
            threading.Thread(target=self._serve, args=(queue,), name="ucx-channel", daemon=True).start()

    def fetch_gradients(self, message: Message, on_all_streams: bool) -> list[Tensor]:
        self._finish(self._open[message])
        return self._open[message].received().tensors

    def post_overflow(self, message: Message) -> None:
        raise AssertionError("a thread waits for the header, so nothing overflows")

    def _start(self, transfer: Transfer) -> None:
        self._queues[transfer.endpoint].put(transfer)

    def _finish(self, transfer: Transfer) -> None:
        self._control.wait_until(lambda: transfer.is_done, transfer.endpoint.peer)

    def _serve(self, queue: SimpleQueue[Transfer]) -> None:
        while True:
            self._run(queue.get())

    def _run(self, transfer: Transfer) -> None:
        peer, ready = transfer.endpoint.peer, _READY[transfer.message.content]
        try:
            if transfer.endpoint.is_sender:
                self._send_header(transfer)
                self._control.recv(peer, ready, in_background=True)
            else:
                self._control.send(peer, ready, None)
                self._read_header(transfer, in_background=True)
            self._post_unless_closed(transfer)
        except PipelineStoppedError:
            return
        except Exception as error:
            # Gloo reports a dead peer as a timeout. The control plane has the real cause a moment later.
            if not self._control.has_failed_within(1):
                self._control.fail(f"rank {ranks.rank()} cannot exchange tensors with rank {peer} ({error})")
            return
        transfer.is_done = True
        self._control.wake(peer)

    def _post_unless_closed(self, transfer: Transfer) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._is_closed)
            self._calls_in_gloo += 1
        try:
            self._post(transfer)
        finally:
            with self._condition:
                self._calls_in_gloo -= 1
                self._condition.notify_all()

    def _post(self, transfer: Transfer) -> None:
        if not transfer.endpoint.is_sender:
            transfer.buffers = list(map(self._allocate, transfer.metas))
        start = Timestamp.now()
        for buffer in transfer.buffers:
            if buffer.nbytes:
                transfer.endpoint.post(buffer)
        if self._trace:
            self._trace.add_transfer(transfer.message, transfer.endpoint.is_sender, start, Timestamp.now())

    def _close(self) -> None:
        """A thread that returns from Paddle while Python shuts down aborts the process."""
        with self._condition:
            self._condition.wait_for(lambda: not self._calls_in_gloo, _EXIT_SECONDS)
            self._is_closed = True
