"""What else `attach` promises: complete saves, safe rotation, and saying what it does not cover."""

import json
import os
import shutil
from importlib import import_module, metadata

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.cli import main
from paddle_ucx.integrations.pending_microbatches import PendingMicrobatches
from tests.faults import room_for
from tests.integrations.runs import (
    FORMERS,
    LIBRARY,
    Job,
    Recording,
    Samples,
    Stream,
    assert_continues,
    build_model,
    checkpoints,
    models,
)
from tests.samples import UPSTREAM, assert_same
from tests.state.jobs import weights

SHORT = Job({"max_steps": 3})


def test_a_save_gains_a_manifest_and_stays_readable_without_us(tmp_path):
    uninterrupted = SHORT.ours(tmp_path / "ours")
    SHORT.upstream(tmp_path / "upstream")
    ours, upstream = (set(os.listdir(tmp_path / name / "checkpoint-2")) for name in ("ours", "upstream"))
    assert ours == upstream | {"ucx_manifest.json", "ucx_rng_0.json", "ucx_data_0.json", "ucx_state_0.json"}
    assert main(["verify", str(tmp_path / "ours" / "checkpoint-2")]) == 0
    assert_continues(
        SHORT.upstream(tmp_path / "resumed", tmp_path / "ours" / "checkpoint-2"), uninterrupted, 2
    )


def test_the_upstream_trainer_reads_the_optimizer_that_save_wrote(tmp_path):
    uninterrupted = SHORT.ours(tmp_path)
    trainer = SHORT.trainer(tmp_path / "plain")
    trainer.create_optimizer_and_scheduler(3)
    ucx.resume(tmp_path / "checkpoint-2", trainer.model, trainer.optimizer)
    ucx.save(tmp_path / "ours", trainer.model, trainer.optimizer)
    for pattern in "trainer_state.*", "rng_state*":
        shutil.copy(next((tmp_path / "checkpoint-2").glob(pattern)), tmp_path / "ours")
    assert_continues(SHORT.upstream(tmp_path / "upstream", tmp_path / "ours"), uninterrupted, 2)


def test_a_source_checkout_has_no_record_of_its_installation(tmp_path, monkeypatch, caplog):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    trainer = SHORT.trainer(tmp_path)
    monkeypatch.setattr(metadata.Distribution, "from_name", absent)
    monkeypatch.setattr(import_module(LIBRARY), "__version__", "9.0.post20261230")
    ucx.attach(trainer).train()
    assert "9.0.post20261230 is untested" in caplog.text
    assert ucx.latest(tmp_path).name == "checkpoint-3"


def test_a_failed_save_over_a_checkpoint_leaves_it_complete(tmp_path):
    uninterrupted = SHORT.ours(tmp_path)
    with pytest.raises(Exception, match=r"(?i)too large|free space"), room_for(35_000 - 10_000 * FORMERS):
        SHORT.ours(tmp_path, tmp_path / "checkpoint-1")
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert_continues(SHORT.ours(tmp_path, tmp_path / "checkpoint-2"), uninterrupted, 2)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    # It starts from a checkpoint that it then saves over.
    SHORT.ours(tmp_path)
    warm = {"ignore_load_lr_and_optim": True, "max_steps": 1}
    trainer = SHORT.ours(tmp_path, tmp_path / "checkpoint-1", metric_for_best_model="loss", **best | warm)
    expected = build_model()
    ucx.load_into(expected, trainer.state.best_model_checkpoint)
    assert_same(trainer.model.state_dict(), weights(expected))


def test_weights_alone_start_a_new_run(tmp_path):
    model = build_model(seed=3)
    ucx.save(tmp_path / "c", model)
    trainer = SHORT.ours(tmp_path / "run", tmp_path / "c", ignore_load_lr_and_optim=True)
    assert_same(trainer.first_weights, weights(model))
    assert len(trainer.losses) == 3


def test_true_without_a_checkpoint_says_what_to_do(tmp_path):
    with pytest.raises(ucx.CheckpointError, match=r"no complete checkpoint.*ucx\.latest"):
        SHORT.ours(tmp_path, True)


def test_data_that_does_not_repeat_is_an_error_unless_a_seed_is_given(tmp_path, caplog):
    def unseeded():
        samples = Samples(8)
        np.random.default_rng().shuffle(samples.tokens, axis=1)
        return Stream(samples)

    job = Job({"max_steps": 3}, unseeded)
    job.ours(tmp_path)
    with pytest.raises(ucx.RngError, match="the data does not repeat"):
        job.ours(tmp_path / "again", tmp_path / "checkpoint-2")
    assert len(job.ours(tmp_path / "again", tmp_path / "checkpoint-2", reseed=1).losses) == 1
    assert "Continuing, though the data does not repeat" in caplog.text


class OwnLoader(paddle.io.DataLoader):
    def __iter__(self):
        return super().__iter__()


class WithEverythingOverridden(Recording):
    calls = 0

    def train(self, checkpoint=None, resume_from_checkpoint=None):
        return super().train(getattr(self, "chosen", None))

    def get_train_dataloader(self):
        return OwnLoader(self.train_dataset, batch_size=2, collate_fn=self.data_collator)

    def _load_rng_state(self, checkpoint):
        self.calls += 1
        super()._load_rng_state(checkpoint)


@pytest.mark.parametrize("step", [2, 4])
def test_a_subclass_with_its_own_train_loader_and_rng_loading(tmp_path, caplog, step):
    job = Job({"max_steps": 6}, kind=WithEverythingOverridden)
    uninterrupted = job.ours(tmp_path)
    assert caplog.text.count("OwnLoader reads the data by itself") == 1

    def choose(trainer):
        ucx.attach(trainer).chosen = str(tmp_path / f"checkpoint-{step}")

    resumed = job.run(choose, tmp_path / "again")
    assert_continues(resumed, uninterrupted, step)
    assert resumed.calls == 1


def test_a_mode_that_is_left_to_the_library_says_so_once(tmp_path, caplog, own_saves):
    SHORT.ours(tmp_path, **own_saves)
    assert caplog.text.count("save_on_each_node") == 1
    assert not list(tmp_path.glob("*/ucx_*"))


def test_what_is_no_trainer_is_refused():
    with pytest.raises(ucx.TrainerError, match="a LlamaConfig is no Trainer"):
        ucx.attach(models.LlamaConfig())


@pytest.mark.parametrize("choice", ["yes", {"early": False}])
def test_an_unknown_choice_of_pipeline_is_refused(tmp_path, choice):
    with pytest.raises(ucx.TrainerError, match=r"dualpipev: it is .*a dict with some of 'early_send'"):
        ucx.attach(SHORT.trainer(tmp_path), dualpipev=choice)


def test_version_1_of_the_pending_microbatches_still_opens(tmp_path):
    folder = UPSTREAM.parent / "trainers" / "v1" / "waiting"
    trainer = SHORT.trainer(tmp_path, gradient_accumulation_steps=4)
    PendingMicrobatches(trainer).restore(folder, json.loads((folder / "record.json").read_text()), True)
    batches = [{key: tensor.tolist() for key, tensor in batch.items()} for batch in trainer._pp_data_buffer]
    assert batches == json.loads((folder / "batches.json").read_text())


def test_a_stream_that_runs_dry_before_the_saved_step_is_an_error(tmp_path):
    Job({"max_steps": 3}, lambda: Stream(Samples(8))).ours(tmp_path)
    with pytest.raises(ucx.RngError, match="too few"):
        Job({"max_steps": 3}, lambda: Stream(Samples(0))).ours(tmp_path, tmp_path / "checkpoint-2")


if not FORMERS:

    def test_version_1_of_the_formats_still_resumes(tmp_path, caplog):
        folder = UPSTREAM.parent / "trainers" / "v1"
        resumed = Job(data=lambda: Samples(8, "global")).ours(tmp_path, ucx.latest(folder))
        np.testing.assert_allclose(
            resumed.losses, json.loads((folder / "next_losses.json").read_text()), 1e-4
        )
        assert not caplog.text
