"""`save` and `resume` under launch."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests import plugin_device
from tests.processes import ROOT, launch
from tests.samples import assert_same, reference
from tests.training import ranks_job
from tests.training.jobs import adamw

HERE = ROOT / "tests" / "training"


def resume_on_two_ranks(layout, tmp_path, **options):
    launch(HERE / "ranks_job.py", layout, tmp_path / "checkpoint-3", logs=tmp_path, **options)
    assert all("resumed exactly" in (tmp_path / f"workerlog.{rank}").read_text() for rank in (0, 1))
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-3"
    assert main(["verify", str(tmp_path / "checkpoint-3")]) == 0
    return tmp_path / "checkpoint-3", [dict(np.load(tmp_path / f"weights{rank}.npz")) for rank in (0, 1)]


def shards(folder):
    return sorted(path.stem for path in folder.glob("*.safetensors"))


def assert_resumes_whole_here(folder, model, weights):
    optimizer = adamw(model)
    with pytest.raises(ucx.CheckpointError, match="different values of extra"):
        ucx.resume(folder, model, optimizer)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        assert ucx.resume(folder, model, optimizer, allow=["per_rank_extra"]) == {"rank": 0}
    assert_same(model.state_dict(), weights)
    assert len(reference(folder, "optimizer")) == 4 * sum(one.trainable for one in model.parameters())
    ucx.save(folder.with_name("again"), model, optimizer)
    assert_same(reference(folder.with_name("again"), "optimizer"), reference(folder, "optimizer"))


def test_replicas_are_written_once_but_for_what_differs(tmp_path, caplog):
    folder, weights = resume_on_two_ranks("data", tmp_path)
    assert shards(folder) == ["model-00001-of-00001", "model.rank00001", "optimizer-00001-of-00001"]
    assert sorted(ucx.load(folder / "model.rank00001.safetensors")) == ["1._mean", "1._variance"]
    assert_resumes_whole_here(folder, ranks_job.network("data"), weights[0])
    assert "different values of '1._mean', '1._variance'" in caplog.text


def test_sharding_ranks_each_write_their_part_of_the_optimizer(tmp_path):
    folder, weights = resume_on_two_ranks("sharding", tmp_path)
    assert shards(folder) == ["model-00001-of-00001", "optimizer-00001-of-00002", "optimizer-00002-of-00002"]
    assert_resumes_whole_here(folder, ranks_job.network("sharding"), weights[0])


def test_pipeline_stages_each_write_their_own(tmp_path):
    folder, weights = resume_on_two_ranks("pipeline", tmp_path)
    assert shards(folder)[:2] == ["model-00001-of-00002", "model-00002-of-00002"]
    whole = nn.Sequential(*(layer.build_layer() for layer in ranks_job.stack()))
    assert_resumes_whole_here(folder, whole, weights[0] | weights[1])


def test_tensor_parallel_shares_are_never_taken_for_whole_tensors(tmp_path):
    folder, weights = resume_on_two_ranks("tensor", tmp_path)
    with pytest.raises(ucx.CheckpointError, match="on model 2, and they cannot be converted for one rank"):
        ucx.resume(folder, {key: paddle.to_tensor(share) for key, share in weights[0].items()})
    with pytest.raises(ucx.CheckpointError, match="each rank saved its own share"):
        ucx.load(folder)


def test_flat_stretches_of_optimizer_state_resume_only_at_their_layout(tmp_path):
    folder, weights = resume_on_two_ranks("split_param", tmp_path)
    model = ranks_job.network("split_param")
    with pytest.raises(ucx.CheckpointError, match="its own share of the optimizer tensors, on sharding 2"):
        ucx.resume(folder, model, adamw(model))
    assert_same(ucx.load(folder), weights[1])


@pytest.mark.parametrize("layout", ["pipeline", "os_g", "p_g_os"])
def test_on_the_emulated_mlu(tmp_path, plugin_env, layout):
    resume_on_two_ranks(layout, tmp_path, devices="0,1", env=plugin_env | plugin_device.COLLECTIVES)


def test_a_failure_on_one_rank_raises_on_both(tmp_path):
    launch(HERE / "failing_ranks.py", tmp_path / "output", logs=tmp_path)
    assert all("every failure was raised" in (tmp_path / f"workerlog.{rank}").read_text() for rank in (0, 1))
