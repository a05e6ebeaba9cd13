"""The `legacy-migration` command."""

import argparse
import gc
import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from legacy_migration import install
from legacy_migration.checker.options import add_options
from legacy_migration.compare import options as compare_options
from paddle_ucx import __version__
from paddle_ucx._util.console import FAILED, FINE, STATUSES, guarded, print_line
from paddle_ucx._util.importing import after_import

_PROGRAM = "legacy-migration"
_COMMANDS = {
    "check": "Find what breaks or silently changes on Paddle 3. Nothing is imported or run.",
    "fix": "Repair what is safe to repair, and report the rest.",
    "rules": "List the rules, or explain some.",
    "run": "Run a script written for Paddle 2.6's auto parallel, unchanged.",
    "compare": "Run a job on the old Paddle and on this one, and report the first step that differs.",
}


def main(argv: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if argv is None else argv)
    # Argparse would take some of the script's arguments, such as "--".
    arguments = _parser().parse_args(given[:2] if given[:1] == ["run"] else given)
    if arguments.command == "run":
        return _run(arguments.script, given[2:])
    as_json = getattr(arguments, "format", None) == "json"
    if arguments.command == "compare":
        from legacy_migration.compare.command import compare

        return guarded(_PROGRAM, lambda: compare(arguments), as_json)
    with ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(200_000)  # imports, paths and syntax trees would start the collector all the time
        from legacy_migration.checker import commands  # a job has no use for the parsers

        return guarded(_PROGRAM, lambda: getattr(commands, arguments.command)(arguments), as_json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, epilog=STATUSES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check, fix, rules, run, compare = (
        # Argparse would complain about a job's own option that begins like two of ours.
        commands.add_parser(name, help=text, description=text, allow_abbrev=name != "compare")
        for name, text in _COMMANDS.items()
    )
    compare_options.add_options(compare)
    add_options(check, fix, rules)
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    return parser


def _run(script: str, arguments: list[str]) -> int:
    if not os.path.isfile(script):
        print_line(f"{_PROGRAM}: {script!r} is not a file. Name the job's Python script.", sys.stderr)
        return FAILED
    # Not at once: Paddle reads its flags on import, and scripts set them just before.
    after_import("paddle", install)
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
    return FINE
