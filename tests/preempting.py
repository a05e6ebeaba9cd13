"""Sending SIGTERM to the real paddle.distributed.launch at random moments, and starting the job again.

A job is a script whose ranks tell a `RankLog` what they do. They sleep in the starts that get a signal,
so that the signals spread over steps and evaluations, and the job outlasts them.
"""

import faulthandler
import json
import os
import random
import signal
import socket
import statistics
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.processes import launch_command, running

LAUNCH_SECONDS = 30  # after which it kills the ranks
# launch keeps its ranks' statuses to itself. This shell outlives the signal to its group, and notes one.
_NOTING_STATUS = (
    'trap : TERM; "$@"; status=$?; echo $status > "$START/status.$PADDLE_TRAINER_ID"; exit $status'
)


class RankLog:
    """In a rank: its settings, and the file of its events."""

    def __init__(self):
        self.settings, self._rank = json.loads(os.environ["SETTINGS"]), os.environ["PADDLE_TRAINER_ID"]
        self._folder, self._has_stepped = Path(os.environ["START"]), False
        self.note("start-up")
        os.register_at_fork(after_in_child=lambda: self.note("worker"))
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)  # it leaves the handler alone
        threading.Thread(target=self._note_signal, args=(reader,), daemon=True).start()

    def note(self, event, **facts):
        with open(self._folder / f"events.{self._rank}", "a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")

    def wait_for_store(self):
        """A rank that comes before rank 0 serves it would sleep for 3 s."""
        host, port = os.environ["PADDLE_MASTER"].split(":")
        while self._rank != "0":
            with suppress(ConnectionError), socket.create_connection((host, port), 5):
                return
            time.sleep(0.02)

    def step(self, step, samples):
        self.note("step", step=step, samples=samples.tolist())
        self._has_stepped = True
        self.sleep("step")

    def evaluation_batch(self):
        self.sleep("evaluation")
        if self._has_stepped:  # a trainer first completes the evaluation that it has left
            self.sleep("long evaluation")

    def sleep(self, name):
        time.sleep(self.settings["sleeps"].get(name, 0))

    def end(self, model, optimizer):
        state = model.state_dict() | optimizer.state_dict()
        arrays = {key: np.array(value) for key, value in state.items() if hasattr(value, "shape")}
        assert len(arrays) > 2 * len(model.state_dict())
        np.savez(self._folder / f"end.{self._rank}.npz", **arrays)

    def _note_signal(self, reader):
        while os.read(reader, 1)[0] != signal.SIGTERM:
            pass
        faulthandler.dump_traceback_later(LAUNCH_SECONDS - 5)  # to show where a rank hangs
        self.note("signal", is_saving=any(thread.name == "ucx-save" for thread in threading.enumerate()))


@dataclass
class Moment:
    """The signal comes this long after rank 0 has noted these events, in their order."""

    events: tuple
    seconds: float
    sleeps: dict
    ranks: int = 2


def random_moments(count, seed, ranks=2):
    """Most follow the first step. Every tenth falls into the start-up, and another into the resume."""
    draw, sleeps = random.Random(seed).uniform, {"step": 0.04, "evaluation": 0.05}
    special = {3: ("start-up", 2.0), 7: ("resume", 0.05)}
    spans = [special.get(number % 10, ("step", 1.2)) for number in range(count)]
    return [Moment((event,), draw(0, seconds), sleeps, ranks) for event, seconds in spans]


def long_evaluations(count, seed):
    draw = random.Random(seed).uniform
    return [Moment(("step", "evaluation"), draw(0.1, 1), {"long evaluation": 0.5}) for _ in range(count)]


def long_replays(count, seed):
    """A start that gets some way into the stream, and then those that replay it."""
    draw = random.Random(seed).uniform
    replays = [Moment(("resume", "worker"), draw(0, 2), {"sample": 3}) for _ in range(count)]
    return [Moment(("step",) * 20, 0, {"step": 0.1}), *replays]


class Run:
    """The starts of one job in one folder.

    Args:
        command: The rank's.
        prefix: What comes before launch's command.
        settings: For the job. All have `steps`, and `samples` in an epoch.
    """

    def __init__(self, folder, command, prefix=(), **settings):
        self._folder, self._command, self._prefix, self._settings = folder, command, prefix, settings
        self._starts, self.places, self.exit_seconds = [], Counter(), []

    def preempt(self, moment):
        start = self._new_start()
        with self._running(start, moment.ranks, moment.sleeps) as process:
            try:
                self._wait_for(moment, start, process)
                process.terminate()
                sent = time.monotonic()
                status = process.wait(4 * LAUNCH_SECONDS)
                self.exit_seconds.append(time.monotonic() - sent)
            finally:
                left = _end_processes(start)
        assert status == (143 if self._prefix else signal.SIGTERM), _output(start)
        assert self.exit_seconds[-1] < LAUNCH_SECONDS, _output(start)
        events = [_events(start, rank) for rank in range(moment.ranks)]
        self.places[place := _place(events)] += 1
        print(f"{start.name}: {place}, {self.exit_seconds[-1]:.1f} s", flush=True)
        if place != "start-up":  # where the signal kills, and Paddle prints its stack
            _assert_clean_exit(start, moment.ranks, 143)
        assert not left, _output(start)

    def finish(self, ranks=2):
        start = self._new_start()
        with self._running(start, ranks, {}) as process:
            try:
                assert process.wait(300) == 0, _output(start)
            finally:
                left = _end_processes(start)
        _assert_clean_exit(start, ranks, 0)
        assert not left, _output(start)
        return [dict(np.load(start / f"end.{rank}.npz")) for rank in range(ranks)]

    def steps(self, rank):
        """The number and the samples of each step that it has run, in all starts."""
        events = [event for start in self._starts for event in _events(start, rank)]
        return [(event["step"], event["samples"]) for event in events if event["event"] == "step"]

    def assert_each_step_and_sample_once(self):
        assert [step for step, _ in self.steps(0)] == list(range(self._settings["steps"]))
        seen = [sample for _, samples in sorted(self.steps(0) + self.steps(1)) for sample in samples]
        size = self._settings["samples"]
        assert len(seen) > size
        for first in range(0, len(seen), size):
            epoch = seen[first : first + size]
            assert len(set(epoch)) == len(epoch), f"epoch {first // size}"

    def summary(self):
        seconds = (
            f"median {statistics.median(self.exit_seconds):.1f} s, longest {max(self.exit_seconds):.1f} s"
        )
        return f"{self._settings}: {dict(self.places)}. From SIGTERM to the exit: {seconds}"

    def _new_start(self):
        self._starts.append(start := self._folder / f"start{len(self._starts)}")
        start.mkdir(parents=True)
        return start

    def _running(self, start, ranks, sleeps):
        command = [
            *self._prefix,
            *launch_command(start, ranks),
            "sh",
            "-c",
            _NOTING_STATUS,
            "sh",
            *self._command,
        ]
        env = {
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "START": str(start),
        }
        env["SETTINGS"] = json.dumps(self._settings | {"sleeps": sleeps})
        return running(command, start / "launcher", env, cwd=self._folder)

    def _wait_for(self, moment, start, process):
        deadline = time.monotonic() + 200
        while True:
            noted = (event["event"] for event in _events(start, 0))
            if all(event in noted for event in moment.events):
                return time.sleep(moment.seconds)
            assert process.poll() is None, _output(start)
            assert time.monotonic() < deadline, _output(start)
            time.sleep(0.01)


def assert_nothing_is_lost(folder, command, moments, **options):
    """Every step runs once, on the samples of an uninterrupted run, and the end is bit-equal."""
    whole, run = Run(folder / "whole", command, **options), Run(folder / "run", command, **options)
    expected = whole.finish()
    for moment in moments:
        run.preempt(moment)
    for rank, end in enumerate(run.finish()):
        assert run.steps(rank) == whole.steps(rank)
        assert end.keys() == expected[rank].keys()
        assert [key for key in end if end[key].tobytes() != expected[rank][key].tobytes()] == []
    run.assert_each_step_and_sample_once()
    print(run.summary())
    return run


def assert_one_rank_continues(folder, command, **options):
    run = Run(folder, command, samples=240, steps=150, **options)
    for moment in random_moments(2, seed=5):
        run.preempt(moment)
    assert 0 < 2 * sum(len(samples) for _, samples in run.steps(1)) < 240
    run.preempt(*random_moments(1, seed=6, ranks=1))
    run.finish(ranks=1)
    run.assert_each_step_and_sample_once()
    print(run.summary())


def _events(start, rank):
    path = start / f"events.{rank}"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def _place(events_by_rank):
    """What rank 0 was doing when its handler got the signal."""
    place = None
    for event in events_by_rank[0]:
        if event["event"] == "signal":
            return place + " with a save in flight" * event["is_saving"]
        if event["event"] != "worker":
            place = "step" if event["event"] == "evaluated" else event["event"]
    assert place in (None, "start-up", "resume"), "it had no handler"
    return "start-up"


def _assert_clean_exit(start, ranks, status):
    statuses = [path.read_text().strip() for path in start.glob("status.*")]
    assert statuses == [str(status)] * ranks, _output(start)
    assert not any("Traceback" in path.read_text() for path in _logs(start)), _output(start)
    pids = {event["pid"] for rank in range(ranks) for event in _events(start, rank)}
    files = [path for pid in pids for path in Path("/dev/shm").glob(f"paddle_{pid}_*")]
    began = (start / "envlog.0").stat().st_mtime  # process ids are used again
    assert [path for path in files if path.stat().st_mtime >= began] == []


def _processes(start):
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"START={start}".encode() in path.read_bytes().split(b"\0"):
                yield int(path.parent.name)


def _end_processes(start):
    """Returns those of this start that were still there. A worker needs a moment to miss its rank."""
    deadline = time.monotonic() + 5
    while (pids := list(_processes(start))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return pids


def _logs(start):
    return [*sorted(start.glob("workerlog.*")), start / "launcher"]


def _output(start):
    return "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-3000:]}" for path in _logs(start))
