"""Transfers between devices. Each process group has a stream, which events order against the compute stream.

Everything is posted at its own action, whatever has arrived by then. So a receive cannot wait for its header:
it posts buffers of sizes that both ends expect. The sender pads smaller tensors, and sends those that do not
fit afterwards, as the overflow.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from paddle_ucx.backend import copies, places, streams, tensors
from paddle_ucx.backend.groups import CommTask
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.runtime.flat_tensors import gradient_flags
from paddle_ucx.pipeline.runtime.group import PipelineGroup
from paddle_ucx.pipeline.runtime.p2p.capacities import Capacities, assign_buffers, exact_capacities
from paddle_ucx.pipeline.runtime.p2p.transport import TensorMeta, Transfer, Transport
from paddle_ucx.pipeline.runtime.profile import Trace
from paddle_ucx.pipeline.schedule.actions import Message

_POLL_SECONDS = 1e-4


@dataclass
class _Posted:
    """What a transfer has handed to its process group."""

    buffers: list[Memory]  # one for each capacity
    slots: list[int | None] = field(default_factory=list)  # each tensor's index in `buffers`
    tasks: list[CommTask] = field(default_factory=list)


class StreamTransport(Transport):
    """A transport whose posts return at once, and run on the process groups' streams."""

    def __init__(self, group: PipelineGroup) -> None:
        super().__init__(group)
        self._capacities_by_kind: dict[Hashable, Capacities] = defaultdict(Capacities)
        self._capacities = Capacities()
        self._gradient_metas: dict[Message, list[TensorMeta]] = {}
        self._reserved: dict[Message, tuple[list[Memory], streams.Event]] = {}
        self._posted: dict[Message, _Posted] = {}
        # A group connects at its first use, and blocks until the peer does. All go through them in one order.
        for endpoint in self._endpoints.values():
            endpoint.post(self._new_buffer(1)).wait()
            places.synchronize(self._device)

    def begin_step(self, kind: Hashable, trace: Trace | None) -> None:
        super().begin_step(kind, trace)
        self._capacities = self._capacities_by_kind[kind]
        self._capacities.begin_step()
        self._gradient_metas.clear()

    def reserve(self, messages: list[Message]) -> None:
        """New memory may be in use by all that the compute stream has queued, so allocate before the pass."""
        event = streams.record()
        for message in messages:
            if event and (not message.is_gradient or message in self._gradient_metas):
                self._reserved[message] = self._new_buffers(message), event

    def post_overflow(self, message: Message) -> None:
        transfer, posted = self._open[message], self._posted[message]
        if transfer.source is None:
            self._read_header(transfer)
            self._record_metas(transfer)
            self._view_tensors(transfer)
        overflow = [
            buffer for buffer, slot in zip(transfer.buffers, posted.slots, strict=True) if slot is None
        ]
        if any(buffer.nbytes for buffer in overflow):
            with streams.guard(transfer.source and transfer.source.stream):
                self._post(transfer, overflow)

    def fetch_gradients(self, message: Message, on_all_streams: bool) -> list[Tensor]:
        transfer = self._open[message]
        if not transfer.buffers:
            transfer.metas = self._gradient_metas[message]
            self._view_tensors(transfer)
        on_host = on_all_streams or any(meta.is_on_host for meta in transfer.metas)
        self._wait_for_tasks(transfer, on_host=on_host)
        return transfer.received().tensors

    def _start(self, transfer: Transfer) -> None:
        message = transfer.message
        if transfer.source is None:
            buffers, event = self._reserved.pop(message, None) or (self._new_buffers(message), None)
            self._posted[message] = _Posted(buffers)
            with streams.guard(streams.side_stream("receives", after=event) if event else None):
                self._post(transfer, buffers)
            return
        self._send_header(transfer)
        self._record_metas(transfer)
        capacities = self._capacities_of(message)
        slots = assign_buffers([meta.nbytes for meta in transfer.metas], capacities)
        by_slot = dict(zip(slots, transfer.buffers, strict=True))
        buffers = [
            copies.padded(by_slot[slot], size) if slot in by_slot else self._new_buffer(size)
            for slot, size in enumerate(capacities)
        ]
        self._posted[message] = _Posted(buffers, slots)
        self._post(transfer, buffers)

    def _finish(self, transfer: Transfer) -> None:
        if transfer.treespec is None:
            self._check_gradient_header(transfer)
        self._wait_for_tasks(transfer, on_host=True)
        del self._posted[transfer.message]

    def _capacities_of(self, message: Message) -> list[int]:
        if message.is_gradient:
            return exact_capacities(meta.nbytes for meta in self._gradient_metas[message])
        return self._capacities.of(message.from_stage)

    def _record_metas(self, transfer: Transfer) -> None:
        """An activation's metas give the buffers of its gradient, and of the next steps' activations."""
        from_stage, to_stage, micro_batch = transfer.message
        if not transfer.message.is_gradient:
            self._capacities.record(from_stage, [meta.nbytes for meta in transfer.metas])
            metas = list(compress(transfer.metas, gradient_flags(transfer.treespec)))
            self._gradient_metas[Message(to_stage, from_stage, micro_batch)] = metas

    def _check_gradient_header(self, transfer: Transfer) -> None:
        """For gradients that were used before their header was read."""
        self._read_header(transfer)
        actual, expected = (
            [(meta.nbytes, meta.dtype) for meta in metas]
            for metas in (transfer.metas, self._gradient_metas[transfer.message])
        )
        if actual != expected:
            raise PipelineError(
                "overlapped_forward_backward",
                f"the {transfer.message} has the bytes and dtypes {actual}, and its activation {expected}",
                "Return a gradient of each input's shape",
            )

    def _view_tensors(self, transfer: Transfer) -> None:
        """A receiver's tensors are views of the posted buffers, or new memory if they overflow."""
        posted = self._posted[transfer.message]
        sizes = [meta.nbytes for meta in transfer.metas]
        posted.slots = assign_buffers(sizes, [buffer.nbytes for buffer in posted.buffers])
        transfer.buffers = [
            self._allocate(meta)
            if slot is None
            else tensors.view(posted.buffers[slot], meta.shape, meta.dtype)
            for meta, slot in zip(transfer.metas, posted.slots, strict=True)
        ]

    def _new_buffers(self, message: Message) -> list[Memory]:
        return list(map(self._new_buffer, self._capacities_of(message)))

    def _new_buffer(self, size: int) -> Memory:
        return tensors.allocate((size,), "uint8", self._device)

    def _post(self, transfer: Transfer, buffers: list[Memory]) -> None:
        endpoint, buffers = transfer.endpoint, [buffer for buffer in buffers if buffer.nbytes]
        if not buffers:
            return
        start = self._trace and self._trace.mark()
        tasks = list(map(endpoint.post, buffers))
        self._posted[transfer.message].tasks += tasks
        if self._trace and start:
            end = self._trace.mark(partial(_are_complete, tasks))
            self._trace.add_transfer(transfer.message, endpoint.is_sender, start, end)

    def _wait_for_tasks(self, transfer: Transfer, *, on_host: bool) -> None:
        """The host polls while the device works off what is queued, so that a dead peer raises an error."""
        tasks = self._posted[transfer.message].tasks
        if on_host:
            self._control.wait_until(partial(_are_complete, tasks), transfer.endpoint.peer, _POLL_SECONDS)
        for task in tasks:
            task.wait()


def _are_complete(tasks: list[CommTask]) -> bool:
    return all(task.is_completed() for task in tasks)
