import re

import pytest

from tests.processes import ROOT, launch, python

EXAMPLE = ROOT / "docs" / "examples" / "pipeline.py"


def losses(output):
    return [float(one) for one in re.findall(r"step \d: loss (\S+)", output)]


def test_the_example_learns_the_same_on_one_rank_and_on_two(tmp_path):
    alone = losses(python(EXAMPLE).stdout)
    assert alone[4] < alone[0]
    launch(EXAMPLE, logs=tmp_path)
    for rank in 0, 1:
        assert losses((tmp_path / f"workerlog.{rank}").read_text()) == pytest.approx(alone, abs=1e-5)
