"""Old jobs on today's Paddle, against what they gave on 2.6.2."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, launch, python

DATA, HERE = ROOT / "tests" / "data" / "legacy", Path(__file__).parent
COMMAND = Path(sys.executable).with_name("legacy-migration")
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted((DATA / "recorded").glob("*.json"))}
SCRIPTS = [path.name.split(".")[0] for path in sorted((DATA / "jobs").glob("*.losses.json"))]


def assert_same(got, expected, where="", tolerance=1e-6):
    if isinstance(expected, float):
        assert got == pytest.approx(expected, abs=tolerance), where
    elif isinstance(expected, dict):
        assert list(got) == list(expected), where
        for key, one in expected.items():
            assert_same(got[key], one, f"{where}.{key}", tolerance)
    elif isinstance(expected, list):
        assert len(got) == len(expected), where
        for index, one in enumerate(expected):
            assert_same(got[index], one, f"{where}[{index}]", tolerance)
    else:
        assert got == expected, where


def printed_losses(output):
    return json.loads(re.findall(r"^\[[-\d].*\]$", output, re.MULTILINE)[-1])


def losses_of(name):
    return json.loads((DATA / "jobs" / f"{name}.losses.json").read_text())


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "dp2"])
def test_an_old_script_runs_unchanged(name):
    done = python("-m", "legacy_migration", "run", DATA / "jobs" / f"{name}_legacy.py")
    assert_same(printed_losses(done.stdout), losses_of(name))


def test_an_old_script_under_launch(tmp_path):
    workaround = r"# CPU-only workaround for 2 ranks.*?paddle.enable_static\(\)\n"
    text, found = re.subn(workaround, "", (DATA / "jobs" / "dp2_legacy.py").read_text(), flags=re.DOTALL)
    assert found == 1
    (tmp_path / "dp2.py").write_text(text)
    launch(COMMAND, "run", tmp_path / "dp2.py", logs=tmp_path)
    got = [printed_losses((tmp_path / f"workerlog.{rank}").read_text()) for rank in (0, 1)]
    assert_same(got, losses_of("dp2"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    alone, paired = ([name for name, one in RECORDED.items() if len(one) == ranks] for ranks in (1, 2))
    arguments = "run", HERE / "old_jobs.py", folder, DATA / "checkpoints"
    python("-m", "legacy_migration", *arguments, *alone)
    launch(COMMAND, *arguments, *paired, logs=folder / "logs")
    return folder


@pytest.mark.parametrize("name", RECORDED)
def test_a_job_sees_what_it_saw_on_two_six(results, name):
    for rank, expected in enumerate(RECORDED[name]):
        assert_same(json.loads((results / f"{name}.{rank}.json").read_text()), expected)


@pytest.mark.parametrize("stored", [None, "v1"])
def test_jobs_continue_from_our_files_as_from_those_of_two_six(results, tmp_path, stored):
    names = "continuing-fleet", "continuing_within_a_merged_step-fleet"
    python(
        "-m",
        "legacy_migration",
        "run",
        HERE / "old_jobs.py",
        tmp_path,
        DATA / stored if stored else results,
        *names,
    )
    for name in names:
        assert_same([json.loads((tmp_path / f"{name}.0.json").read_text())], RECORDED[name])
