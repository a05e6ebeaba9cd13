"""The command-line options of `check`, `fix` and `rules`. It imports no parser, since `run` needs none."""

import argparse
from pathlib import Path

FORMATS = "text", "json", "sarif"


def add_options(
    check: argparse.ArgumentParser, fix: argparse.ArgumentParser, rules: argparse.ArgumentParser
) -> None:
    for command in check, fix:
        option = command.add_argument
        option(
            "paths", nargs="*", type=Path, default=[Path()], help="files and folders (default: this folder)"
        )
        option("--format", choices=FORMATS, help="(default: text)")
        option("--statistics", action="store_true", help="only the number of findings of each rule")
        option("--select", action="append", default=[], metavar="RULE,...", help="only these rules")
        option("--ignore", action="append", default=[], metavar="RULE,...", help="not these rules")
        option("--exclude", action="append", default=[], metavar="PATTERN", help="as in .gitignore")
        option(
            "--extend-exclude",
            action="append",
            default=[],
            metavar="PATTERN",
            help="and those of pyproject.toml",
        )
        option("--no-gitignore", action="store_true", help="also take what git ignores")
        option("--known-only", action="store_true", help="skip named files of other kinds, as in folders")
        option = command.add_mutually_exclusive_group().add_argument
        option("--config", type=Path, metavar="FILE", help="this pyproject.toml, not each file's nearest")
        option("--isolated", action="store_true", help="no settings from any pyproject.toml")
    fix.add_argument("--diff", action="store_true", help="print the changes, and write nothing")
    fix.add_argument(
        "--show-values", action="store_true", help="with --diff: also the lines that may hold secrets"
    )
    rules.add_argument("ids", nargs="*", metavar="RULE")
    rules.add_argument("--markdown", action="store_true", help="explain all, as one page")
