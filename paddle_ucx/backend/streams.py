"""Streams and events of the current device. None stands for the current stream, and for no event."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Protocol

import paddle

from paddle_ucx.backend import groups, places
from paddle_ucx.backend.protocols import internals


class Event(Protocol):
    """A `paddle.device.Event`."""

    def query(self) -> bool: ...


class DeepEPEvent(Protocol):
    """An event with the interface of DeepEP's."""

    def current_stream_wait(self) -> None: ...


class Stream(Protocol):
    """A `paddle.device.Stream`."""

    stream_base: object

    def record_event(self) -> Event: ...
    def wait_event(self, event: Event | None) -> None: ...


AnyEvent = Event | DeepEPEvent

# On a custom device, dropping an event blocks the host until the event is reached.
_recent_events: deque[AnyEvent] = deque(maxlen=1024)


def can_overlap() -> bool:
    """Whether a transfer can run beside the compute stream."""
    return places.current_device() != places.HOST and groups.transfer_rules().has_own_streams


def have_separate_pools() -> bool:
    """With one memory pool, a stream can be given memory that the host has freed and another still uses."""
    needed = {"FLAGS_allocator_strategy": "auto_growth", "FLAGS_use_stream_safe_cuda_allocator": True}
    return bool(paddle.get_flags(list(needed)) == needed)


def side_stream(purpose: str, after: AnyEvent | None = None) -> Stream | None:
    """The stream for that purpose, or None where nothing can overlap. Its next work comes `after` the event.

    A group's send or receive waits only for the stream that is current when it is posted.
    """
    stream = _stream(places.current_device(), purpose) if can_overlap() else None
    with guard(stream):
        wait_for(after)
    return stream


@cache
def _stream(device: str, purpose: str) -> Stream:
    stream: Stream = paddle.device.Stream(places.place_of(device))
    return stream


def guard(stream: Stream | None) -> AbstractContextManager[object]:
    """Make that stream the current one."""
    return nullcontext() if stream is None else paddle.device.stream_guard(stream)


@contextmanager
def guard_and_join(stream: Stream | None) -> Iterator[None]:
    """Run on that stream, and make the current one wait for it afterwards."""
    with guard(stream):
        yield
    if stream is not None:
        wait_for(record(stream))


def record(stream: Stream | None = None) -> Event | None:
    """None where nothing can overlap."""
    if not can_overlap():
        return None
    event: Event = (stream or paddle.device.current_stream()).record_event()
    keep_alive(event)
    return event


def keep_alive(event: AnyEvent) -> None:
    """Hold a reference to the event, so that it is not dropped before the device has reached it."""
    _recent_events.append(event)


def wait_for(event: AnyEvent | None) -> None:
    """Make the current stream wait for the event."""
    if isinstance(event, paddle.device.Event):
        paddle.device.current_stream().wait_event(event)
    elif event is not None:
        internals(event).current_stream_wait()
