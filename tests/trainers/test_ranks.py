import pytest

import paddle_ucx as ucx
from tests.processes import ROOT, launch
from tests.trainers.runs import FORMERS, Job, Restarting, build_model


@pytest.mark.parametrize("layout", ["data", "sharding"] if FORMERS else ["data", "sharding", "tensor"])
def test_on_two_ranks(tmp_path, layout):
    if layout == "data":
        Job({"max_steps": 4, "save_steps": 4}, kind=Restarting).ours(tmp_path / "output" / "alone")
    Job({"max_steps": 1}, model={"lora": True}).ours(tmp_path / "output" / "tuned")
    ucx.save(tmp_path / "output" / "tuned" / "base", build_model())
    launch(ROOT / "tests" / "trainers" / "ranks_job.py", layout, tmp_path / "output", logs=tmp_path)
    assert all("every case passed" in (tmp_path / f"workerlog.{rank}").read_text() for rank in (0, 1))
