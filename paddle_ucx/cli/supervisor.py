"""The parent of the command of `paddle-ucx run`. It passes signals on, and outlives the trainers.

The command stays in our process group, so the terminal treats it as if a shell had started it.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from paddle_ucx._util.console import print_line
from paddle_ucx._util.run_options import HOOKED, TRAINING

_PASSED_ON = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_TERMINATED = 128 + signal.SIGTERM
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TICK_SECONDS, _SURVEY_SECONDS = 0.05, 5.0

Parents = dict[int, int]  # by process id


class Supervisor:
    """One run of a command, whose processes leave their marks in a folder."""

    def __init__(self, marks: Path) -> None:
        self._marks = marks
        self._signals: list[int] = []
        self._at_sigterm: Parents | None = None  # the processes that ran when it came
        self._terminated: set[int] = set()
        self._has_warned = False

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The status, which is negative if a signal has killed the command."""
        for number in signal.SIGTERM, *_PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command inherits
                signal.signal(number, lambda number, _: self._signals.append(number))
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # launch becomes our child when its own parent dies
        self._child = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0),
        )
        self._witness = _start_witness()
        try:
            self._wait()
        finally:
            self._witness.communicate()
        if self._at_sigterm is not None:
            return _TERMINATED
        if not (self._child.returncode or self._marked(TRAINING) or self._descendants()):
            _warn("no trainer of PaddleNLP or PaddleFormers has trained attached on this host.")
        return self._child.returncode

    def _wait(self) -> None:
        next_survey = time.monotonic()
        while True:
            self._reap()
            if self._child.returncode == -signal.SIGTERM:  # it has passed nothing on
                self._pass_on(signal.SIGTERM)
            while self._signals:
                self._pass_on(self._signals.pop(0))
            if self._at_sigterm is not None:
                if not (processes := self._descendants()):
                    return
                self._terminate(processes, self._at_sigterm)
            elif self._child.returncode is not None:
                # A SIGTERM for every process may have ended the command's shell before it reaches us.
                if not self._marked(TRAINING) & self._descendants().keys():
                    return
                time.sleep(5 * _TICK_SECONDS)
            elif time.monotonic() > next_survey and not self._has_warned:
                self._warn_of_unhooked()
                next_survey = time.monotonic() + _SURVEY_SECONDS
            time.sleep(_TICK_SECONDS)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                known = [process for process in (self._child, self._witness) if process.pid == ended.si_pid]
                if not known or known[0].returncode is not None:
                    os.waitpid(ended.si_pid, 0)
                else:
                    known[0].wait()

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._at_sigterm = self._at_sigterm or self._descendants()
            return
        with suppress(subprocess.TimeoutExpired):
            self._witness.wait(0.2)
        if self._witness.returncode != -number:
            # Once the command has ended, its orphans stand for it.
            orphans = [pid for pid, parent in self._descendants().items() if parent == os.getpid()]
            for pid in orphans if self._child.returncode is not None else [self._child.pid]:
                _send(pid, number)
        if self._witness.returncode is not None:
            self._witness.communicate()
            self._witness = _start_witness()

    def _terminate(self, processes: Parents, at_sigterm: Parents) -> None:
        """First the trainers and what has started them, since a shell passes nothing on.

        Their workers, and a `tee` that takes their output, must live until they have saved. What a shell's
        trap starts is left to end by itself.
        """
        if trainers := self._marked(TRAINING) & processes.keys():
            due = {pid for trainer in trainers for pid in _lineage(trainer, processes)}
        else:
            due = {pid for pid, parent in processes.items() if pid in at_sigterm or parent == os.getpid()}
        # Parents come first, so that no shell starts its next command and launch restarts no rank.
        for pid in processes:
            if pid in due and pid not in self._terminated:
                self._terminated.add(pid)
                _send(pid, signal.SIGTERM)

    def _warn_of_unhooked(self) -> None:
        processes = self._descendants()
        hooked = self._marked(HOOKED)
        for pid in processes.keys() - hooked:
            command = _read(pid, "cmdline")
            is_fork = command == _read(processes[pid], "cmdline")
            if not is_fork and b"/libpaddle.so" in _read(pid, "maps") and pid not in self._marked(HOOKED):
                self._has_warned = True
                words = os.fsdecode(command).replace("\0", " ").strip()
                _warn(
                    f"a trainer in process {pid} ({words:.200}) is NOT attached, and would not resume. "
                    "Install paddle-ucx for that Python, and pass the PADDLE_UCX_RUN variables on to it."
                )

    def _marked(self, mark: str) -> set[int]:
        return {int(path.suffix[1:]) for path in self._marks.glob(f"{mark}.*")}

    def _descendants(self) -> Parents:
        """Each comes after its parent."""
        children: dict[int, list[int]] = {}
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            if (fields := _read(pid, "stat").rpartition(b")")[2].split()) and pid != self._witness.pid:
                children.setdefault(int(fields[1]), []).append(pid)
        found, queue = {}, [os.getpid()]
        for parent in queue:
            for pid in children.pop(parent, []):
                found[pid] = parent
                queue.append(pid)
        return found


def _start_witness() -> "subprocess.Popen[bytes]":
    """It dies of a signal for our whole process group, such as Ctrl-C, which the command has got already."""
    return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; exec cat"], stdin=subprocess.PIPE, env={})


def _lineage(pid: int, processes: Parents) -> Iterator[int]:
    while pid in processes:
        yield pid
        pid = processes[pid]


def _read(pid: int, name: str) -> bytes:
    try:
        return Path("/proc", str(pid), name).read_bytes()
    except OSError:  # it has ended, or is another user's
        return b""


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _warn(text: str) -> None:
    with suppress(OSError):  # a closed log must not end the job
        print_line(f"paddle-ucx run: {text}", sys.stderr)
