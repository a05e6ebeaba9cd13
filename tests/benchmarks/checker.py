"""The speed of `legacy-migration check` on PaddleNLP 2.8.1 and on old releases, beside another commit's."""

import argparse
import compileall
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from paddle_ucx._util.console import print_table
from tests.benchmarks.checker_releases import RELEASES, findings_in, unpack

ROOT, PACKAGES = Path(__file__).parents[2], ("legacy_migration", "paddle_ucx")
PARSE = "import ast, pathlib\nfor path in pathlib.Path().rglob('*.py'): ast.parse(path.read_bytes())"
CHECK = ["-m", "legacy_migration", "check", "--format", "json"]


def checker_in(folder, commit):
    """A compiled copy of the packages, from a commit or else from the working tree."""
    folder.mkdir()
    if commit:
        archive = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for package in () if commit else PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(folder, quiet=1)
    return folder


def timed(arguments, checker, tree, cores):
    """The whole process from its start: its seconds, its seconds of CPU time and its findings."""
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(checker)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    took, used = time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return took, used, len(findings_in(done.stdout)) if arguments is CHECK else 0


def measure(tree, checkers, repeats):
    """The runs take turns, so that a slow minute of the machine's slows all alike."""
    cores = os.sched_getaffinity(0)
    runs = {"ast.parse alone": (["-c", PARSE], "", cores)}
    for label, allowed in ("", cores), (", one core", [min(cores)]):
        runs |= {name + label: (CHECK, checker, allowed) for name, checker in checkers.items()}
    results = {name: [] for name in runs}
    for _ in range(repeats):
        for name, (arguments, checker, allowed) in runs.items():
            results[name].append(timed(arguments, checker, tree, allowed))
    lines = sum(path.read_bytes().count(b"\n") for path in tree.rglob("*.py"))
    for name, values in results.items():
        took, used, findings = map(median, zip(*values, strict=True))
        yield (
            tree.name,
            f"{lines:,}",
            name,
            f"{took:.2f} s",
            f"{used:.2f} s",
            f"{lines / took:,.0f}",
            f"{findings:.0f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--beside", metavar="COMMIT", help="also time the checker of this commit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkers = {"check": checker_in(folder / "new", None)}
        if arguments.beside:
            checkers[f"check at {arguments.beside}"] = checker_in(folder / "old", arguments.beside)
        trees = [unpack("paddlenlp==2.8.1", folder / "PaddleNLP 2.8.1"), folder / "old releases"]
        for release in RELEASES:
            unpack(release, trees[1] / release)
        rows = [row for tree in trees for row in measure(tree, checkers, arguments.repeats)]
    print_table([("", "lines", "", "time", "CPU time", "lines a second", "findings"), *rows])
