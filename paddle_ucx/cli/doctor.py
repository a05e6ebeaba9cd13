"""Try the RNG, loading and saving on each device, and under launch the pipeline too."""

import argparse
import json
import signal
import sys
from collections.abc import Mapping

from paddle_ucx import storage
from paddle_ucx._util.console import FINE, FOUND, positive, print_json, print_line, print_table
from paddle_ucx.cli import job_report
from paddle_ucx.cli.outcomes import Outcome, attempt, verdict
from paddle_ucx.errors import ExplainedError

_DEVICE_CHECKS = "rng", "random_operators", "load", "save"
_JOB_CHECKS = "shared_save", "all_reduce", "pipeline", "overlap"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", action="append", help="without launch, try only this one, such as gpu:0; may be repeated")
    add(
        "--check",
        action="append",
        choices=_DEVICE_CHECKS + _JOB_CHECKS,
        help="run only this; may be repeated",
    )
    add("--output", metavar="FILE", help="also write the JSON there, for a bug report")
    add("--folder", help="under launch, storage that all hosts share, for the save that they make together")
    add("--timeout", type=positive, default=120, help="under launch, seconds for each check (default: 120)")


def run(arguments: argparse.Namespace) -> int:
    # Imported late, so that the other commands start without Paddle.
    from paddle_ucx.distributed.coordinator import current_coordinator

    coordinator = current_coordinator()
    is_launched = coordinator.world_size > 1
    coordinator.run_on_rank0("doctor", lambda: _check_options(arguments, is_launched))
    passed = _run_as_rank(arguments) if is_launched else _run_alone(arguments)
    return FINE if passed else FOUND


def _check_options(arguments: argparse.Namespace, is_launched: bool) -> None:
    if is_launched and arguments.device:
        raise ExplainedError("--device", "each rank tries its own device", "Give launch --devices instead")
    if not is_launched and (job_checks := [check for check in arguments.check or () if check in _JOB_CHECKS]):
        raise ExplainedError(
            job_checks[0], "it needs several ranks", "Start it with paddle.distributed.launch"
        )
    if arguments.output and not storage.can_hold_report(arguments.output):
        raise ExplainedError(arguments.output, "it cannot be written", "Name a file in a folder that exists")


def _chosen(checks: tuple[str, ...], arguments: argparse.Namespace) -> list[str]:
    return [check for check in checks if check in (arguments.check or checks)]


def _run_alone(arguments: argparse.Namespace) -> bool:
    from paddle_ucx.backend.doctor_workloads import device_name
    from paddle_ucx.cli import installation, roundtrips

    versions, devices = installation.versions(), roundtrips.chosen_devices(arguments.device)
    if not arguments.json:
        print_table(list(versions.items()))
    outcomes: dict[str, dict[str, Outcome]] = {device: {} for device in devices}
    for device in devices:
        for check in _chosen(_DEVICE_CHECKS, arguments):
            outcomes[device][check] = outcome = attempt(roundtrips.CHECKS[check], device)
            # Printed now, in case a driver crashes in a later check.
            if not arguments.json:
                print_line(f"{device:7} {check:16} {verdict(outcome)}")
    passed = all(outcome["ok"] for checks in outcomes.values() for outcome in checks.values())
    report = {"ok": passed, "versions": versions, "devices": outcomes, "settings": installation.settings()}
    _publish(report | {"device_names": {device: device_name(device) for device in devices}}, arguments)
    return passed


def _run_as_rank(arguments: argparse.Namespace) -> bool:
    from paddle_ucx.cli import doctor_ranks
    from paddle_ucx.distributed.coordinator import current_coordinator

    def publish(by_rank: list[job_report.RankReport]) -> bool:
        report = job_report.merge(by_rank)
        if not arguments.json:
            job_report.show(report)
        _publish(report, arguments)
        return report["ok"]

    # An exception, unlike the default action, ends the child processes and removes the temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    checks = _chosen(_DEVICE_CHECKS, arguments), _chosen(_JOB_CHECKS, arguments)
    rank_report = doctor_ranks.examine(*checks, arguments.folder, arguments.timeout)
    # Rank 0 publishes before any rank returns, since launch ends all ranks when one fails.
    return current_coordinator().reduce("doctor", lambda: rank_report, publish)


def _publish(report: Mapping[str, object], arguments: argparse.Namespace) -> None:
    if arguments.json:
        print_json(dict(report))
    print(end="", flush=True)
    if arguments.output:
        storage.write_report(arguments.output, json.dumps(report, indent=2) + "\n")
