"""A trainer resumes at another parallel layout, in each of its library's formats."""

import logging

import numpy as np
import pytest

import paddle_ucx as ucx
from tests.integrations.cut_trainers import EXPERTS, CutJob, job, outputs
from tests.integrations.matrices import slow_except
from tests.integrations.runs import DEFAULT_FORMAT, FORMERS
from tests.launching import runs_on
from tests.state.layouts import in_one_process

pytestmark = [pytest.mark.also_paddleformers, pytest.mark.filterwarnings("ignore:.*world size changed")]

FORMATS = {
    "default": DEFAULT_FORMAT,
    "unified": {},
    "unmerged": {"unified_checkpoint_config": "ignore_merge_optimizer"},
}
if FORMERS:
    FORMATS["pieces"] = FORMATS["unmerged"] | {"optim_shard_num": 2}
    FORMATS["offloaded"] = DEFAULT_FORMAT | {"tensorwise_offload_optimizer": True}
# PaddleFormers' models have none of the mappings that its unified writer needs.
WITH_TENSOR_PARALLEL = ["default"] if FORMERS else list(FORMATS)


def continue_alone(folder, name, model):
    """From step 2, with a checkpoint at step 3 for the ranks to come back to."""
    trainer = CutJob("alone", FORMATS[name], **model).ours(folder / "alone", folder / "first/checkpoint-2")
    np.save(folder / "alone.npy", outputs(trainer))


def assert_round_trip(layout, name, folder, caplog, **model):
    cut = CutJob(layout, FORMATS[name], **model)
    first = cut.ours(folder / "first")
    expected = outputs(first)
    with caplog.at_level(logging.WARNING, "paddle_ucx"):
        again = cut.ours(folder / "again", folder / "first/checkpoint-2")
        assert again.losses == first.losses[2:]
        np.testing.assert_array_equal(outputs(again), expected)
        log = in_one_process(continue_alone, folder, name, model)
        np.testing.assert_allclose(np.load(folder / "alone.npy"), expected, atol=1e-4)
        back = cut.ours(folder / "back", folder / "alone/checkpoint-3")
    np.testing.assert_allclose(back.losses, first.losses[3:], rtol=1e-5)
    np.testing.assert_allclose(outputs(back), expected, atol=1e-4)
    assert "own loader" not in caplog.text + (log or "")


@runs_on(job("tensor"))
@pytest.mark.parametrize("name", slow_except(WITH_TENSOR_PARALLEL, "default"))
def test_fused_weights_continue_in_one_process_and_come_back(name, tmp_path, caplog):
    assert_round_trip("tensor", name, tmp_path, caplog)


@runs_on(slow=[job("split_param"), job("stage2"), job("stage3")])
@pytest.mark.parametrize("name", FORMATS)
def test_sharded_state_continues_in_one_process_and_comes_back(current_job, name, tmp_path, caplog):
    assert_round_trip(current_job.arguments["layout"], name, tmp_path, caplog)


@runs_on(slow=[job("experts")])
@pytest.mark.parametrize("name", FORMATS)
def test_experts_that_each_rank_counts_from_0_are_all_kept(name, tmp_path, caplog):
    assert_round_trip("experts", name, tmp_path, caplog, with_experts=True)
    first, alone = (ucx.load(tmp_path / run / "checkpoint-4", keys="moe.*") for run in ("first", "alone"))
    assert len({tensor.numpy().tobytes() for tensor in first.values()}) == EXPERTS
    for key, tensor in first.items():
        np.testing.assert_allclose(alone[key].numpy(), tensor.numpy(), atol=1e-4)
