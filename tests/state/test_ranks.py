"""`save` and `resume` on two ranks, in each parallel layout."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests.launching import runs_on
from tests.samples import assert_same, reference
from tests.state import layouts
from tests.state.jobs import adamw
from tests.state.layouts import DATA_PARALLEL, build, in_one_process, job, local_weights, train
from tests.state.saving import small_tensors_overlapped


def assert_resumes_exactly(layout, output):
    folder, rank = output / "checkpoint-3", paddle.distributed.get_rank()
    model, optimizer = build(layout, 1)
    train(model, optimizer, 3)
    np.savez(output / f"weights{rank}", **local_weights(model))
    ucx.save(folder, model, optimizer, {"rank": rank})
    with small_tensors_overlapped(), ucx.Checkpointer(output / "overlapped", model, optimizer) as checkpoints:
        checkpoints.save(3)
        expected = train(model, optimizer, 3)
        checkpoints.step(6)
        model.eval()
        assert checkpoints._last_step._kept  # for a SIGTERM during the evaluation
        model.train()
    for file in folder.glob("*.safetensors"):
        assert file.read_bytes() == (output / "overlapped" / folder.name / file.name).read_bytes()

    resumed, optimizer = build(layout, 50)
    assert ucx.resume(folder, resumed, optimizer) == {"rank": rank}
    assert train(resumed, optimizer, 3) == expected
    assert_same(local_weights(resumed), local_weights(model))
    assert ucx.latest(output) == folder
    assert main(["verify", str(folder)]) == 0
    return folder


def files(folder):
    return sorted(path.stem for path in folder.glob("*.safetensors"))


def saved_weights(folder, rank):
    return dict(np.load(folder.with_name(f"weights{rank}.npz")))


def resume_alone(folder, layout):
    if layout == "pipeline":
        model = nn.Sequential(*(layer.build_layer() for layer in layouts.stack()))
    else:
        model = layouts.network(layout)
    optimizer = adamw(model)
    with pytest.raises(ucx.CheckpointError, match="different values of extra"):
        ucx.resume(folder, model, optimizer)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        assert ucx.resume(folder, model, optimizer, allow=["per_rank_extra"]) == {"rank": 0}
    assert_same(model.state_dict(), saved_weights(folder, 1) | saved_weights(folder, 0))
    assert len(reference(folder, "optimizer")) == 4 * sum(weight.trainable for weight in model.parameters())
    ucx.save(folder.with_name("again"), model, optimizer)
    assert_same(reference(folder.with_name("again"), "optimizer"), reference(folder, "optimizer"))


@runs_on(DATA_PARALLEL)
def test_replicas_are_written_once_but_for_what_differs(tmp_path):
    folder = assert_resumes_exactly("data", tmp_path)
    assert files(folder) == ["model-00001-of-00001", "model.rank00001", "optimizer-00001-of-00001"]
    assert sorted(ucx.load(folder / "model.rank00001.safetensors")) == ["1._mean", "1._variance"]
    log = in_one_process(resume_alone, folder, "data")
    assert log is None or "different values of '1._mean', '1._variance'" in log


@runs_on(DATA_PARALLEL)
@pytest.mark.parametrize("forgetful", [0, 1])
def test_all_ranks_raise_if_one_leaves_out_the_optimizer(tmp_path, forgetful):
    model, optimizer = build("data", 1)
    train(model, optimizer, 1)
    with pytest.raises(ucx.CheckpointError, match="the parts to save"):
        ucx.save(tmp_path / "c", model, None if paddle.distributed.get_rank() == forgetful else optimizer)


@runs_on(job("sharding"))
def test_sharding_ranks_each_write_their_part_of_the_optimizer(tmp_path):
    folder = assert_resumes_exactly("sharding", tmp_path)
    assert files(folder) == ["model-00001-of-00001", "optimizer-00001-of-00002", "optimizer-00002-of-00002"]
    in_one_process(resume_alone, folder, "sharding")


@runs_on(job("pipeline"), slow=[job("pipeline", mlu=True)])
def test_pipeline_stages_each_write_their_layers(tmp_path):
    folder = assert_resumes_exactly("pipeline", tmp_path)
    assert files(folder)[:2] == ["model-00001-of-00002", "model-00002-of-00002"]
    in_one_process(resume_alone, folder, "pipeline")


@runs_on(job("pipeline"))
def test_a_stage_may_find_nothing_in_a_backbone(tmp_path):
    model, backbone = build("pipeline", 1)[0], {"0.weight": paddle.ones([4, 8])}
    ucx.save(tmp_path / "backbone", backbone)
    ucx.save(tmp_path / "prefixed", {f"backbone.{key}": tensor for key, tensor in backbone.items()})
    report = ucx.load_into(model, tmp_path / "backbone", strict=False)
    assert report.loaded_keys == ([] if paddle.distributed.get_rank() else ["0.weight"])
    with pytest.raises(ucx.CheckpointError, match="nothing would be loaded"):
        ucx.load_into(model, tmp_path / "prefixed", strict=False)


@runs_on(job("tensor"))
def test_tensor_parallel_ranks_resume_exactly(tmp_path):
    assert files(assert_resumes_exactly("tensor", tmp_path))[:2] == ["model.rank00000", "model.rank00001"]


@runs_on(job("split_param"))
def test_flat_optimizer_state_resumes_exactly(tmp_path):
    folder = assert_resumes_exactly("split_param", tmp_path)
    assert_same(ucx.load(folder), saved_weights(folder, 1))


@runs_on(slow=[job("split_param", ranks=4, replicas=2), job("split_param", ranks=4, replicas=2, mlu=True)])
def test_replicas_of_flat_state_average_their_gradients_in_the_first_step_after_a_resume(tmp_path):
    assert_resumes_exactly("split_param", tmp_path)


@runs_on(job("sharding", mlu=True))
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_sharding_stages_2_and_3(tmp_path, level):
    assert_resumes_exactly(level, tmp_path)
