"""The command-line options of `compare`."""

import argparse
import math
from pathlib import Path

from paddle_ucx._util.console import positive


def add_options(compare: argparse.ArgumentParser) -> None:
    compare.usage = "%(prog)s --old-python PATH [OPTIONS] SCRIPT [ARGUMENTS]"
    option = compare.add_argument
    option("--old-python", required=True, metavar="PATH", help="the Python that has Paddle 2.6")
    option("--steps", type=positive, default=100, metavar="N", help="stop after N steps (default: 100)")
    option("--rtol", type=_tolerance, default=1e-5, help="relative tolerance of losses (default: 1e-5)")
    option("--atol", type=_tolerance, default=1e-7, help="absolute tolerance of losses (default: 1e-7)")
    option("--format", choices=("text", "json"), default="text")
    option("--output", type=Path, metavar="FOLDER", help="a new folder for the logs and all that was written")
    option("--timeout", type=positive, metavar="SECONDS", help="for each of the two runs")
    ranks = compare.add_mutually_exclusive_group().add_argument
    ranks("--devices", type=_devices, metavar="0,1", help="launch a rank on each of these devices")
    ranks("--nproc-per-node", "--nproc_per_node", type=positive, metavar="N", help="launch N ranks")
    option("--old-script", metavar="FILE", help="the script as it was before `fix`")
    option("--old-folder", type=Path, metavar="FOLDER", help="the current folder as it was before `fix`")
    option("--plain", action="store_true", help="start the new run with plain Python, and not with `run`")
    option("--keep-dropout", action="store_true", help="do not turn dropout off")
    option(
        "--keep-trained-weights",
        action="store_true",
        help="stop Paddle 2.6's Engine from resetting the weights when it prepares another mode",
    )
    option(
        "--writable",
        action="append",
        default=[],
        type=Path,
        metavar="FOLDER",
        help="let both runs really write there, as a compiler must",
    )
    # As one argument, or argparse would drop a "--" after the script.
    option("job", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]", help="as `python` would get them")


def _tolerance(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from zero up")


def _devices(text: str) -> list[str]:
    if not all(map(str.isdecimal, devices := text.split(","))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of device numbers, such as 0,1")
    return devices
