"""Calling `compare`, or one side of it."""

import json
import os
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from legacy_migration.cli import main
from legacy_migration.compare import processes
from legacy_migration.compare.recorder.settings import OLD, Settings
from tests.processes import ROOT

OLD_PYTHON = os.environ.get("OLD_PYTHON", str(ROOT / ".venv" / "paddle2" / "bin" / "python"))
JOBS = Path(__file__).with_name("jobs")
COMMAND = ["compare", "--old-python", OLD_PYTHON, "--timeout", "200"]


def compare_text(*arguments, status):
    with redirect_stdout(StringIO()) as output:
        assert main([*COMMAND, *map(str, arguments)]) == status, output.getvalue()
    return output.getvalue()


def compare(*arguments, status):
    return json.loads(compare_text("--format", "json", *arguments, status=status))


def settings_for(folder, **changes):
    defaults = {
        "side": OLD,
        "folder": str(folder),
        "temporary": str(folder),
        "script": "job.py",
        "arguments": [],
        "ranks": 1,
        "spare_port": 0,
        "steps": 100,
        "most_steps": None,
        "stand_ins": False,
        "keep_dropout": False,
        "keep_trained_weights": False,
        "writable": [],
    }
    return Settings(**defaults | changes)


def run_one_side(folder, script, *arguments, python=sys.executable, **changes):
    """Returns the job's output."""
    folder.mkdir()
    settings = settings_for(folder, script=str(script), arguments=list(map(str, arguments)), **changes)
    os.mkdir(settings.weights_folder)
    if settings.side != OLD:
        (folder / OLD).mkdir()
        Path(settings.record_path(0, OLD)).touch()
    processes.run(processes.Command(python, Path.cwd(), os.environ, []), settings, 200)
    return Path(settings.path("output.log")).read_text()


def contents(folder):
    return {
        path.relative_to(folder): (
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }
