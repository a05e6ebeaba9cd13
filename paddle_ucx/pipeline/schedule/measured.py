"""A step's size and costs, from the events of its trace."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from statistics import median
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util.console import size_text
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import Compute, Message
from paddle_ucx.pipeline.schedule.costs import CostModel

_MAX_BYTES = 300_000_000  # twice the trace of the largest step that `plan` takes
_REMEDY = "Record a train_batch with ucx.pipeline.distributed_model(layers, trace=FILE)"


class MeasuredStep(NamedTuple):
    """What planning needs to know of a real step."""

    ranks: int
    micro_batches: int
    costs: CostModel


def read_trace(named: storage.PathLike) -> MeasuredStep:
    status = storage.status(path := storage.as_path(named))
    if status and status.size > _MAX_BYTES:
        cause = f"it has {size_text(status.size)}, and a trace is read up to {size_text(_MAX_BYTES)}"
        raise PipelineError(str(path), cause, _REMEDY)
    content = storage.read_report(path, _MAX_BYTES)
    try:
        trace = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PipelineError(str(path), f"it is not JSON, or is cut short ({error})", _REMEDY) from error
    events = trace.get("traceEvents") if isinstance(trace, dict) else trace
    if not isinstance(events, list):
        raise PipelineError(str(path), "it has no list of traceEvents", _REMEDY)
    return costs_from_trace(events, str(path))


def costs_from_trace(events: Iterable[Mapping[str, Any]], subject: str = "the trace") -> MeasuredStep:
    """The medians for each stage and boundary, from the events of all ranks of one pipeline.

    The boundary at the bottom of the V has no transfers, and gets the median of the others.
    """
    durations = _Durations()
    for index, event in enumerate(events):
        try:
            durations.add(event)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            cause = f"event {index} is not as a pipeline writes it ({error!r})"
            raise PipelineError(subject, cause, _REMEDY) from error
    stages = len(durations.forwards)
    if not stages:
        raise PipelineError(subject, "it has no passes of a pipeline", _REMEDY)
    if all(kind == "F" for kind, _ in durations.passes) and not durations.pairs:
        raise PipelineError(subject, "it has only forward passes, as after eval_batch", _REMEDY)
    micro_batches = set(range(max(map(len, durations.forwards.values()))))
    times = [
        durations.of_stage(stage) for stage in range(stages) if durations.forwards[stage] == micro_batches
    ]
    complete = [of_stage for of_stage in times if of_stage]
    if stages % 2 or len(complete) < stages:
        raise PipelineError(subject, "it lacks some ranks or passes of the step", _REMEDY)
    forward, dx, dw = zip(*complete, strict=True)
    costs = CostModel(forward, dx, dw, durations.of_boundaries(stages - 1))
    return MeasuredStep(stages // 2, len(micro_batches), costs)


class _Durations:
    """A trace's spans, in ms. Hosts' clocks differ, so only the two ends of one span are compared."""

    def __init__(self) -> None:
        self.forwards: dict[int, set[int]] = defaultdict(set)  # each stage's micro-batches
        self.passes: dict[tuple[str, int], list[float]] = defaultdict(list)  # lone ones, by kind and stage
        self.pairs: dict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)  # by the backward pass
        self._begun: dict[tuple[str, Message], deque[float]] = defaultdict(deque)
        self._transfers: dict[Message, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, event: Mapping[str, Any]) -> None:
        """A model's own dW stays a part of the pass in which it ran, since no schedule can move it."""
        category = event.get("cat")
        if category in ("F", "dX", "dW", "B"):
            compute = self._seen(event["args"])
            self.passes[category, compute.stage].append(_milliseconds(event["dur"]))
        elif category == "pair":
            forward, backward = (self._seen(event["args"][half]) for half in ("forward", "backward"))
            self.pairs[backward.kind, backward.stage].append((forward.stage, _milliseconds(event["dur"])))
        elif category in ("sending", "receiving"):
            message = Message(*(int(event["args"][name]) for name in Message._fields))
            if event["ph"] == "b":
                self._begun[category, message].append(event["ts"])
            elif not self._begun[category, message]:
                raise ValueError("a transfer that ends and has not begun")
            else:  # an overflow adds a second span
                start = self._begun[category, message].popleft()
                self._transfers[message][category] += _milliseconds(event["ts"] - start)

    def _seen(self, arguments: Mapping[str, Any]) -> Compute:
        compute = Compute(arguments["kind"], int(arguments["stage"]), int(arguments["micro_batch"]))
        if compute.kind == "F":
            self.forwards[compute.stage].add(compute.micro_batch)
        return compute

    def of_stage(self, stage: int) -> tuple[float, float, float] | None:
        forward, dx, dw, full = (self._of_pass(kind, stage) for kind in ("F", "dX", "dW", "B"))
        if forward is not None and dx is not None and dw is not None:
            return forward, dx, dw
        # The halves of a pass that was never split are taken to be equal.
        return None if forward is None or full is None else (forward, full / 2, full / 2)

    def _of_pass(self, kind: str, stage: int) -> float | None:
        """Only a backward pass that never ran alone is taken from its pairs."""
        times = self.passes.get((kind, stage)) or [
            max(0.0, time - median(self.passes.get(("F", forward_stage), [0.0])))
            for forward_stage, time in self.pairs.get((kind, stage), ())
        ]
        return _typical(times) if times else None

    def of_boundaries(self, count: int) -> tuple[float, ...]:
        """The end that posts first waits for the other, so the shorter span is the transfer."""
        times: dict[int, list[float]] = defaultdict(list)
        for message, ends in self._transfers.items():
            times[min(message.from_stage, message.to_stage)].append(min(ends.values()))
        medians = {boundary: _typical(of_boundary) for boundary, of_boundary in times.items()}
        default = _typical(list(medians.values()) or [0.0])
        return tuple(medians.get(boundary, default) for boundary in range(count))


def _milliseconds(microseconds: float) -> float:
    if not isinstance(microseconds, int | float) or not 0 <= microseconds < inf:
        raise ValueError(f"a duration of {microseconds!r}")
    return microseconds / 1000


def _typical(times: Sequence[float]) -> float:
    return round(median(times), 4)
