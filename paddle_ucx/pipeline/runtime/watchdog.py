"""A small process beside each rank on a device, which reports a failure when the rank itself cannot.

A call that waits for the device never returns once a peer is dead, and many such calls hold the GIL, so no
thread of the rank can help. The watchdogs have a control plane of their own, in the same tree as the ranks'.
This module must import neither Paddle nor NumPy.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from math import inf
from pathlib import Path

from paddle_ucx.pipeline.runtime.control_plane import (
    BLAME_SECONDS,
    PROGRESS,
    STEP_END,
    STEP_START,
    ControlPlane,
    StepStart,
    Timeouts,
    Topic,
)

# After a failure, the time that a rank gets to finish its pass and raise an error of its own.
GRACE_SECONDS = 20
REPORT_SECONDS = 3

_POLL_SECONDS = 0.25
_NORMAL_EXIT = Topic[None]("normal exit")
_PROGRAM = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import main; main()"
_processes: list[subprocess.Popen[bytes]] = []  # each ends with this process


def start(rank: int, pipeline: list[int], connections: dict[int, socket.socket]) -> socket.socket:
    """Hand those connections to a new watchdog. Returns the rank's connection with it."""
    rank_end, watchdog_end = socket.socketpair()
    connections = connections | {rank: watchdog_end}
    descriptors = {peer: connection.fileno() for peer, connection in connections.items()}
    settings = json.dumps([rank, pipeline, os.getpid(), descriptors])
    command = [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[3]), settings]
    _processes.append(
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=list(descriptors.values()), start_new_session=True
        )
    )
    for connection in connections.values():
        connection.close()
    return rank_end


def announce_exit(control: ControlPlane, rank: int) -> None:
    if control.failure:
        # Paddle waits for its streams at exit, where a stopped pipeline has left transfers open.
        control.send(rank, STEP_START, StepStart(Timeouts(), is_training=False))
    elif not hasattr(sys, "last_value"):  # which an uncaught error sets
        control.send(rank, _NORMAL_EXIT, None)


class Watchdog(ControlPlane):
    """The watchdog's view of its rank's steps, and of its neighbors'."""

    def __init__(self, rank: int, pipeline: list[int], connections: dict[int, socket.socket]) -> None:
        self.rank_has_ended = threading.Event()
        self._pipeline = pipeline
        self._step_began_at = self._progressed_at = self._failed_at = inf
        self._steps, self._training_steps = Counter[int](), Counter[int]()  # that each rank has begun
        self._normal_exits: set[int] = set()
        self._crashes: deque[tuple[float, int]] = deque()  # between steps: the time and the rank
        self._has_reported = False
        super().__init__(rank, connections)

    def poll(self) -> bool:
        """Report what has gone wrong by now. Returns whether the rank is stuck beyond recovery."""
        now, timeout = time.monotonic(), self._timeouts.answer
        for peer in filter(self._is_needed, list(self._disconnected)):
            self.fail(f"rank {peer} has ended")
        # A rank that can still tell whom it waits for reports first.
        if now > self._progressed_at + timeout + 2 * BLAME_SECONDS:
            self.fail(f"rank {self._rank} has been in one pass or call to its device for {timeout:g} s")
        if self._crashes and now > self._crashes[0][0] + REPORT_SECONDS:
            _, peer = self._crashes.popleft()
            _report(f"Rank {peer} has ended abnormally. Rank {self._rank} may wait for it forever.")
        stuck_for = now - max(self._step_began_at, self._failed_at)
        if stuck_for > REPORT_SECONDS and not self._has_reported:
            self._has_reported = True
            _report(f"The pipeline has stopped: {self.failure}. Rank {self._rank} has not raised that yet.")
        return stuck_for > GRACE_SECONDS

    def _is_needed(self, peer: int) -> bool:
        """Whether this rank has begun a step that needs the peer. Pipelines evaluate without each other."""
        steps = self._steps if peer in self._pipeline else self._training_steps
        return steps[self._rank] > steps[peer]

    def _on_message(self, peer: int, topic_name: str, payload: object) -> None:
        if topic_name == PROGRESS.name:
            self._progressed_at = max(self._step_began_at, time.monotonic())
        elif topic_name == _NORMAL_EXIT.name:
            self._normal_exits.add(peer)
        elif topic_name == STEP_START.name:
            self._on_step_start(peer, STEP_START.parse(payload))
        elif topic_name == STEP_END.name and peer == self._rank:
            self._step_began_at = self._progressed_at = inf
        else:
            super()._on_message(peer, topic_name, payload)
        # The neighbors must know these even if this process is killed along with its rank.
        if peer == self._rank and topic_name in (STEP_START.name, STEP_END.name, _NORMAL_EXIT.name):
            for neighbor in self._connections.keys() - {peer}:
                self.send(neighbor, Topic(topic_name), payload)

    def _on_step_start(self, peer: int, step: StepStart) -> None:
        self._steps[peer] += 1
        self._training_steps[peer] += step.is_training
        if peer == self._rank:
            self._set_timeouts(step.timeouts)
            self._step_began_at = self._progressed_at = time.monotonic()

    def _on_failure(self, cause: str) -> None:
        self._failed_at = time.monotonic()

    def _on_disconnect(self, peer: int) -> None:
        if peer == self._rank:
            self.rank_has_ended.set()
            return
        if peer not in self._normal_exits and not self.failure:
            self._crashes.append((time.monotonic(), peer))
        super()._on_disconnect(peer)


def _report(text: str) -> None:
    print(f"paddle_ucx: {text}", file=sys.stderr, flush=True)


def main() -> None:
    # A scheduler signals all of a job's processes, and the rank may still save a checkpoint after that.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    rank, pipeline, rank_pid, descriptors = json.loads(sys.argv[2])
    connections = {int(peer): socket.socket(fileno=number) for peer, number in descriptors.items()}
    watchdog = Watchdog(rank, pipeline, connections)
    while not watchdog.rank_has_ended.wait(_POLL_SECONDS):
        if watchdog.poll() and os.getppid() == rank_pid:
            _report(f"Rank {rank} is stuck, and is killed. Restart the job from its last checkpoint.")
            os.kill(rank_pid, signal.SIGKILL)
            return
