"""Paddle's protocol for a model that runs a forward and a backward pass at once.

The model gets an event for the incoming gradient and a stream for its output, and may leave an event for its
input gradient in `EventStore`. DeepSeek-V3 follows the protocol only in its overlapped layers. The nodes
around them use the gradient without waiting, read the output on another stream, and compute more after the
event. So the nodes are watched, and an event or a stream is relied on only if nothing came after it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import paddle
from paddle.distributed.fleet.meta_parallel import ScheduleChunk, ScheduleNode, dualpipev
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import EventStore

from paddle_ucx._util import patching
from paddle_ucx.backend import places, streams, v_layers
from paddle_ucx.backend.amp import GradScaler
from paddle_ucx.backend.protocols import Layer, Tensor, internals
from paddle_ucx.backend.streams import AnyEvent, Stream

# Returns the gradients, usable on the current stream. With True it blocks until all streams can use them.
FetchGradients = Callable[[bool], list[Tensor]]


class Node(Protocol):
    """A `ScheduleNode` or a `ScheduleChunk`, which keeps its forward pass for its backward pass."""

    def forward(self, inputs: Any) -> Any: ...


class StageNodes(NamedTuple):
    """The schedule nodes of one stage for one micro-batch."""

    chunk: Node
    loss: Node | None  # of the last stage

    @staticmethod
    def empty() -> "StageNodes":
        return StageNodes(ScheduleChunk([]), None)


def build_chunk(layers: Layer, chunk_id: int) -> Node:
    chunk: Node = internals(layers).get_schedule_chunk(chunk_id=chunk_id)
    return chunk


def build_loss_node(layers: Layer, labels: object, divisor: int) -> Node:
    node: Node = internals(v_layers.loss_functions(layers)[0]).build_schedule_node()
    internals(node).labels = labels
    if divisor > 1:
        internals(node).scale_loss_factor = divisor
    return node


class _NotArrived:
    """The placeholder of a gradient that the model has not waited for. No operator accepts it."""


class PendingGradients(list[Any]):
    """A list of gradients that may still be on their way. Taking a tensor out waits for them."""

    _fetch: FetchGradients
    _is_fetched = False

    def __new__(cls, tensors: Iterable[Tensor]) -> Any:
        """Code that rebuilds a nest by calling its containers' types gets a plain list."""
        return list(tensors)

    @classmethod
    def of(cls, count: int, fetch: FetchGradients) -> "PendingGradients":
        gradients = super().__new__(cls)
        gradients.extend([_NotArrived()] * count)
        gradients._fetch = fetch
        return gradients

    def wait(self, *, is_for_event: bool = False) -> None:
        # A model that ignores the event may use them on any stream.
        tensors = self._fetch(not (is_for_event or self._is_fetched))
        if not self._is_fetched:
            self[:], self._is_fetched = tensors, True

    def __iter__(self) -> Iterator[Tensor]:
        self.wait()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.wait()
        return super().__getitem__(index)


class GradientEvent:
    """`combine_bw_event_to_wait`, with the interface of DeepEP's events. It is recorded at its first use."""

    def __init__(self, pending: PendingGradients | None) -> None:
        self._pending = pending
        self._computed = streams.record()

    @property
    def is_used(self) -> bool:
        return "_recorded" in vars(self)

    def include_current_stream(self) -> None:
        """For when a node has turned the gradient into that of the layer before it."""
        if not self.is_used:
            self._computed = streams.record()

    def current_stream_wait(self) -> None:
        streams.wait_for(self._recorded)

    def calc_stream_wait(self, group_id: int) -> None:
        self._group_stream_wait("calc_stream_wait", group_id)

    def comm_stream_wait(self, group_id: int) -> None:
        self._group_stream_wait("comm_stream_wait", group_id)

    @property
    def event(self) -> object:
        """What DeepEP takes from a `previous_event`."""
        return getattr(self._recorded, "event", self._recorded)

    def _group_stream_wait(self, method: str, group_id: int) -> None:
        if hasattr(self._recorded, method):
            getattr(self._recorded, method)(group_id)
        else:
            # Only DeepEP reaches a group's stream. That waits for the current one at each collective.
            self.current_stream_wait()

    @cached_property
    def _recorded(self) -> AnyEvent | None:
        with streams.guard(streams.side_stream("incoming gradients", after=self._computed)):
            if self._pending is not None:
                self._pending.wait(is_for_event=True)
            if dualpipev.deep_ep is None or places.current_device() == places.HOST:
                return streams.record()
            stream = paddle.device.current_stream().stream_base
            event: AnyEvent = dualpipev.deep_ep.get_event_from_custom_stream(stream)
            return event


class OverlapCall:
    """One call of `overlapped_forward_backward`. Afterwards the current stream can use all its results."""

    def __init__(self, event: GradientEvent | None, pp_stream: Stream | None) -> None:
        self._event, self._pp_stream = event, pp_stream
        self._has_output_on_pp_stream = False
        # After these the results are ready. None for a result that may need all of the call.
        self.output_event: AnyEvent | None = None
        self.gradient_event: AnyEvent | None = None

    def run(
        self,
        layers: Layer,
        forward: StageNodes,
        inputs: object,
        backward: StageNodes,
        gradients: object,
        scaler: GradScaler | None,
    ) -> tuple[Any, Any, Any]:
        """Returns the outputs, the loss and the input gradients, in the forms that the model gives them."""
        _take_stored_event()
        with ExitStack() as patches:
            patches.callback(_take_stored_event)
            for node_class in _classes_with("backward", filter(None, backward)):
                patches.enter_context(patching.wrapped(node_class, backward=self._backward))
            if self._pp_stream is not None:
                self._pp_stream.wait_event(streams.record())
                patches.enter_context(
                    patching.wrapped(paddle.device.stream_guard, __enter__=self._enter_stream)
                )
                for node_class in _classes_with("forward", [forward.chunk]):
                    patches.enter_context(patching.wrapped(node_class, forward=self._forward))
            outputs, loss, input_gradients = internals(layers).overlapped_forward_backward(
                forward.chunk,
                inputs,
                forward.loss,
                backward.chunk,
                backward.loss,
                gradients,
                scaler,
                combine_bw_event_to_wait=self._event,
                pp_stream=self._pp_stream and self._pp_stream.stream_base,
            )
            self.gradient_event = EventStore.event
        streams.wait_for(self.gradient_event)
        if self._pp_stream is not None:
            finished = streams.record(self._pp_stream)
            streams.wait_for(finished)
            self.output_event = finished if self._has_output_on_pp_stream else None
        return outputs, loss, input_gradients

    def _backward(self, original: Callable[..., object], *arguments: object, **named: object) -> object:
        """An event that is stored before a node's backward pass is for a later layer's gradient."""
        streams.wait_for(_take_stored_event())
        gradients = original(*arguments, **named)
        if self._event:
            self._event.include_current_stream()
        return gradients

    def _forward(self, original: Callable[..., object], *arguments: object, **named: object) -> object:
        """A node on another stream may read what was computed on pp_stream."""
        if not self._is_pp_stream(paddle.device.current_stream()):
            streams.wait_for(streams.record(self._pp_stream))
            self._has_output_on_pp_stream = False
        return original(*arguments, **named)

    def _enter_stream(self, original: Callable[[], object]) -> object:
        """The stage's other outputs leave with the one on pp_stream, so that waits for them."""
        if self._pp_stream and self._is_pp_stream(internals(original).__self__.stream):
            self._pp_stream.wait_event(streams.record())
            self._has_output_on_pp_stream = True
        return original()

    def _is_pp_stream(self, stream: Stream | None) -> bool:
        return bool(stream and self._pp_stream and stream.stream_base is self._pp_stream.stream_base)


def _take_stored_event() -> AnyEvent | None:
    event: AnyEvent | None = EventStore.event
    EventStore.set(None)
    if event:
        streams.keep_alive(event)
    return event


def _classes_with(method: str, nodes: Iterable[Node]) -> set[type]:
    """The classes whose method runs for one of the nodes, or for a plain node inside one."""
    classes = {ScheduleNode}
    for node in nodes:
        if isinstance(node, ScheduleChunk):
            classes |= _classes_with(method, node.nodes)
        else:
            classes.add(next(owner for owner in type(node).__mro__ if method in vars(owner)))
    return classes
