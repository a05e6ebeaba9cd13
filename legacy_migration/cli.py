"""The `legacy-migration` command."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence

from legacy_migration import install
from legacy_migration.importing import after_import
from paddle_ucx import __version__

_FAILED = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="legacy-migration")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help=_run.__doc__, description=_run.__doc__)
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    given = list(sys.argv[1:] if argv is None else argv)
    # Argparse would take some of the script's arguments, such as "--".
    arguments = parser.parse_args(given[:2] if given[:1] == ["run"] else given)
    return _run(arguments.script, given[2:])


def _run(script: str, arguments: list[str]) -> int:
    """Run a script written for Paddle 2.6's auto parallel, unchanged."""
    if not os.path.isfile(script):
        print(f"legacy-migration: {script!r} is not a file. Name the job's Python script.", file=sys.stderr)
        return _FAILED
    # Not at once: Paddle reads its flags on import, and scripts set them just before.
    after_import("paddle", install)
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
    return 0
