"""What a save costs training, beside torch and the libraries. Run with `make bench-background`."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from tests import processes

LOOP = "tests.benchmarks.background_loop"
OURS = ["bare copy", "ucx.save", "ucx.save, background", "Checkpointer"]
TORCH = ["torch async_save", "torch, reused buffers", "torch, overlapped"]
TRAINERS = ["library", "library's async_save", "attached, background"]


def python_of(environment):
    return processes.ROOT / ".venv" / environment / "bin" / "python"


def in_loop(contender, step, saves, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        python = python_of("transformers" if contender in TORCH else "core")
        command = [python, "-W", "ignore", "-m", LOOP, contender, step, str(saves), folder]
        done = subprocess.run(
            command, env=processes.environment(), stdout=subprocess.PIPE, check=True, timeout=900
        )
    return json.loads(done.stdout.splitlines()[-1])


def in_trainer(library, contender, saves, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        arguments = "-m", "tests.benchmarks.background_trainer", contender, saves, folder
        processes.launch(
            python_of(library), *arguments, logs=folder, timeout=900, env={"OMP_NUM_THREADS": "1"}
        )
        return json.loads(Path(folder, "result.json").read_text())


def compare(title, measure, contenders, rounds):
    """The contenders take turns. Each gives a list for each column."""
    results = {contender: {} for contender in contenders}
    for _ in range(rounds):
        for contender, columns in results.items():
            for name, values in measure(contender).items():
                columns.setdefault(name, []).extend(values)
    print(f"\n{title}")
    for contender, columns in results.items():
        cells = [
            f"{name} {median(values):.4g} ({min(values):.3g} to {max(values):.3g})"
            for name, values in columns.items()
            if values
        ]
        print(f"{contender:24}{'; '.join(cells)}", flush=True)


def main():
    cases = ["waiting", "launching", "paddlenlp", "paddleformers", "agreeing"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--saves", type=int, default=4, help="that are counted in each round")
    parser.add_argument("--folder", help="where to write 10 GB; it must be on a disk")
    arguments = parser.parse_args()
    saves, folder, rounds = arguments.saves, arguments.folder, arguments.rounds
    for case in arguments.only:
        if case == "agreeing":
            with tempfile.TemporaryDirectory(dir=folder) as logs:
                processes.launch(python_of("core"), "-m", LOOP, case, logs, logs=logs)
                print("\n" + Path(logs, "workerlog.0").read_text().splitlines()[-1])
        elif case in ("waiting", "launching"):
            contenders = OURS + TORCH if case == "waiting" else OURS[-1:] + TORCH[-2:]
            title = f"1.41 GB in one process, with a step that is {case}"
            compare(title, lambda name, case=case: in_loop(name, case, saves, folder), contenders, rounds)
        else:
            title = f"{case}'s trainer, 1.4 GB on two ranks"
            compare(title, lambda name, case=case: in_trainer(case, name, saves, folder), TRAINERS, 1)


if __name__ == "__main__":
    main()
