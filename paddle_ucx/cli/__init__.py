"""The `paddle-ucx` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from paddle_ucx import __version__
from paddle_ucx.cli import bench, doctor, inspect, plan, verify
from paddle_ucx.cli.output import FAILED, print_error, print_line
from paddle_ucx.errors import UcxError

_COMMANDS = {"inspect": inspect, "verify": verify, "bench": bench, "plan": plan, "doctor": doctor}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="paddle-ucx", epilog="Exit status: 0 fine, 1 something found, 2 could not do the job."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
        print(end="", flush=True)
    except UcxError as error:
        print_error(error, arguments.json)
        return FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # there the reader, such as `head`, has had enough
            print_line(f"paddle-ucx: {error}", sys.stderr)
        # Python would complain again on its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
