"""What `check` finds in old releases, against an oracle that resolves each name on Paddle 2.6.2 and 3.3.1."""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from legacy_migration import cli
from legacy_migration.checker import check
from paddle_ucx._util.console import print_table
from tests.benchmarks import checker_oracle
from tests.benchmarks.checker_releases import RELEASES, findings_in, unpack

OLD_PYTHON = Path(__file__).parents[2] / ".venv/paddle2/bin/python"
NAME_RULES = {"removed-name", "fluid", "fleet-executor", "execution-strategy", "use-new-executor"}


def oracle(python, tree):
    """It has no network, since it imports whatever the releases name in Paddle."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "unshare",
            "--map-root-user",
            "--net",
            python,
            "-I",
            checker_oracle.__file__,
            tree,
            "result",
        ]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return json.loads(Path(folder, "result").read_text())


def run(command, tree):
    os.chdir(tree)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        cli.main([command, "--format", "json"])
        output.flush()
        return findings_in(output.buffer.getvalue())


def line_of(use):
    path, line, _ = use.split(":", 2)
    return path, int(line)


def compare(findings, old, new):
    """The broken names, those of them that are missed, the findings about names, and the false ones."""
    failing = {use for use, state in new.items() if state == "fails"}
    broken = {use for use in failing if old.get(use) == "works"}
    fluid = {use for use in failing if "paddle.fluid" in use}
    reported = Counter((item["path"], item["line"]) for item in findings if item["rule"] in NAME_RULES)
    # A line needs as many findings as it has broken names, and no more than it has names that fail.
    needed, allowed = (Counter(line_of(use) for use in _by_place(uses)) for uses in (broken, failing))
    fluid_lines = Counter(map(line_of, _by_place(fluid)))
    return {
        "broken": needed,
        "missed": needed - reported,
        "fluid": fluid_lines,
        "fluid missed": fluid_lines - reported,
        "findings": reported,
        "false": reported - allowed,
    }


def _by_place(uses):
    """A variable with two values gives one place two paths."""
    return {use.rpartition(":")[0] for use in uses}


def contents(tree):
    return {path: path.read_bytes() for path in tree.rglob("*") if path.is_file()}


def fix_twice(tree):
    """How many files changed, how many of them do not compile, and how many a second run changes."""
    before = contents(tree)
    run("fix", tree)
    once, invalid = contents(tree), 0
    for path in (changed := [path for path in once if once[path] != before[path]]):
        try:
            compile(once[path], path, "exec") if path.suffix == ".py" else None
        except SyntaxError:
            invalid += 1
    run("fix", tree)
    return len(changed), invalid, sum(once[path] != content for path, content in contents(tree).items())


def measure(release, tree, verbose):
    findings, new = run("check", tree), oracle(sys.executable, tree)
    with mock.patch.object(check, "matches_prefilter", return_value=True):
        is_same = run("check", tree) == findings
    counts = compare(findings, oracle(OLD_PYTHON, tree), new)
    fixed = fix_twice(tree)
    # What `fix` wrote in place of a reported name must work, or be reported again.
    known = {use.rpartition(":")[2] for use, state in new.items() if state == "fails"}
    failing = [use for use, state in oracle(sys.executable, tree).items() if state == "fails"]
    left = {(item["path"], item["line"]) for item in run("check", tree)}
    hidden = [use for use in failing if use.rpartition(":")[2] not in known and line_of(use) not in left]
    for kind in ("missed", "fluid missed", "false") if verbose else ():
        for path, line in counts[kind]:
            print(f"{release}: {kind}: {path}:{line}")
    if verbose:
        print(release, dict(Counter(f"{item['rule']} {item['severity']}" for item in findings)), hidden)
    return [*(lines.total() for lines in counts.values()), *fixed, len(hidden), int(not is_same)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES, metavar="NAME==VERSION")
    parser.add_argument("--verbose", action="store_true", help="list each miss and each false alarm")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for release in arguments.releases:
        with tempfile.TemporaryDirectory() as folder:
            rows[release] = measure(release, unpack(release, Path(folder)), arguments.verbose)
            os.chdir(OLD_PYTHON.parent)
    rows["all"] = total = [sum(column) for column in zip(*rows.values(), strict=True)]
    header = (
        "",
        "broken",
        "missed",
        "fluid",
        "missed",
        "findings",
        "false",
        "files fixed",
        "invalid",
        "fixed again",
    )
    header += "errors hidden", "prefilter differs"
    print_table([header, *((release, *map(str, row)) for release, row in rows.items())])
    print(
        f"Found: {1 - total[1] / total[0]:.1%} of the broken names. False alarms: {total[5] / total[4]:.1%}."
    )
