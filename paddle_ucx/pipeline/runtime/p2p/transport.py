"""Moving messages between ranks. Headers go over the control plane, and bytes over process groups."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from paddle_ucx.backend import copies, fleet_pipeline, groups, places, ranks, streams, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.pipeline.runtime.control_plane import Topic
from paddle_ucx.pipeline.runtime.flat_tensors import FlatTensors, TreeSpec
from paddle_ucx.pipeline.runtime.group import PipelineGroup
from paddle_ucx.pipeline.runtime.profile import Trace
from paddle_ucx.pipeline.schedule.actions import Channel, Message


class TensorMeta(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: str
    is_on_host: bool

    @property
    def nbytes(self) -> int:
        return tensors.nbytes_of(self.shape, self.dtype)


class Header(NamedTuple):
    """All of a message but its tensors' values."""

    treespec: TreeSpec
    metas: list[TensorMeta]

    @staticmethod
    def parse(payload: Any) -> "Header":
        treespec, metas = payload
        return Header(treespec, [TensorMeta(tuple(shape), *rest) for shape, *rest in metas])


_TIMED_TRANSFERS = 3
_HEADERS = {content: Topic(content, Header.parse) for content in ("activation", "gradient")}


@dataclass
class Transfer:
    """One end of a message, from its post to its wait."""

    message: Message
    endpoint: groups.P2PEndpoint
    source: FlatTensors | None = None  # on the sender
    treespec: TreeSpec = None  # a receiver has none until it has read the header
    metas: list[TensorMeta] = field(default_factory=list)
    buffers: list[Memory] = field(default_factory=list)  # one for each meta
    is_done: bool = False

    def received(self) -> FlatTensors:
        pairs = zip(self.buffers, self.metas, strict=True)
        leaves = [
            buffer.tensor.cpu() if meta.is_on_host and buffer.device != places.HOST else buffer.tensor
            for buffer, meta in pairs
        ]
        return FlatTensors(self.treespec, leaves)


class Transport(ABC):
    """A rank's transfers with its neighbors. `send` and `receive` start one, and `wait` ends either."""

    def __init__(self, group: PipelineGroup) -> None:
        self._control, self._device = group.control, places.current_device()
        self._endpoints: dict[Channel, groups.P2PEndpoint] = {}
        self._open: dict[Message, Transfer] = {}
        self._trace: Trace | None = None
        count = groups.transfer_rules().communicators
        for members in group.pipelines:
            process_groups = {}
            for channel in _channels(len(members)):
                ends = members[channel.sender], members[channel.receiver]
                if (key := channel.communicator(count)) not in process_groups:
                    process_groups[key] = groups.new_pair(*ends) if count else fleet_pipeline.pipeline_group()
                if ranks.rank() in ends:
                    self._endpoints[channel] = groups.P2PEndpoint(process_groups[key], *ends)

    def begin_step(self, kind: Hashable, trace: Trace | None) -> None:
        """Steps of one `kind` are expected to send similar tensors."""
        self._trace = trace

    def send(self, message: Message, channel: Channel, source: FlatTensors) -> None:
        transfer = self._open[message] = Transfer(message, self._endpoints[channel], source, source.treespec)
        with streams.guard(source.stream):
            for tensor in source.tensors:
                buffer = tensors.memory_of(copies.dense_on(tensor, self._device))
                is_on_host = self._device == places.HOST or places.device_of(tensor.place) == places.HOST
                transfer.metas.append(TensorMeta(buffer.shape, buffer.dtype, is_on_host))
                transfer.buffers.append(buffer)
            self._start(transfer)

    def reserve(self, messages: list[Message]) -> None:  # noqa: B027
        """Prepare receives that follow the coming pass, so that they need not wait for it."""

    def receive(self, message: Message, channel: Channel) -> None:
        self._open[message] = Transfer(message, self._endpoints[channel])
        self._start(self._open[message])

    def wait(self, message: Message) -> Transfer:
        self._finish(self._open[message])
        return self._open.pop(message)

    def time_transfer(self, nbytes: int) -> float:
        """Between steps. The ranks go down the pipeline link by link, and the first receives nothing."""
        buffer, milliseconds = tensors.allocate((nbytes,), "uint8", self._device), 0.0
        for channel, endpoint in self._endpoints.items():
            if channel.sender < channel.receiver and not channel.for_gradients:
                ends = []
                for _ in range(1 + _TIMED_TRANSFERS):  # the first also waits for the peer
                    endpoint.post(buffer).wait()
                    places.finish_computing()
                    ends.append(1000 * time.perf_counter())
                if not endpoint.is_sender:
                    milliseconds = median(end - start for start, end in pairwise(ends))
        return milliseconds

    @abstractmethod
    def post_overflow(self, message: Message) -> None: ...

    @abstractmethod
    def fetch_gradients(self, message: Message, on_all_streams: bool) -> list[Tensor]:
        """The tensors of a gradient before its `wait`. They must have the metas of their activations."""

    @abstractmethod
    def _start(self, transfer: Transfer) -> None: ...

    @abstractmethod
    def _finish(self, transfer: Transfer) -> None: ...

    def _send_header(self, transfer: Transfer) -> None:
        header = Header(transfer.treespec, transfer.metas)
        self._control.send(transfer.endpoint.peer, _HEADERS[transfer.message.content], header)

    def _read_header(self, transfer: Transfer, *, in_background: bool = False) -> None:
        transfer.treespec, transfer.metas = self._control.recv(
            transfer.endpoint.peer, _HEADERS[transfer.message.content], in_background=in_background
        )

    def _allocate(self, meta: TensorMeta) -> Memory:
        return tensors.allocate(meta.shape, meta.dtype, self._device)


def _channels(size: int) -> list[Channel]:
    directions = [ends for upper in range(size - 1) for ends in ((upper, upper + 1), (upper + 1, upper))]
    return [Channel(*ends, for_gradients) for ends in directions for for_gradients in (False, True)]
