"""The `paddle-ucx` command."""

import argparse
import sys
from collections.abc import Sequence

from paddle_ucx import __version__
from paddle_ucx._util.console import STATUSES, guarded
from paddle_ucx.cli import accept, bench, doctor, export, inspect, plan, run, verify
from paddle_ucx.cli import list as list_command

_COMMANDS = {
    "inspect": inspect,
    "verify": verify,
    "list": list_command,
    "export": export,
    "accept": accept,
    "bench": bench,
    "plan": plan,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="paddle-ucx", epilog=STATUSES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        module.add_arguments(command)
    run.add_arguments(
        commands.add_parser("run", help=run.__doc__, description=run.__doc__, allow_abbrev=False)
    )
    given = sys.argv[1:] if argv is None else [*argv]
    if given[:1] == ["run"]:
        options, command_line = run.split(given[1:])
        arguments = parser.parse_args(["run", *options])
        return guarded(parser.prog, lambda: run.run(arguments, command_line), as_json=False)
    arguments = parser.parse_args(given)
    return guarded(parser.prog, lambda: _COMMANDS[arguments.command].run(arguments), arguments.json)
