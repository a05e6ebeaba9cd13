"""One rank's record: a file with a JSON object for each event."""

from __future__ import annotations

import json
import os
import sys
import sysconfig
import time
import traceback
from types import FrameType
from typing import Any, Iterable, Mapping

from .settings import Settings
from .summaries import Summary

LOSS, INPUT = "loss", "model input"  # how the names of fields begin
TRAIN, DATA = "train", "data"  # modes. A step of the second has only a batch that no model was seen to take.
FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"
PARAMETER, COPY, BUFFER = "parameter", "copy", "buffer"  # kinds of weights
# Facts about a run
ENGINE, OWN_PROGRAMS, DROPOUT, UNCONFINED = "engine", "own programs", "dropout", "unconfined"
NAME_REUSED = "name reused"  # by the parameters of two Engines
UPDATES = "updates"  # an optimizer has stepped in dynamic mode

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_LIBRARIES = (
    "<",
    sysconfig.get_path("stdlib") + os.sep,
    _OURS + os.sep,
    os.path.join(os.path.dirname(_OURS), "paddle_ucx", ""),
)


def is_the_jobs(file: str) -> bool:
    """Whether it is the job's own code, and not Python's, ours or an installed package's."""
    return not file.startswith(_LIBRARIES) and f"-packages{os.sep}" not in file


def place_in_the_job(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these frames that is the job's own."""
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f"{file}:{line}" for file, line in places if is_the_jobs(file)), "")


class Recording:
    """Writes the events, and ends the job at the limit of steps."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self.settings, self.rank = settings, rank
        self.has_optimizer = self.has_engine = self.has_ended = False
        self.training_steps = self._steps = 0
        self._process = os.getpid()
        self._file = open(settings.record_path(rank), "x", buffering=1)  # noqa: SIM115
        self._facts: set[tuple[str, str]] = set()

    @property
    def is_active(self) -> bool:
        """A loader's workers inherit the hooks, and record nothing."""
        return not self.has_ended and os.getpid() == self._process

    def write(self, event: str, **fields: Any) -> None:
        if self.is_active:
            self._file.write(json.dumps({"event": event, **fields}) + "\n")

    def fact(self, name: str, value: str = "") -> None:
        """Something about the run as a whole. Each is written once."""
        if (name, value) not in self._facts:
            self._facts.add((name, value))
            self.write("fact", name=name, value=value)

    def step(
        self,
        mode: str,
        batch: Mapping[str, Summary],
        results: Mapping[str, Summary],
        place: str | None = None,
    ) -> None:
        self.write("step", mode=mode, batch=batch, results=results, place=place or self.place())
        if mode == DATA:
            return
        self._steps += 1
        self.training_steps += mode == TRAIN
        # A long evaluation at the start must not use up the steps of a job that trains.
        counted = self.training_steps if self.has_optimizer else self._steps
        most = self.settings.most_steps
        if counted >= self.settings.steps or (most and self._steps >= most[self.rank]):
            self.end(STOPPED)

    def place(self) -> str:
        return place_in_the_job(traceback.walk_stack(sys._getframe()))

    def exit_if_all_have_ended(self) -> None:
        """Until then the job goes on unrecorded, since other ranks may need this one for their last step."""
        paths = map(self.settings.end_path, range(self.settings.ranks))
        if self.has_ended and os.getpid() == self._process and all(map(os.path.exists, paths)):
            raise SystemExit

    def end(self, how: str, **fields: Any) -> None:
        if self.is_active:
            self.write("end", how=how, time=time.time(), **fields)
            self.has_ended = True
            open(self.settings.end_path(self.rank), "x").close()
