"""PaddleNLP's GPT in its Trainer on our DualPipeV, on gloo and on the emulated MLU."""

import json
from functools import partial
from itertools import chain

import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LocalSharedLayerDesc, PipelineParallel
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from paddlenlp.transformers import GPTForCausalLM

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests import gloo_support, plugin_device
from tests.integrations import gpt_job, grid_job, pipelines
from tests.integrations.counting import Numbered
from tests.integrations.gpt_job import build
from tests.integrations.pipelines import LAST, Padded, assert_resumes, result, stored, train
from tests.launching import Job, runs_on
from tests.pipeline import comparing, models
from tests.processes import launch
from tests.samples import assert_same, reference
from tests.state.jobs import flip_bit, weights

GLOO = Job(2, pipelines.start_fleet, gpt_job.PIPELINE, name="gloo")
TWO_MLUS = Job(2, pipelines.start_fleet, gpt_job.PIPELINE, mlu=True, name="2mlus")

BY_EPOCH = {"save_strategy": "epoch", "evaluation_strategy": "no"}
# The steps to resume from, and the options.
RESUMES = {
    "within an epoch": (
        [3],
        {"save_steps": 3, "max_steps": 5, "eval_steps": 4, "data": partial(Padded, 22, "global")},
    ),
    "after an epoch": ([1], BY_EPOCH | {"max_steps": 2}),
    "after a later epoch": ([2], BY_EPOCH | {"max_steps": 3}),
    "from pickles": ([2], {"unified_checkpoint": False, "max_steps": 3}),
    "with LoRA": ([2], {"lora": True, "max_steps": 3}),
}
QUICK_RESUMES = ("within an epoch", "after an epoch")


@runs_on(GLOO)
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK_RESUMES else pytest.mark.slow) for case in RESUMES]
)
def test_it_resumes_with_its_pending_microbatches(tmp_path, case):
    steps, options = RESUMES[case]
    assert_resumes(build, tmp_path, steps, **options)


@runs_on(slow=[GLOO])
def test_stages_on_separate_disks_get_one_index_and_resume_with_their_disks_swapped(tmp_path):
    rank, options = (
        paddle.distributed.get_rank(),
        {"unified_checkpoint": False, "max_steps": 3, "save_steps": 2},
    )
    own, other = tmp_path / f"disk{rank}", tmp_path / f"disk{1 - rank}"
    uninterrupted = train(build(own, **options))
    index = json.loads((own / "checkpoint-2" / "model_state.pdparams.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model_state.pp00.pdparams", "model_state.pp01.pdparams"}
    resumed = train(build(other, **options), other / "checkpoint-2")
    assert_same(resumed.model.state_dict(), weights(uninterrupted.model))


@runs_on(GLOO)
def test_a_frozen_layer_stays_in_eval_mode(tmp_path):
    """The trainer calls `train` before each step, so a model overrides it to keep a layer frozen."""
    trainer, seen = build(tmp_path, max_steps=3, save_strategy="no"), set()
    model = trainer.model
    frozen, other = (chunk.run_function[0] for chunk in model._model_chunks)

    def train_but_frozen():
        type(model).train(model)
        frozen.eval()

    def note(layer, _):
        seen.add((layer is frozen, paddle.is_grad_enabled(), layer.training))

    model.train = train_but_frozen
    for layer in frozen, other:
        layer.register_forward_pre_hook(note)
    train(trainer)
    assert seen == {(True, True, False), (False, True, True), (True, False, False), (False, False, False)}


class Noting(Trainer):
    """`trained` has the samples that have gone through the pipeline."""

    def training_pipeline_step(self, model, inputs):
        samples = [
            batch["input_ids"][:, 0].tolist() for batch in [*getattr(self, "_pp_data_buffer", []), inputs]
        ]
        loss = super().training_pipeline_step(model, inputs)
        self.trained = getattr(self, "trained", []) + ([] if self._pp_data_buffer else list(chain(*samples)))
        return loss


class Unstorable(Noting):
    def training_pipeline_step(self, model, inputs):
        loss = super().training_pipeline_step(model, {**inputs})
        for batch in self._pp_data_buffer:
            batch["source"] = object()
        return loss

    def _wrap_model(self, *arguments, **named):
        model = super()._wrap_model(*arguments, **named)
        prepare = model._prepare_pipeline_inputs_func
        model._prepare_pipeline_inputs_func = lambda batches: prepare(
            [{key: batch[key] for key in batch if key != "source"} for batch in batches]
        )
        return model


@runs_on(GLOO)
@pytest.mark.parametrize(
    ("kind", "batch_size"), [(Noting, 1), pytest.param(Unstorable, 2, marks=pytest.mark.slow)]
)
def test_pending_microbatches_that_cannot_be_restored_are_read_again(tmp_path, kind, batch_size):
    """An epoch has a step and a micro-batch, so after the second step one is pending."""
    short = partial(build, evaluation_strategy="no", data=partial(Numbered, 10), kind=kind)
    first = train(short(tmp_path, max_steps=2))
    resumed = train(
        short(tmp_path, max_steps=4, per_device_train_batch_size=batch_size), tmp_path / "checkpoint-2"
    )
    assert len(first.trained) == 16
    assert sorted((first.trained + resumed.trained)[10:20]) == list(range(10))


@runs_on(GLOO)
def test_damaged_pending_microbatches_are_refused(tmp_path):
    short, checkpoint = partial(build, evaluation_strategy="no"), tmp_path / "checkpoint-2"
    train(short(tmp_path, max_steps=2))
    paddle.distributed.barrier()
    if paddle.distributed.get_rank() == 0:
        file = checkpoint / "ucx_batches_0.safetensors"
        flip_bit(file, 8 * file.stat().st_size - 64)
    with pytest.raises(ucx.CheckpointError, match=r"ucx_batches_0\.safetensors.*checksum"):
        train(short(tmp_path), checkpoint)


@runs_on(GLOO)
def test_a_dict_gives_the_options_of_our_schedule(tmp_path):
    trace = tmp_path / "trace.json"
    with comparing.pp_config("use_dualpipev", False):  # the model's config is enough
        ucx.attach(build(tmp_path, max_steps=1), dualpipev={"trace": trace}).train()
    assert paddle.distributed.get_rank() or json.loads(trace.read_text())


@runs_on(GLOO)
def test_false_keeps_fleets_schedule(tmp_path):
    trainer = ucx.attach(build(tmp_path), dualpipev=False)
    trainer.create_optimizer_and_scheduler(1)
    assert type(trainer._wrap_model(trainer.model)).__name__ == "DualPipeVParallel"


@runs_on(GLOO)
def test_a_model_that_is_not_v_shaped_is_refused(tmp_path):
    with pytest.raises(ucx.PipelineError, match=r"not V-shaped.*Build the model inside"):
        train(build(tmp_path, v_shaped=False))


@runs_on(GLOO)
def test_ranks_that_choose_differently_are_refused(tmp_path):
    with pytest.raises(ucx.PipelineError, match="dualpipev: rank 0 has True and rank 1 has False"):
        ucx.attach(build(tmp_path), dualpipev=paddle.distributed.get_rank() == 0).evaluate()


@runs_on(GLOO)
def test_a_subclass_that_wraps_the_model_by_itself_is_refused(tmp_path):
    class Wrapping(Trainer):
        def _wrap_model(self, model, training=True):
            return PipelineParallel(model, comparing.hcg(), fleet.fleet._user_defined_strategy)

    with pytest.raises(ucx.PipelineError, match="Wrapping: it has wrapped the model as a PipelineParallel"):
        train(build(tmp_path, kind=Wrapping))


@runs_on(slow=[GLOO])
@pytest.mark.ends_job  # it patches gloo for good
def test_it_resumes_under_1f1b(tmp_path):
    gloo_support.enable_hybrid_parallel()
    options = {"v_shaped": False, "pipeline_parallel_config": "", "evaluation_strategy": "no", "max_steps": 3}
    with comparing.pp_config("use_dualpipev", False):
        assert_resumes(build, tmp_path, [2], PipelineParallel, **options)


class TiedHead(paddle.nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.table, self.bias = table, self.create_parameter([models.WORDS])


@runs_on(slow=[TWO_MLUS])
def test_a_shared_layer_with_a_forward_func_needs_prepare_on_a_device_too():
    tied = partial(LocalSharedLayerDesc, "words", shared_weight_attr="table")
    descriptions = [tied(models.Embedding), *models.transformer(4)[1:-1], tied(TiedHead, models.logits)]
    with pytest.raises(ucx.PipelineError, match=r"optimizer may not see it.*Call ucx\.pipeline\.prepare"):
        ucx.pipeline.distributed_model(comparing.v_shaped(descriptions, models.word_loss))


# The tests below compare what a launch has written with another launch, or with this process.


def run(job, folder, *cases, mlus=0):
    devices = (
        {"devices": ",".join(map(str, range(mlus))), "env": plugin_device.with_devices(mlus)} if mlus else {}
    )
    launch(job.__file__, folder, *cases, logs=folder / "logs", **devices)
    return folder


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    return run(gpt_job, tmp_path_factory.mktemp("gloo"), "without_dropout", "adapter")


def unpipelined(output, **more):
    # The pipeline's evaluation loss is a mean over micro-batches.
    args = pipelines.arguments(output, per_device_eval_batch_size=2, **more)
    return pipelines.trainer(
        GPTForCausalLM(gpt_job.config(0.0)), args, pipelines.Padded(16), pipelines.InOrder
    )


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """The plain model, trained by an unattached trainer."""
    trainer = unpipelined(tmp_path_factory.mktemp("alone"))
    pipelines.with_known_weights(trainer.model)
    trainer.evaluate()
    trainer.train()
    return trainer


def test_it_trains_and_evaluates_as_one_process_does(on_gloo, one_process):
    pipelines.assert_trained_alike(
        result(on_gloo, "without_dropout"), on_gloo / "without_dropout", one_process
    )


@pytest.mark.slow
def test_with_delayed_scaling_and_recompute_it_trains_on_mlus_as_one_process_does(one_process, tmp_path):
    run(gpt_job, tmp_path, case := "delayed_scaling_and_recompute", mlus=2)
    pipelines.assert_trained_alike(result(tmp_path, case), tmp_path / case, one_process)


@pytest.mark.slow
@pytest.mark.parametrize("mlus", [0, 2], ids=["gloo", "2mlus"])
def test_a_killed_job_ends_as_an_uninterrupted_one(tmp_path, mlus):
    with pytest.raises(AssertionError, match=r"exit statuses .*-9"):
        run(gpt_job, tmp_path, "uninterrupted", "killed", mlus=mlus)
    assert [path.name for path in (tmp_path / "killed").glob("checkpoint-*")] == ["checkpoint-2"]
    assert (tmp_path / "killed" / "checkpoint-2" / "ucx_batches_0.safetensors").exists()
    run(gpt_job, tmp_path, "resumed", mlus=mlus)
    assert result(tmp_path, "resumed") == pipelines.after(2, result(tmp_path, "uninterrupted"))
    for part, count in ("model", 68), ("optimizer", 4 * 68):
        expected = reference(tmp_path / "uninterrupted" / LAST, part)
        assert len(expected) == count
        assert_same(reference(tmp_path / "killed" / LAST, part), expected)


def test_the_trainer_of_the_plain_model_continues_from_the_pipeline(on_gloo, one_process, tmp_path):
    trainer = ucx.attach(unpipelined(tmp_path))
    with pytest.warns(RuntimeWarning, match="world size changed"):
        trainer.train(resume_from_checkpoint=on_gloo / "without_dropout" / "checkpoint-2")
    pipelines.assert_trained_alike(trainer.logged, tmp_path, one_process, since=2)


def test_what_save_wrote_of_the_pipeline_resumes_in_the_plain_model(on_gloo, tmp_path):
    output, trainer = on_gloo / "without_dropout", unpipelined(tmp_path)
    trainer.create_optimizer_and_scheduler(4)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(output / "saved", trainer.model, trainer.optimizer)
    ucx.save(tmp_path / "again", trainer.model, trainer.optimizer)
    assert trainer.lr_scheduler.last_epoch == 4
    for part in "model", "optimizer":
        assert_same(stored(tmp_path / "again", part), stored(output / LAST, part))


def test_the_pipelines_adapter_fits_the_plain_model_and_only_its_base(on_gloo):
    def base():
        pipelines.with_known_weights(model := GPTForCausalLM(gpt_job.config(0.0)))
        return model

    output = on_gloo / "adapter"
    trained = reference(output / "checkpoint-2", "peft_model")
    for name in "final", "saved":
        assert main(["verify", str(output / name)]) == 0
        assert_same(LoRAModel.from_pretrained(base(), str(output / name)).get_trainable_state_dict(), trained)
    changed = LoRAModel.from_pretrained(base(), str(output / "changed"))
    assert_same(changed.get_trainable_state_dict(), trained)
    assert [bool((layer.norm1.bias == 1).all()) for layer in changed.model.gpt.decoder.layers] == [True] * 4
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(output / "checkpoint-2", resumed := gpt_job.with_lora(base()))
    assert_same(resumed.get_trainable_state_dict(), trained)
    with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
        ucx.resume(output / "checkpoint-2", gpt_job.with_lora(GPTForCausalLM(gpt_job.config(0.0))))


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return run(grid_job, tmp_path_factory.mktemp("grid"), *grid_job.CASES, mlus=4)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "tolerance"), [*zip(grid_job.CASES, [1e-4, 4e-2, 4e-3], strict=True)])
def test_beside_other_parallelism_it_trains_as_one_process_does_in_float32(grid, tmp_path, case, tolerance):
    """The job has also resumed each case, to the same bits."""
    clipping = {name: value for name, value in grid_job.CASES[case].items() if name == "max_grad_norm"}
    trainer = unpipelined(tmp_path, **clipping)
    pipelines.with_known_weights(trainer.model)
    trainer.train()
    pipelines.assert_trained_alike(result(grid, case), grid / case, trainer, tolerance=tolerance)
