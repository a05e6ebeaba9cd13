"""A real step in Chrome's trace format, which Perfetto and chrome://tracing open."""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from paddle_ucx import storage
from paddle_ucx.backend import places, ranks, streams
from paddle_ucx.pipeline.runtime.flat_tensors import FlatTensors
from paddle_ucx.pipeline.schedule.actions import CommOp, Compute, Message, OverlappedFB, output_of, passes_of

TraceEvent = dict[str, object]  # its fields are those of Chrome's format

_POLL_SECONDS = 2e-4
_PASSES_ROW, _HOST_ROW = 0, 1
_log = logging.getLogger("paddle_ucx")


@dataclass(eq=False)
class Timestamp:
    """The time at which the host or the device came to some point."""

    time: float | None = None  # None until it has

    @staticmethod
    def now() -> "Timestamp":
        return Timestamp(time.time())


class Trace:
    """The recording of one step, as a context. A thread polls the device's marks, so the step never waits."""

    def __init__(self) -> None:
        self._spans: list[tuple[TraceEvent, Timestamp, Timestamp]] = []
        self._pending: dict[Timestamp, Callable[[], bool]] = {}
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="ucx-trace", daemon=True)

    def __enter__(self) -> "Trace":
        if streams.can_overlap():
            self._thread.start()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            while error_type is None and self._pending and self._thread.is_alive():
                time.sleep(_POLL_SECONDS)
        finally:
            self._is_over.set()
            if self._thread.is_alive():
                self._thread.join()

    def mark(
        self, is_reached: Callable[[], bool] | None = None, stream: streams.Stream | None = None
    ) -> Timestamp:
        """By default, the time at which the stream has done all that is queued now."""
        if not streams.can_overlap():
            places.finish_computing()
            return Timestamp.now()
        timestamp = Timestamp()
        self._pending[timestamp] = is_reached or cast(streams.Event, streams.record(stream)).query
        return timestamp

    def _poll(self) -> None:
        while not self._is_over.wait(_POLL_SECONDS):
            reached = [timestamp for timestamp, is_reached in self._pending.copy().items() if is_reached()]
            now = time.time()
            for timestamp in reached:
                timestamp.time = now
                del self._pending[timestamp]

    def add_passes(
        self, action: Compute | OverlappedFB, start: Timestamp, results: Mapping[Message, FlatTensors]
    ) -> None:
        end, last = self.mark(), passes_of(action)[-1]
        if isinstance(action, OverlappedFB):
            halves = {"forward": action.forward._asdict(), "backward": action.backward._asdict()}
            self._add(start, end, cat="pair", name=str(action), tid=_PASSES_ROW, args=halves)
        else:
            self._add(start, end, cat=action.kind, name=str(action), tid=_PASSES_ROW, args=action._asdict())
        gradients = results.get(output_of(last)) if last.kind in ("dX", "B") else None
        if gradients and gradients.stream:
            weights = last._replace(kind="dW")
            start, name = self.mark(stream=gradients.stream), f"the model's own {weights}"
            self._add(start, end, cat="own dW", name=name, tid=_PASSES_ROW, args=weights._asdict())

    def add_comm_op(self, op: CommOp, start: float) -> None:
        end = Timestamp.now()
        self._add(Timestamp(start), end, cat=op.kind, name=str(op), tid=_HOST_ROW, args=op.message._asdict())

    def add_transfer(self, message: Message, is_sender: bool, start: Timestamp, end: Timestamp) -> None:
        kind = "sending" if is_sender else "receiving"
        name = f"{kind} {message.content}s of stage {message.from_stage}"
        self._add(
            start, end, cat=kind, name=name, tid=_PASSES_ROW, id=f"{kind} {message}", args=message._asdict()
        )

    def _add(self, start: Timestamp, end: Timestamp, **event: object) -> None:
        self._spans.append((event | {"pid": ranks.rank()}, start, end))

    def events(self) -> list[TraceEvent]:
        metadata: TraceEvent = {"ph": "M", "pid": ranks.rank()}
        events = [metadata | {"name": "process_name", "args": {"name": f"rank {ranks.rank()}"}}]
        for row, name in (_PASSES_ROW, "passes"), (_HOST_ROW, "posts and waits on the host"):
            events.append(metadata | {"name": "thread_name", "tid": row, "args": {"name": name}})
        for event, start, end in self._spans:
            if start.time is None or end.time is None:
                continue
            start_us, end_us = 1e6 * min(start.time, end.time), 1e6 * end.time
            if "id" in event:  # transfers overlap, so they are asynchronous spans
                events += [event | {"ph": "b", "ts": start_us}, event | {"ph": "e", "ts": end_us}]
            else:
                events.append(event | {"ph": "X", "ts": start_us, "dur": round(end_us - start_us, 1)})
        return events


def write_trace(path: storage.PathLike, events: list[TraceEvent]) -> None:
    try:
        storage.write_report(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
    except OSError as error:
        _log.warning("The step is done, but its trace cannot be written: %s", error)
