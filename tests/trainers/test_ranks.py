import pytest

from tests.processes import ROOT, launch
from tests.trainers.runs import FORMERS


@pytest.mark.parametrize("layout", ["data", "sharding"] if FORMERS else ["data", "sharding", "tensor"])
def test_on_two_ranks(tmp_path, layout):
    launch(ROOT / "tests" / "trainers" / "ranks_job.py", layout, tmp_path / "output", logs=tmp_path)
    assert all("every case passed" in (tmp_path / f"workerlog.{rank}").read_text() for rank in (0, 1))
