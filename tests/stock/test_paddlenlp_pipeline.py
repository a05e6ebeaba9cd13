"""PaddleNLP's GPT in its Trainer on our DualPipeV, on gloo and on the emulated MLU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import GPTForCausalLM

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests import plugin_device
from tests.processes import launch
from tests.samples import assert_same, reference
from tests.stock import gpt_job, grid_job, pipelines
from tests.stock.pipelines import LAST, result, stored

LIKE_ONE_PROCESS = {"cpu": ["without_dropout"], "mlu": ["delayed_scaling_and_recompute"]}
ON_GLOO = """refusals options resumes_within_an_epoch resumes_after_an_epoch resumes_from_pickles
    resumes_with_lora delivers_its_adapter frozen_layer_stays_in_eval_mode
    unusable_waiting_batches resumes_under_1f1b"""
CASES = {"cpu": ON_GLOO.split(), "mlu": ["unprepared_shared_layer"]}


def pairs(cases):
    return pytest.mark.parametrize(("device", "case"), [(name, one) for name in cases for one in cases[name]])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, plugin_env):
    """For each device a launch that ends in the kill, and one that resumes."""

    def run(device, folder):
        cards = {"devices": "0,1", "env": plugin_env | plugin_device.COLLECTIVES} if device == "mlu" else {}
        script = Path(gpt_job.__file__)
        with pytest.raises(AssertionError, match="Exit code -9"):
            launch(
                script,
                folder,
                *LIKE_ONE_PROCESS[device],
                "uninterrupted",
                "killed",
                logs=folder / "1",
                **cards,
            )
        assert [path.name for path in (folder / "interrupted").glob("checkpoint-*")] == ["checkpoint-2"]
        launch(script, folder, "resumed", *CASES[device], logs=folder / "2", **cards)
        return folder

    with ThreadPoolExecutor(2) as pool:
        yield {device: pool.submit(run, device, tmp_path_factory.mktemp(device)) for device in CASES}


def unpipelined(output, **more):
    # The pipeline's evaluation loss is a mean over micro-batches.
    args = pipelines.arguments(output, per_device_eval_batch_size=2, **more)
    return pipelines.trainer(
        GPTForCausalLM(gpt_job.config(0.0)), args, pipelines.Padded(16), pipelines.InOrder
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The plain model, trained by the stock trainer."""
    trainer = unpipelined(tmp_path_factory.mktemp("alone"))
    pipelines.with_known_weights(trainer.model)
    trainer.evaluate()
    trainer.train()
    return trainer


@pairs(LIKE_ONE_PROCESS)
def test_it_trains_and_evaluates_as_one_process_does(jobs, alone, device, case):
    folder = jobs[device].result()
    pipelines.assert_trained_alike(result(folder, case), folder / case, alone)


@pytest.mark.parametrize("device", CASES)
def test_a_killed_job_ends_as_an_uninterrupted_one(jobs, device):
    folder = jobs[device].result()
    assert (folder / "interrupted" / "checkpoint-2" / "ucx_batches_0.safetensors").exists()
    assert result(folder, "resumed") == pipelines.after(2, result(folder, "uninterrupted"))
    for part, count in ("model", 68), ("optimizer", 4 * 68):
        expected = reference(folder / "uninterrupted" / LAST, part)
        assert len(expected) == count
        assert_same(reference(folder / "interrupted" / LAST, part), expected)


def test_the_trainer_of_the_plain_model_goes_on_from_the_pipeline(jobs, alone, tmp_path):
    trainer = ucx.attach(unpipelined(tmp_path))
    with pytest.warns(RuntimeWarning, match="world size changed"):
        trainer.train(resume_from_checkpoint=jobs["cpu"].result() / "without_dropout" / "checkpoint-2")
    pipelines.assert_trained_alike(trainer.logged, tmp_path, alone, since=2)


def test_what_save_wrote_of_the_pipeline_resumes_in_the_plain_model(jobs, tmp_path):
    output, trainer = jobs["cpu"].result() / "without_dropout", unpipelined(tmp_path)
    trainer.create_optimizer_and_scheduler(4)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(output / "saved", trainer.model, trainer.optimizer)
    ucx.save(tmp_path / "again", trainer.model, trainer.optimizer)
    assert trainer.lr_scheduler.last_epoch == 4
    for part in "model", "optimizer":
        assert_same(stored(tmp_path / "again", part), stored(output / LAST, part))


def test_the_pipelines_adapter_fits_the_plain_model_and_only_its_base(jobs):
    def base():
        pipelines.with_known_weights(model := GPTForCausalLM(gpt_job.config(0.0)))
        return model

    output = jobs["cpu"].result() / "adapter"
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
def grid(tmp_path_factory, plugin_env):
    folder, env = tmp_path_factory.mktemp("grid"), plugin_env | plugin_device.COLLECTIVES
    cards = {"devices": "0,1,2,3", "env": env | {"EMULATED_CARDS": "4"}}
    launch(Path(grid_job.__file__), folder, *grid_job.CASES, logs=folder / "logs", **cards)
    return folder


@pytest.mark.parametrize(("case", "tolerance"), [*zip(grid_job.CASES, [1e-4, 4e-2, 4e-3], strict=True)])
def test_beside_other_parallelism_it_trains_as_one_process_does_in_float32(grid, tmp_path, case, tolerance):
    """The job has also resumed each case, and found the same bits."""
    clipping = {name: value for name, value in grid_job.CASES[case].items() if name == "max_grad_norm"}
    trainer = unpipelined(tmp_path, **clipping)
    pipelines.with_known_weights(trainer.model)
    trainer.train()
    pipelines.assert_trained_alike(result(grid, case), grid / case, trainer, tolerance=tolerance)


@pairs(CASES)
def test_case(jobs, device, case):
    assert result(jobs[device].result(), case) is None
