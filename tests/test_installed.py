"""Install the last commit in each way, in a clean environment, and use it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd, status=0, env=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | (env or {})
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def clone(disk_path):
    run("git", "clone", ROOT, "clone", cwd=disk_path)
    return disk_path / "clone"


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_both_commands_and_the_examples_work(clone, disk_path, source):
    if source == "git":
        package, paddle = f"git+{clone.as_uri()}", ["paddlepaddle==3.3.1", "setuptools"]
    else:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=disk_path)
        [package] = disk_path.glob("*.whl")
        paddle = [f"{package}[cpu]"]
    folder = shutil.copytree(ROOT / "docs" / "examples", disk_path / "examples")
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python, pip, ucx, migration = (
        folder / "env" / "bin" / name for name in ("python", "pip", "paddle-ucx", "legacy-migration")
    )
    run(pip, "install", package, cwd=folder)
    assert "DualPipeV" in run(ucx, "plan", "--ranks", "2", "--micro-batches", "4", cwd=folder)
    assert "3 errors" in run(migration, "check", cwd=folder, status=1)
    run(pip, "install", *paddle, cwd=folder)
    run(ucx, "doctor", cwd=folder)
    assert "loss" in run(migration, "run", "old_job.py", cwd=folder)
    for name in "demo", "load", "resume":
        assert "bit-equal" in run(python, f"{name}.py", cwd=folder)
    assert "step 5" in run(python, "pipeline.py", cwd=folder)


def test_the_pre_commit_hook_installs_itself_and_works(clone, disk_path):
    folder = disk_path / "project"
    run("git", "init", folder, cwd=disk_path)
    shutil.copy(ROOT / "docs" / "examples" / "old_job.py", folder)
    run("git", "add", ".", cwd=folder)
    command = sys.executable, "-m", "pre_commit", "try-repo", clone, "legacy-migration", "--all-files"
    assert "3 errors" in run(*command, cwd=folder, status=1, env={"PRE_COMMIT_HOME": str(disk_path / "home")})
