"""The `legacy-migration` command."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from legacy_migration import install
from paddle_ucx import __version__
from paddle_ucx._util.console import FAILED, FINE, STATUSES, guarded, print_line
from paddle_ucx._util.importing import after_import

_PROGRAM = "legacy-migration"
_COMMANDS = {
    "check": "Find what breaks or silently changes on Paddle 3. Nothing is imported or run.",
    "fix": "Repair what is safe to repair, and report the rest.",
    "rules": "List the rules, or explain some.",
    "run": "Run a script written for Paddle 2.6's auto parallel, unchanged.",
}


def main(argv: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if argv is None else argv)
    # Argparse would take some of the script's arguments, such as "--".
    arguments = _parser().parse_args(given[:2] if given[:1] == ["run"] else given)
    if arguments.command == "run":
        return _run(arguments.script, given[2:])
    from legacy_migration.checker import commands  # a job has no use for the parsers

    as_json = getattr(arguments, "format", None) == "json"
    return guarded(_PROGRAM, lambda: getattr(commands, arguments.command)(arguments), as_json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, epilog=STATUSES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check, fix, rules, run = (
        commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()
    )
    for command in check, fix:
        option = command.add_argument
        option(
            "paths", nargs="*", type=Path, default=[Path()], help="files and folders (default: this folder)"
        )
        option("--format", choices=("text", "json", "sarif"), default="text")
        option("--select", action="append", default=[], metavar="RULE,...", help="only these rules")
        option("--ignore", action="append", default=[], metavar="RULE,...", help="not these rules")
        option("--exclude", action="append", default=[], metavar="PATTERN", help="as in .gitignore")
        option("--no-gitignore", action="store_true", help="also take what git ignores")
        option("--known-only", action="store_true", help="skip named files of other kinds, as in folders")
    fix.add_argument("--diff", action="store_true", help="print the changes, and write nothing")
    fix.add_argument(
        "--show-values", action="store_true", help="with --diff: also the lines that may hold secrets"
    )
    rules.add_argument("ids", nargs="*", metavar="RULE")
    rules.add_argument("--markdown", action="store_true", help="explain all, as one page")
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
