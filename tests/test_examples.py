import re

import pytest

from tests.processes import ROOT, launch, python

EXAMPLES = ROOT / "docs" / "examples"


def test_each_example_has_a_test():
    run_by_the_demo = {"old_job", "train"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {
        "demo",
        "load",
        "pipeline",
        "resume",
        *run_by_the_demo,
    }


@pytest.mark.parametrize("name", ["load", "resume"])
def test_an_example_that_checks_itself(name):
    assert "bit-equal" in python(EXAMPLES / f"{name}.py").stdout


def test_the_demo_tells_its_story_in_six_lines():
    done = python(EXAMPLES / "demo.py")
    lines = done.stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["Load", "Train", "Kill", "Resume", "Check", "Fix"]
    assert lines[3].endswith("bit-equal")
    assert lines[5].endswith("loss 6.086 -> 0.133")
    assert done.stderr == ""


def losses(output):
    return [float(one) for one in re.findall(r"step \d: loss (\S+)", output)]


def test_the_pipeline_learns_the_same_on_one_rank_and_on_two(tmp_path):
    alone = losses(python(EXAMPLES / "pipeline.py").stdout)
    assert alone[4] < alone[0]
    launch(EXAMPLES / "pipeline.py", logs=tmp_path)
    for rank in 0, 1:
        assert losses((tmp_path / f"workerlog.{rank}").read_text()) == pytest.approx(alone, abs=1e-5)
