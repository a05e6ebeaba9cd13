"""The arguments of `compare`, bad input, and the end of its processes."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from legacy_migration.cli import main
from tests.legacy_migration.compare.comparing import COMMAND, JOBS, compare
from tests.processes import running

ARGUMENTS = ["--", "-h", "--old", "--steps", "1", "--format=text", "a b", "$HOME", "", "\udcff"]
JOB = """\
import json, sys
import paddle
print(json.dumps([__name__, *sys.argv[1:]]))
(paddle.to_tensor(1.0, stop_gradient=False) * {}).backward()
"""


def test_the_job_gets_its_arguments_untouched_and_the_tolerance_applies():
    Path("old.py").write_text(JOB.format(1))
    Path("new.py").write_text(JOB.format(1.001))
    report = compare("--old-script", "old.py", "--rtol", 0.01, "new.py", *ARGUMENTS, status=0)
    assert report["largest_relative_difference"] == pytest.approx(0.001, rel=0.01)
    for run in report["runs"].values():
        assert json.dumps(["__main__", *ARGUMENTS]) in Path(run["ranks"][0]["log"]).read_text()


def test_a_job_without_steps_is_not_equal():
    Path("job.py").write_text("print('nothing to do')")
    report = compare("job.py", status=2)
    assert report["problems"][0].startswith("No step was seen in the old run.")
    assert list(report["runs"]) == ["old"]


def test_a_run_that_hangs_is_stopped():
    Path("job.py").write_text("import time; time.sleep(600)")
    assert "was stopped after 1 s" in compare("--timeout", 1, "job.py", status=2)["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--old-python", "absent/python", "job.py"], "there is no such program"),
        (["--old-python", ".", "job.py"], "there is no such program"),
        (["--old-python", "./bare", "job.py"], "cannot import Paddle .*No module named 'paddle'"),
        (["--old-python", "./no-program", "job.py"], "it does not start"),
        (["--old-python", sys.executable, "job.py"], "it has Paddle 3"),
        ([], "no script is given"),
        (["absent.py"], "it is not a file"),
        (["--old-script", "absent.py", "job.py"], "it is not a file"),
        (["--old-folder", "absent", "job.py"], "it is not a folder"),
        (["--output", ".", "job.py"], "it is not an empty folder"),
    ],
)
def test_bad_input_is_explained(arguments, cause):
    Path("job.py").touch()
    Path("bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    Path("no-program").write_text("text")
    for name in "bare", "no-program":
        os.chmod(name, 0o755)
    assert re.search(cause, compare(*arguments, status=2)["error"]["cause"])


@pytest.mark.parametrize("option", ["--rtol=nan", "--atol=-1", "--rtol=inf", "--steps=0", "--devices=gpu"])
def test_bad_numbers_are_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*COMMAND, option, "job.py"])
    assert "is not a" in capsys.readouterr().err


def wait_for(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def living_in(groups):
    living = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = path.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        living += [path] * (group in groups and state != "Z")
    return living


@pytest.mark.parametrize(
    ("ranks", "number", "status"),
    [
        (1, signal.SIGINT, 130),
        pytest.param(2, signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(2, signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_no_rank_or_worker_outlives_the_command(tmp_path, ranks, number, status):
    def hanging_groups():
        logs = (tmp_path / "kept" / "old").glob("launch/workerlog.*" if ranks > 1 else "output.log")
        groups = [group for log in logs for group in re.findall(r"hanging in (\d+)\n", log.read_text())]
        return len(groups) == ranks and groups

    options = ["--output", tmp_path / "kept", *["--nproc-per-node", ranks] * (ranks > 1)]
    command = [sys.executable, "-m", "legacy_migration", *COMMAND, *options, JOBS / "dynamic_job.py"]

    def take_interrupts():  # a shell's background job ignores them
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with running([*command, "hang", "workers"], tmp_path / "log", {}, preexec_fn=take_interrupts) as process:
        groups = wait_for(hanging_groups)
        assert len(living_in(groups)) >= 2 * ranks
        process.send_signal(number)
        assert process.wait(60) == status
    wait_for(lambda: not living_in(groups))
