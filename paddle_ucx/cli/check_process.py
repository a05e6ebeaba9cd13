"""The child process in which a rank runs `doctor`'s checks.

A driver or a collective can crash, or hang while it holds the GIL. Only another process can then report that.
"""

import faulthandler
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from paddle_ucx.backend import doctor_workloads
from paddle_ucx.cli import pipeline_checks, roundtrips
from paddle_ucx.cli.outcomes import Check, Outcome, attempt

COMMAND = [sys.executable, "-m", "paddle_ucx.cli.check_process"]

_CHECKS: dict[str, Check] = {
    **roundtrips.CHECKS,
    "device_name": doctor_workloads.device_name,
    "shared_save": roundtrips.check_shared_save,
    "all_reduce": pipeline_checks.check_all_reduce,
    "pipeline": pipeline_checks.check_pipeline,
    "overlap": pipeline_checks.check_overlap,
}
_START_SECONDS = 300
_GRACE_SECONDS = 10
_STACK_FILE = "stack"
_FRAMES = 6


class CheckProcess:
    """A child process that runs checks on request. Closing it kills it and removes its temporary files."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="ucx-doctor-")
        self._socket, other_end = socket.socketpair()
        self._lines = self._socket.makefile()
        with other_end:
            self._process = subprocess.Popen(
                [*COMMAND, str(other_end.fileno())],
                env=environment | {"TMPDIR": self._folder.name},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr.fileno(),
                pass_fds=[other_end.fileno()],
                start_new_session=True,  # so that killing its process group ends its children too
            )
        self.has_ended = False

    def wait_until_ready(self) -> Outcome:
        return self._receive(_START_SECONDS)

    def run(self, check: str, arguments: list[str], timeout: int) -> Outcome:
        with suppress(ConnectionError):
            self._socket.sendall(json.dumps([check, arguments, timeout]).encode() + b"\n")
        return self._receive(timeout)

    def close(self) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
            self._process.wait(_GRACE_SECONDS)
        self._lines.close()
        self._socket.close()
        self._folder.cleanup()

    def _receive(self, timeout: int) -> Outcome:
        self._socket.settimeout(timeout + _GRACE_SECONDS)
        timed_out = False
        try:
            outcome: Outcome = json.loads(self._lines.readline())
            return outcome
        except TimeoutError:
            timed_out = True
        except (ConnectionError, ValueError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
        path = Path(self._folder.name, _STACK_FILE)
        dump = path.read_text(errors="replace") if path.exists() else ""
        self.close()
        if timed_out or dump.startswith("Timeout"):
            detail = f"it did not end in {timeout} s"
        else:
            detail = f"its process ended with status {self._process.returncode}; see the rank's log"
        return {"ok": False, "detail": detail, "stack": _main_frames(dump)}


def _main_frames(dump: str) -> list[str]:
    """The innermost frames of the main thread, which faulthandler prints last, without their folders."""
    frames = re.findall(r'File ".*?([^/]*)", line (\d+) in (.*)', re.split("hread 0x", dump)[-1])
    return [f"{file}:{line} {function}" for file, line, function in frames[:_FRAMES]]


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with (
        socket.socket(fileno=descriptor) as connection,
        Path(os.environ["TMPDIR"], _STACK_FILE).open("w") as stack,
    ):
        faulthandler.enable(stack)
        connection.sendall(b'{"ok": true, "detail": "ready"}\n')
        for line in connection.makefile():
            check, arguments, timeout = json.loads(line)
            # This timer needs no GIL, and also ends a hung process whose rank has been killed.
            faulthandler.dump_traceback_later(timeout, exit=True, file=stack)
            outcome = attempt(_CHECKS[check], *arguments)
            faulthandler.cancel_dump_traceback_later()
            connection.sendall(json.dumps(outcome).encode() + b"\n")
    os._exit(0)  # the rank is gone, and could not kill it if a process group's destructor hung


if __name__ == "__main__":
    serve(int(sys.argv[1]))
