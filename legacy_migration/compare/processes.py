"""Starting one run of the job, and leaving none of its processes behind."""

import fcntl
import math
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from legacy_migration.compare.recorder.settings import Settings
from legacy_migration.errors import MigrationError

_START = Path(__file__).with_name("recorder") / "start.py"
_VERSION_MARK = "Version: "
_IMPORT_SECONDS = 600
_GRACE_SECONDS = 10
_NAME_THE_PYTHON = "Name the bin/python of the environment in which the job ran on Paddle 2.6"


class Command(NamedTuple):
    """How a side's processes are started."""

    python: str
    folder: Path
    environment: Mapping[str, str]
    launch_options: Sequence[str]  # none for one plain process


def find_old_python(name: str) -> str:
    """Its links are not followed, since that would leave a virtual environment."""
    if not (path := shutil.which(os.path.expanduser(name))):
        raise MigrationError(name, "there is no such program", _NAME_THE_PYTHON)
    return os.path.abspath(path)


def old_paddle_version(python: str) -> str:
    # The current folder is not on the job's path either.
    script = f"import sys; del sys.path[0]; import paddle; print('\\n{_VERSION_MARK}' + paddle.__version__)"
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        try:
            with _process([python, "-c", script], Path(log.name), Path(), os.environ) as process:
                _wait(lambda: process.poll() is not None, _IMPORT_SECONDS)
        except OSError as error:
            raise MigrationError(python, f"it does not start ({error.strerror})", _NAME_THE_PYTHON) from None
        lines = log.read().splitlines()
    version = next(
        (line.removeprefix(_VERSION_MARK) for line in lines if line.startswith(_VERSION_MARK)), None
    )
    if version is None:
        reason = f" ({lines[-1][:200]})" if lines else ""
        raise MigrationError(python, f"it cannot import Paddle{reason}", _NAME_THE_PYTHON)
    if not version.startswith(("2.6.", "0.0.0")):  # the second is that of a build from source
        raise MigrationError(python, f"it has Paddle {version}", _NAME_THE_PYTHON)
    return version


def log_path(command: Command, settings: Settings, rank: int) -> Path:
    rank_log = Path(settings.path("launch", f"workerlog.{rank}"))
    return rank_log if command.launch_options and rank_log.exists() else Path(settings.path("output.log"))


def run(command: Command, settings: Settings, timeout: int | None) -> str:
    """Returns how it ended, for the ranks that could not record that themselves."""
    os.mkdir(settings.path())
    arguments = [command.python, "-u", str(_START), settings.save()]
    if command.launch_options:
        address = ["--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
        options = [*address, "--log_dir", settings.path("launch"), *command.launch_options]
        arguments[2:2] = ["-m", "paddle.distributed.launch", *options]
    # The order of a set of strings depends on the hash seed.
    environment = {"PYTHONHASHSEED": "0", **command.environment, "TMPDIR": settings.temporary}
    log, ends = Path(settings.path("output.log")), list(map(settings.end_path, range(settings.ranks)))
    with _ranks_living(settings), _process(arguments, log, command.folder, environment) as process:
        if not _wait(lambda: process.poll() is not None or all(map(os.path.exists, ends)), timeout):
            return f"was stopped after {timeout} s"
        _wait(lambda: process.poll() is not None, _GRACE_SECONDS)  # loaders free their shared memory
        status = process.poll() or 0
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status} before its record was complete"


@contextmanager
def _process(
    arguments: Sequence[str], log: Path, folder: Path, environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            arguments,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that killing its process group ends its children too
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
            process.wait(_GRACE_SECONDS)


@contextmanager
def _ranks_living(settings: Settings) -> Iterator[None]:
    """Each rank is killed, with its workers, when the first lock is released. They all hold the second."""
    with open(settings.ranks_lock_path, "w") as ranks_lock:

        def ranks_are_gone() -> bool:
            with suppress(BlockingIOError):
                fcntl.flock(ranks_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(ranks_lock, fcntl.LOCK_UN)
                return True
            return False

        try:
            with open(settings.lock_path, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        finally:
            _wait(ranks_are_gone, _GRACE_SECONDS)


def _wait(is_done: Callable[[], bool], seconds: float | None) -> bool:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
