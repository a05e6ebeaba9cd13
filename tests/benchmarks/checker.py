"""`legacy-migration check` on PaddleNLP 2.8.1 and on ten copies of it, against only parsing its Python."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from statistics import median

from paddle_ucx._util.console import print_table

RELEASE, COPIES = "paddlenlp==2.8.1", 10
PARSE = "import ast, pathlib\nfor path in pathlib.Path().rglob('*.py'): ast.parse(path.read_bytes())"
CHECK = ["-m", "legacy_migration", "check", "--format", "json"]


def timed(arguments, folder, cores):
    """The whole process, from its start."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    return time.perf_counter() - started, len(json.loads(done.stdout)["findings"]) if done.stdout else 0


def measure(folder, repeats):
    cores = os.sched_getaffinity(0)
    runs = {"ast.parse alone": (["-c", PARSE], cores), "check": (CHECK, cores)}
    runs["check on one core"] = CHECK, [min(cores)]
    results = {name: [] for name in runs}
    for _ in range(repeats):
        for name, (arguments, allowed) in runs.items():
            results[name].append(timed(arguments, folder, allowed))
    lines = sum(path.read_bytes().count(b"\n") for path in folder.rglob("*.py"))
    seconds = {name: median(took for took, _ in values) for name, values in results.items()}
    for name, took in seconds.items():
        ratio, findings = seconds["ast.parse alone"] / took, results[name][0][1]
        yield f"{lines:,}", name, f"{took:.2f} s", f"{lines / took:,.0f}", f"{ratio:.2f}x", str(findings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name) / "tree"
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", name, RELEASE], check=True
        )
        with zipfile.ZipFile(next(Path(name).glob("*.whl"))) as wheel:
            wheel.extractall(tree / "0")
        rows = list(measure(tree, repeats))
        for copy in range(1, COPIES):
            shutil.copytree(tree / "0", tree / str(copy))
        rows += measure(tree, max(1, repeats // 2))
    print_table([("lines", "", "time", "lines a second", "speed", "findings"), *rows])
