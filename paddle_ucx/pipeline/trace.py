"""A real step in Chrome's trace format, which Perfetto and chrome://tracing open."""

import json
import logging
from pathlib import Path
from typing import Any

from paddle_ucx.backend import ranks
from paddle_ucx.pipeline.actions import Action, Pair, Traffic
from paddle_ucx.pipeline.transport import Transfer

_log = logging.getLogger("paddle_ucx")


class Trace:
    def __init__(self) -> None:
        name = {"name": f"rank {ranks.rank()}"}
        self.events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": ranks.rank(), "args": name}
        ]

    def add_action(self, action: Action, start: float, end: float) -> None:
        details: dict[str, Any]
        if isinstance(action, Traffic):
            kind, details = action.verb, action.message._asdict()
        elif isinstance(action, Pair):
            kind, details = "pair", {name: one._asdict() for name, one in action._asdict().items()}  # type: ignore[assignment]
        else:
            kind, details = action.kind, action._asdict()  # type: ignore[assignment]
        self._add("X", kind, str(action), start, dur=round(1e6 * (end - start), 1), args=details)

    def add_transfer(self, transfer: Transfer) -> None:
        """As an asynchronous span, because transfers overlap."""
        message = transfer.message
        kind = "sending" if transfer.route.is_sender else "receiving"
        for phase, moment in ("b", transfer.started), ("e", transfer.ended):
            name = f"{kind} {transfer.topic}s of stage {message.from_stage}"
            self._add(phase, kind, name, moment, id=f"{kind} {message}", args=message._asdict())

    def _add(self, phase: str, kind: str, name: str, moment: float, **more: Any) -> None:
        event = {"ph": phase, "cat": kind, "name": name, "pid": ranks.rank(), "tid": 0, "ts": 1e6 * moment}
        self.events.append(event | more)


def write(path: Path, events: list[dict[str, Any]]) -> None:
    try:
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
    except OSError as error:
        _log.warning("The step is done, but its trace cannot be written: %s", error)
