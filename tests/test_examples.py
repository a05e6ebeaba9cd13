import re

import pytest

from tests.processes import ROOT, launch, python

EXAMPLES = ROOT / "docs" / "examples"
RUN_BY_DEMO = set(re.findall(r'HERE / "(\w+)\.py"', (EXAMPLES / "demo.py").read_text()))
TESTED_BELOW = {"demo", "pipeline"}


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - RUN_BY_DEMO - TESTED_BELOW)
)
def test_every_other_example_checks_itself(name):
    assert "bit-equal" in python(EXAMPLES / f"{name}.py").stdout


def test_the_demo_tells_its_story_in_six_lines(tmp_path):
    done = python(EXAMPLES / "demo.py", env={"TMPDIR": str(tmp_path)})
    lines = done.stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["Load", "Train", "Preempt", "Resume", "Check", "Fix"]
    assert lines[3].endswith("bit-equal")
    assert lines[5].endswith("loss 6.086 -> 0.133")
    assert done.stderr == ""


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d: loss (\S+)", output)]


@pytest.fixture(scope="module")
def losses_on_one_rank():
    return losses(python(EXAMPLES / "pipeline.py").stdout)


def test_the_pipeline_learns(losses_on_one_rank):
    assert losses_on_one_rank[4] < losses_on_one_rank[0]


@pytest.mark.slow
def test_the_pipeline_learns_the_same_on_two_ranks(tmp_path, losses_on_one_rank):
    launch(EXAMPLES / "pipeline.py", logs=tmp_path, launcher=True)
    for rank in 0, 1:
        log = (tmp_path / f"workerlog.{rank}").read_text()
        assert losses(log) == pytest.approx(losses_on_one_rank, abs=1e-5)
