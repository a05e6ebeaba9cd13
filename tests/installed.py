"""Install the last commit from a wheel and from its git URL, each in a clean environment, and use it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd, status=0, env=None):
    options = {"capture_output": True, "text": True, "timeout": 900, "env": ENVIRONMENT | (env or {})}
    done = subprocess.run(list(map(str, command)), cwd=cwd, **options)
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def use(requirement, paddle, folder):
    shutil.copytree(ROOT / "docs" / "examples", folder)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python, pip, ucx, migration = (
        folder / "env" / "bin" / name for name in ("python", "pip", "paddle-ucx", "legacy-migration")
    )
    run(pip, "install", requirement, cwd=folder)
    assert "DualPipeV" in run(ucx, "plan", "--ranks", "2", "--micro-batches", "4", cwd=folder)
    assert "3 errors" in run(migration, "check", cwd=folder, status=1)
    run(pip, "install", *paddle, cwd=folder)
    run(ucx, "doctor", cwd=folder)
    assert "loss" in run(migration, "run", "old_job.py", cwd=folder)
    for name in "demo", "load", "resume":
        assert "bit-equal" in run(python, f"{name}.py", cwd=folder)
    assert "step 5" in run(python, "pipeline.py", cwd=folder)


def use_hook(clone, folder):
    folder.mkdir()
    shutil.copy(ROOT / "docs" / "examples" / "old_job.py", folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    command = sys.executable, "-m", "pre_commit", "try-repo", clone, "legacy-migration", "--all-files"
    assert "3 errors" in run(
        *command, cwd=folder, status=1, env={"PRE_COMMIT_HOME": str(folder / ".git" / "home")}
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        run("git", "clone", ROOT, clone := top / "clone", cwd=top)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=top)
        wheel = next(top.glob("*.whl"))
        for way, requirement, paddle in (
            ("git", f"git+{clone.as_uri()}", ["paddlepaddle==3.3.1", "setuptools"]),
            ("wheel", wheel, [f"{wheel}[cpu]"]),
        ):
            use(requirement, paddle, top / way)
            print(f"From {way}: both commands and the examples work.", flush=True)
        use_hook(clone, top / "hook")
        print("The pre-commit hook installs itself and works.")
