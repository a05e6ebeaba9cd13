"""Compares Paddle 2.6.2 with 3.3.1, and writes the checker's tables. `make api-tables` runs it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.legacy_migration.api import calls, names

ROOT = Path(__file__).parents[3]
OLD_PYTHON, NEW_PYTHON = ROOT / ".venv/paddle2/bin/python", Path(sys.executable)
TABLES = ROOT / "legacy_migration/api_changes"


def run_on(python, module, *inputs):
    """The JSON that a module writes. It has no network, and a folder of its own for what imports leave."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.json") for number in range(len(inputs) + 1)]
        for file, content in zip(files, inputs, strict=False):
            file.write_text(json.dumps(content))
        command = ["unshare", "--map-root-user", "--net", python, "-m", f"{__package__}.{module}", *files]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
        environment = inherited | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=3600)
        if done.returncode:
            raise RuntimeError(f"{module} failed under {python}:\n{done.stderr.decode()[-3000:]}")
        return json.loads(files[-1].read_text())


def judge_calls(candidates):
    old = run_on(OLD_PYTHON, "call_runs", candidates)
    repeated = {path: found | {"refused": old[path]["refused"]} for path, found in candidates.items()}
    new = run_on(NEW_PYTHON, "call_runs", repeated)
    return {path: calls.verdict(found, old[path], new[path]) for path, found in candidates.items()}


def judge_static_programs(comparison):
    """For each function, what its probes gave, by their conditions."""
    old, new = (run_on(python, "static_probes") for python in (OLD_PYTHON, NEW_PYTHON))
    table = {}
    for name, before in old.items():
        if not before or "error" in before:
            raise RuntimeError(f"The probe {name} must work on the old version, but gives {before}")
        after = new[name] or {"error": "a crash"}
        result = "raises" if "error" in after else "same" if calls.same(before, after) else "differs"
        path, _, condition = name.partition(": ")
        table.setdefault(comparison.function_at(path), {})[condition] = result
    return table


def tables():
    old, new = (run_on(python, "snapshot") for python in (OLD_PYTHON, NEW_PYTHON))
    if lazy := (set(old["loaded"]) & new["namespaces"].keys()) - set(new["loaded"]):
        raise RuntimeError(f"`import paddle` no longer loads {lazy}, and the tables cannot say so")
    comparison = names.Comparison(old, new)
    found = {path: calls.candidate(before, after) for path, before, after in comparison.functions()}
    changes = judge_calls({path: candidate for path, candidate in found.items() if candidate})
    static = judge_static_programs(comparison)
    watched = {path for path, entry in changes.items() if "parameters" in entry}
    watched |= {path for path, results in static.items() if set(results.values()) != {"same"}}
    return {
        "names": comparison.table(watched),
        "calls": changes,
        "static": static,
        "base": names.base_table(new),
        "flags": {"removed": names.removed_flags(old, new), "versions": [old["version"], new["version"]]},
    }


def as_text(table):
    """One entry a line, so that a diff shows what has changed."""
    lines = (
        f"{json.dumps(key)}:{json.dumps(value, sort_keys=True, separators=(',', ':'))}"
        for key, value in sorted(table.items())
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a table would change"
    )
    check = parser.parse_args().check
    texts = {TABLES / f"{name}.json": as_text(table) for name, table in tables().items()}
    changed = [path for path, text in texts.items() if not path.exists() or path.read_text() != text]
    for path in changed:
        print(path.relative_to(ROOT), "would change" if check else "is written")
        if not check:
            path.write_text(texts[path])
    sys.exit(check and bool(changed))
