"""`doctor` under launch. The ranks only direct and report; their child processes use the devices."""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util.console import print_line
from paddle_ucx.backend import network, places, ranks
from paddle_ucx.cli import installation
from paddle_ucx.cli.check_process import CheckProcess
from paddle_ucx.cli.job_report import RankReport
from paddle_ucx.cli.outcomes import Outcome
from paddle_ucx.distributed.coordinator import current_coordinator

_TASK = "doctor"


def examine(
    device_checks: Sequence[str], job_checks: Sequence[str], folder: str | None, timeout: int
) -> RankReport:
    """Make the checks on this rank. A collective call."""
    device = places.current_device()
    with ExitStack() as stack:
        shared = stack.enter_context(_shared_folder(folder)) if "shared_save" in job_checks else None
        outcomes = _check_device(["device_name", *device_checks], device, timeout)
        if "shared_save" in job_checks and not shared:
            outcomes["shared_save"] = _without_shared_folder(folder)
        outcomes |= _check_job([check for check in job_checks if check not in outcomes], shared, timeout)
    name = outcomes.pop("device_name")
    return {
        "host": socket.gethostname(),
        "device": device,
        "system": {
            "device": name["detail"] if name["ok"] else places.kind_of(device),
            "versions": installation.versions(),
            "settings": installation.settings(),
        },
        "outcomes": outcomes,
    }


def _check_device(checks: Sequence[str], device: str, timeout: int) -> dict[str, Outcome]:
    outcomes, process = {}, None
    with ExitStack() as stack:
        for check in checks:
            _announce(check)
            if process is None or process.has_ended:
                process = stack.enter_context(closing(CheckProcess(ranks.environment_without_launch())))
                outcomes[check] = process.wait_until_ready()
            if not process.has_ended:
                outcomes[check] = process.run(check, [device], timeout)
    return outcomes


def _check_job(checks: Sequence[str], shared: str | None, timeout: int) -> dict[str, Outcome]:
    """The child processes form a second job, which a failure replaces: messages may still be in flight."""
    outcomes: dict[str, Outcome] = {}
    remaining, coordinator = list(checks), current_coordinator()
    while remaining:
        with closing(CheckProcess(_environment_of_new_job())) as process:
            ready = process.wait_until_ready()
            if not coordinator.all(_TASK, ready["ok"]):
                waiting: Outcome = {"ok": False, "detail": "another rank's process did not start"}
                outcomes[remaining.pop(0)] = waiting if ready["ok"] else ready
                continue
            while remaining:
                _announce(check := remaining.pop(0))
                outcomes[check] = process.run(check, [str(shared)] if check == "shared_save" else [], timeout)
                if not coordinator.all(_TASK, outcomes[check]["ok"]):
                    break
    return outcomes


def _environment_of_new_job() -> dict[str, str]:
    def free_port() -> int:
        with network.listen() as probe:
            return int(probe.getsockname()[1])

    host, port = network.master()[0], current_coordinator().run_on_rank0(_TASK, free_port)
    return {**os.environ, "PADDLE_MASTER": f"{host}:{port}", "MASTER_ADDR": host, "MASTER_PORT": str(port)}


@contextmanager
def _shared_folder(parent: str | None) -> Iterator[str | None]:
    """A new folder, or None unless all ranks see it. If it is used, the block must end with a collective."""
    coordinator = current_coordinator()
    path = coordinator.run_on_rank0(
        _TASK, lambda: os.path.abspath(tempfile.mkdtemp(prefix="ucx-doctor-", dir=parent))
    )
    try:
        yield path if coordinator.all(_TASK, storage.wait_until_visible(Path(path))) else None
    finally:
        if coordinator.rank == 0:
            shutil.rmtree(path, ignore_errors=True)


def _without_shared_folder(folder: str | None) -> Outcome:
    if folder:
        return {"ok": False, "detail": "the ranks do not all see --folder, so `save` cannot use it"}
    return {"ok": True, "skipped": True, "detail": "the hosts share no temporary folder: give --folder"}


def _announce(check: str) -> None:
    if ranks.rank() == 0:
        print_line(f"paddle-ucx doctor: {check} ...", sys.stderr)
