"""A trainer resumes at another parallel layout, in each of its library's formats."""

import shutil
from functools import wraps
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed import get_rank
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

import paddle_ucx as ucx
from paddle_ucx.backend import optimizers
from tests.integrations.cut_trainers import EXPERTS, Cut, CutJob, job, outputs
from tests.integrations.matrices import slow_except
from tests.integrations.runs import BEST, DEFAULT_FORMAT, FORMERS, LIBRARY, FirstIsBest, continues
from tests.launching import runs_on
from tests.samples import DATA, assert_same
from tests.state.jobs import weights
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


@pytest.fixture(autouse=True)
def own_tracker(monkeypatch, current_job):
    """These models add streams to it, which the later tests in pytest's process must not find."""
    if current_job.ranks == 1:
        tracker = get_rng_state_tracker()
        monkeypatch.setattr(tracker, "states_", dict(tracker.states_))
        monkeypatch.setattr(tracker, "seeds_", set(tracker.seeds_))


def continue_alone(folder, name, model):
    """From step 2, with a checkpoint at step 3 for the ranks to come back to."""
    trainer = CutJob("alone", FORMATS[name], **model).ours(folder / "alone", folder / "first/checkpoint-2")
    np.save(folder / "alone.npy", outputs(trainer))


def assert_round_trip(layout, name, folder, caplog, **model):
    cut = CutJob(layout, FORMATS[name], **model)
    first = cut.ours(folder / "first")
    expected = outputs(first)
    with caplog.at_level("WARNING", "paddle_ucx"):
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
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "offloaded"])  # which needs sharding
def test_experts_that_each_rank_counts_from_0_are_all_kept(name, tmp_path, caplog):
    assert_round_trip("experts", name, tmp_path, caplog, with_experts=True)
    first, alone = (ucx.load(tmp_path / run / "checkpoint-4", keys="moe.*") for run in ("first", "alone"))
    assert len({tensor.numpy().tobytes() for tensor in first.values()}) == EXPERTS
    for key, tensor in first.items():
        np.testing.assert_allclose(alone[key].numpy(), tensor.numpy(), atol=1e-4)


@runs_on(job("tensor"))
@pytest.mark.parametrize("name", slow_except(WITH_TENSOR_PARALLEL, "default" if FORMERS else "unified"))
def test_lora_on_a_fused_weight_continues_in_one_process(name, tmp_path, caplog):
    """Its base is the one that the ranks have saved."""
    ucx.save(tmp_path / "base", CutJob("tensor").trainer(tmp_path).model)
    assert_round_trip("tensor", name, tmp_path, caplog, lora_base=str(tmp_path / "base"))


def assert_ends_alike(folder, run, part, tolerance):
    first, other = (weights(ucx.load(folder / name / "checkpoint-4", part)) for name in ("first", run))
    assert first.keys() & other.keys()
    for key in first.keys() & other.keys():
        np.testing.assert_allclose(other[key], first[key], atol=tolerance, err_msg=key)


@runs_on(slow=[job("pipeline")])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_a_pipeline_continues_in_one_process_and_comes_back(tmp_path, tied):
    model = {"family": "Llama", "num_hidden_layers": 2, "tie_word_embeddings": tied}
    cut = CutJob("pipeline", DEFAULT_FORMAT, **model)
    cut.ours(tmp_path / "first")
    assert "own loader" not in (in_one_process(continue_alone, tmp_path, "default", model) or "")
    cut.ours(tmp_path / "again", tmp_path / "first/checkpoint-2")
    cut.ours(tmp_path / "back", tmp_path / "alone/checkpoint-3")
    for run, tolerance in ("again", 0), ("alone", 1e-4), ("back", 1e-4):
        assert_ends_alike(tmp_path, run, "model", tolerance)


@runs_on(slow=[job("pipeline"), job("tensor"), job("split_param"), job("stage3")])
def test_what_the_library_alone_has_saved_continues_at_its_layout_and_the_other_way_round(
    current_job, tmp_path
):
    cut = CutJob(current_job.arguments["layout"], DEFAULT_FORMAT, family="Llama", num_hidden_layers=2)
    cut.ours(tmp_path / "first")
    uninterrupted = cut.upstream(tmp_path / "library")
    cut.ours(tmp_path / "attached", tmp_path / "library/checkpoint-2")
    assert_ends_alike(tmp_path, "attached", "model", 0)
    with pytest.MonkeyPatch.context() as patch:
        # Paddle's flex loader wants a GPU.
        patch.setattr(paddle.Tensor, "cuda", lambda tensor: tensor.to(paddle.get_device()))
        ends = cut.upstream(tmp_path / "detached", tmp_path / "first/checkpoint-2")
    assert continues(ends, uninterrupted, 2)


def continue_with_amp(folder):
    CutJob("amp alone", DEFAULT_FORMAT).ours(folder / "alone", folder / "first/checkpoint-2")


@runs_on(slow=[job("amp")])
@pytest.mark.parametrize("run", [CutJob.ours, CutJob.upstream][: 1 + FORMERS])
def test_master_weights_continue_though_the_all_gather_is_overlapped(tmp_path, run):
    cut = CutJob("amp", DEFAULT_FORMAT)
    first = run(cut, tmp_path / "first")
    assert cut.ours(tmp_path / "again", tmp_path / "first/checkpoint-2").losses == first.losses[2:]
    assert_ends_alike(tmp_path, "again", "master_weights", 0)
    in_one_process(continue_with_amp, tmp_path)
    if FORMERS:  # PaddleNLP's single pickle has Paddle's own names
        assert_ends_alike(tmp_path, "alone", "master_weights", 1e-3)
    if run is CutJob.ours:
        assert_ends_alike(tmp_path, "alone", "model", 2e-3)


@runs_on(slow=[job("stage3 amp")])
def test_a_run_from_the_weights_alone_keeps_them_at_its_first_step(tmp_path):
    cut = CutJob("stage3 amp", DEFAULT_FORMAT)
    cut.ours(tmp_path / "first")
    cut.ours(
        tmp_path / "new", tmp_path / "first/checkpoint-4", ignore_load_lr_and_optim=True, learning_rate=1e-7
    )
    assert_ends_alike(tmp_path, "new", "model", 1e-3)


@runs_on(job("tensor"))
def test_the_final_model_of_several_ranks_loads_whole(tmp_path):
    CutJob("tensor", DEFAULT_FORMAT).ours(tmp_path).save_model(str(tmp_path / "final"))
    assert_same(ucx.load(tmp_path / "final"), weights(ucx.load(tmp_path / "checkpoint-4")))


def with_idle_layer(trainer):
    trainer.model.idle = paddle.nn.Linear(2, 2)


def test_a_parameter_that_never_had_a_gradient_does_not_stop_a_resume_from_the_librarys_save(tmp_path):
    cut = CutJob("alone", DEFAULT_FORMAT)
    first = cut.run(with_idle_layer, tmp_path)
    resumed = cut.run(
        lambda trainer: (with_idle_layer(trainer), ucx.attach(trainer)),
        tmp_path / "again",
        tmp_path / "checkpoint-2",
    )
    assert resumed.losses == first.losses[2:]


@pytest.mark.skipif(FORMERS, reason="its default loader calls neither")
def test_overrides_of_a_model_and_a_trainer_run_as_without_us(tmp_path):
    seen = []

    def override(trainer):
        class Model(type(trainer.model)):
            def set_state_dict(self, state):
                seen.append("set_state_dict")
                return super().set_state_dict(state)

        trainer.model.__class__ = Model
        ucx.attach(trainer)

    class Looking(Cut):
        def _load_optimizer_and_scheduler(self, checkpoint):
            seen.append(self.args.unified_checkpoint)
            super()._load_optimizer_and_scheduler(checkpoint)

    cut = CutJob("alone", DEFAULT_FORMAT)
    first = cut.ours(tmp_path)
    assert cut.run(override, tmp_path / "model", tmp_path / "checkpoint-2").losses == first.losses[2:]
    cut.kind = Looking
    assert cut.ours(tmp_path / "trainer", tmp_path / "checkpoint-2").losses == first.losses[2:]
    assert seen == ["set_state_dict", False]


def refuse_alone(folder, name):
    with pytest.raises(ucx.CheckpointError, match=r"'scale\.weight'.*each rank apart"):
        continue_alone(folder, name, {"with_own_layer": True})


@runs_on(job("tensor"))
def test_shards_that_nothing_declares_resume_only_at_their_layout(tmp_path):
    cut = CutJob("tensor", DEFAULT_FORMAT, with_own_layer=True)
    first = cut.ours(tmp_path / "first")
    again = cut.ours(tmp_path / "again", tmp_path / "first/checkpoint-2")
    assert again.losses == first.losses[2:]
    assert_same(again.model.state_dict(), weights(first.model))
    in_one_process(refuse_alone, tmp_path, "default")


@runs_on(slow=[job("tensor")])
def test_shards_that_attach_is_told_of_resume_at_any_layout(tmp_path):
    cut, slices = (
        CutJob("tensor", DEFAULT_FORMAT, with_own_layer=True),
        {"scale.weight": ucx.Slice.row(get_rank(), 2, 2)},
    )
    first = cut.run(lambda trainer: ucx.attach(trainer, slices=slices), tmp_path / "first")
    in_one_process(continue_alone, tmp_path, "default", {"with_own_layer": True})
    for run in "first", "alone":
        stored = ucx.load(tmp_path / run / "checkpoint-4", keys="scale.weight")["scale.weight"]
        np.testing.assert_allclose(
            stored.numpy().reshape(2, 2)[:, get_rank()], first.model.scale.weight.numpy(), atol=1e-5
        )


def test_the_sample_of_a_tensor_parallel_trainer_continues_in_one_process(tmp_path):
    sample = DATA / "trainers" / f"tensor-parallel-v3-{LIBRARY}"
    trainer = CutJob("alone", DEFAULT_FORMAT).ours(tmp_path, sample / "checkpoint-2")
    np.testing.assert_allclose(outputs(trainer), np.load(sample / "logits.npy"), atol=1e-4)


def load_best_alone(folder):
    best = FirstIsBest()
    trainer = CutJob("alone", DEFAULT_FORMAT).ours(
        folder / "alone", folder / "first/checkpoint-2", callbacks=[best], save_steps=2, **BEST
    )
    assert_same(trainer.model.state_dict(), weights(ucx.load(folder / "first/checkpoint-2")))


@runs_on(slow=[job("tensor")])
def test_the_best_checkpoint_may_be_of_another_layout(tmp_path):
    CutJob("tensor", DEFAULT_FORMAT).ours(tmp_path / "first", callbacks=[FirstIsBest()], save_steps=2, **BEST)
    in_one_process(load_best_alone, tmp_path)


@pytest.mark.parametrize(("saved", "loading"), [("default", "unified"), ("unified", "default")])
def test_a_trainer_loads_a_format_that_it_is_not_set_to(tmp_path, saved, loading):
    first = CutJob("alone", FORMATS[saved]).upstream(tmp_path / "first")
    resumed = CutJob("alone", FORMATS[loading]).ours(tmp_path / "resumed", tmp_path / "first/checkpoint-2")
    assert resumed.losses == first.losses[2:]
    assert_same(resumed.model.state_dict(), weights(first.model))


@pytest.mark.parametrize("run", [CutJob.upstream, CutJob.ours])
def test_a_loop_of_ones_own_resumes_the_librarys_default_format(tmp_path, run):
    cut = CutJob("alone", DEFAULT_FORMAT)
    first, fresh = run(cut, tmp_path), cut.trainer(tmp_path / "fresh", seed=8)
    fresh.create_optimizer_and_scheduler(4)
    ucx.resume(tmp_path / "checkpoint-4", fresh.model, fresh.optimizer)
    assert_same(fresh.model.state_dict(), weights(first.model))
    assert_same(moments(fresh), {key: tensor.numpy() for key, tensor in moments(first).items()})


def moments(trainer):
    state = optimizers.state_of(trainer.optimizer)
    return {
        f"{key}/{slot}": tensor
        for key, weight in trainer.model.state_dict().items()
        for slot, tensor in state[weight.name].accumulators.items()
    }


if FORMERS:

    def use_alone(folder):
        continue_alone(folder, "default", {})
        model = CutJob("alone").trainer(folder).model
        shutil.copytree(folder / "first/checkpoint-4/model_state", folder / "bare")
        for source in "first/checkpoint-4", ucx.export(folder / "first/checkpoint-4", folder / "e"), "bare":
            ucx.load_into(model, folder / source)
            assert_same(model.state_dict(), weights(ucx.load(folder / "first/checkpoint-4")))
        np.save(
            folder / "loaded.npy", outputs(SimpleNamespace(model=model, args=SimpleNamespace(sharding=[])))
        )
        with pytest.raises(ucx.CheckpointError, match=r"up_gate_proj\.weight.*another parallel layout"):
            CutJob("alone", DEFAULT_FORMAT).ours(
                folder / "ema", folder / "first/checkpoint-2", sharded_model_from_ema=True
            )

    @runs_on(job("tensor"))
    def test_fused_weights_that_the_library_alone_has_saved_are_put_in_order(tmp_path):
        expected = outputs(CutJob("tensor", DEFAULT_FORMAT).upstream(tmp_path / "first"))
        in_one_process(use_alone, tmp_path)
        for name in "alone", "loaded":
            np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-4)

    def test_statements_of_the_users_are_applied_by_our_reader(tmp_path, monkeypatch):
        cut = CutJob("alone", DEFAULT_FORMAT)
        first = cut.ours(tmp_path / "first")
        monkeypatch.setattr(
            paddle.distributed,
            "load_state_dict",
            wraps(paddle.distributed.load_state_dict)(lambda *_, **__: 1 / 0),
        )
        statements = {"aoa_statements": ["lm_head.weight -> lm_head.weight"]}
        resumed = cut.ours(tmp_path / "resumed", tmp_path / "first/checkpoint-2", aoa_config=statements)
        assert resumed.losses == first.losses[2:]
