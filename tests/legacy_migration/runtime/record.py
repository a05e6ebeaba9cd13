"""Records the old jobs on Paddle 2.6.2, whose Python must run this: `make record-legacy`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import paddle

from tests.processes import ROOT, free_port, launch, python

JOBS, DATA = Path(__file__).with_name("running.py"), ROOT / "tests" / "data" / "legacy"


def record(name, ranks, folder):
    """In a new process, since 2.6.2's Engine leaves much behind."""
    arguments = JOBS, folder, DATA / "checkpoints", name
    if ranks == 1:
        python(*arguments)
    else:
        launch(
            *arguments, logs=folder / "logs", ranks=ranks, env={"GLOO_ADDRESS": f"127.0.0.1:{free_port()}"}
        )
    seen = [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in range(ranks)]
    (DATA / "recorded" / f"{name}.json").write_text(json.dumps(seen) + "\n")
    for saved in folder.glob("*/step_dist0.pdparams"):
        unread = shutil.ignore_patterns("*.pdmodel", "*.csv")
        shutil.copytree(
            saved.parent, DATA / "checkpoints" / saved.parent.name, ignore=unread, dirs_exist_ok=True
        )


def record_llama(folder):
    def losses(ranks):
        program = ROOT / ".venv" / "paddle2-paddlenlp2" / "bin" / "python"
        address = {"GLOO_ADDRESS": f"127.0.0.1:{free_port()}"}
        launch(
            program,
            JOBS.with_name("paddlenlp_llama.py"),
            folder,
            "data",
            logs=folder,
            ranks=ranks,
            env=address,
        )
        return [json.loads((folder / f"data.{rank}.json").read_text()) for rank in range(ranks)]

    (DATA / "llama.json").write_text(json.dumps({"one_rank": losses(1)[0], "replicas": losses(2)}) + "\n")


if __name__ == "__main__":
    assert paddle.__version__ == "2.6.2"
    (DATA / "recorded").mkdir(parents=True, exist_ok=True)
    for name, ranks in json.loads(python(JOBS).stdout).items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            print(name, flush=True)
            with tempfile.TemporaryDirectory() as folder:
                record(name, ranks, Path(folder))
    if "llama" in sys.argv[1:] or not sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            record_llama(Path(folder))
