"""What a job delivers: the best model at its end, and the folder from `save_model`."""

import os
import shutil
from itertools import count, product

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.cli import main
from paddle_ucx.storage.names import NEW_MODEL, UNFINISHED
from tests.faults import in_child
from tests.integrations.adapters import ALL_FORMATS, CASES, build_adapter, job_of, logits
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    BEST,
    FORMERS,
    FirstIsBest,
    Job,
    Recording,
    build_model,
    continues,
    library,
)
from tests.samples import assert_same
from tests.state.jobs import flip_bit, weights

pytestmark = pytest.mark.mainly_paddlenlp

SHORT = Job({"max_steps": 2, "save_steps": 2})
OPTIONS = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS else {}


def plain_job(name, **arguments):
    return Job(ALL_FORMATS[name] | {"max_steps": 4, "save_steps": 2} | arguments)


def untrained(output, seed=7, name="unified", **model):
    return ucx.attach(Job(ALL_FORMATS[name], model=model).trainer(output, seed))


def weights_file(folder):
    files = audit.files_in(folder)
    return folder / max(filter(filenames.is_model_state, files), key=lambda name: files[name].size)


def listed(folder):
    committed = manifest.read(folder)
    audit.check(committed, committed.files)
    return set(committed.files)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((None, name) for name in ALL_FORMATS),
        *slow_except(CASES, ("lora", MAIN_FORMAT), ("vera", "default"), ("reft", "default")),
    ],
)
@pytest.mark.also_paddleformers
def test_the_best_model_is_loaded_in_every_format(tmp_path, kind, name):
    job, best = job_of(kind, name) if kind else plain_job(name), FirstIsBest()
    trainer = job.ours(tmp_path, callbacks=[best], **BEST)
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    best.assert_loaded(trainer)


@pytest.mark.parametrize("name", slow_except(ALL_FORMATS, MAIN_FORMAT))
def test_the_best_model_may_be_from_before_a_resume(tmp_path, name):
    job, best = plain_job(name, **BEST), FirstIsBest()
    uninterrupted = job.ours(tmp_path, callbacks=[best])
    resumed = job.ours(tmp_path, tmp_path / "checkpoint-2", callbacks=[best])
    assert continues(resumed, uninterrupted, 2)
    best.assert_loaded(resumed)


@pytest.mark.parametrize(
    ("saved", "later"),
    slow_except(product(ALL_FORMATS, repeat=2), ("unified", "default"), ("default", "unified")),
)
@pytest.mark.also_paddleformers
def test_the_best_model_may_be_in_another_format_than_the_trainers(tmp_path, saved, later):
    class Naming(library.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            state.best_model_checkpoint, state.best_metric = str(tmp_path / "first" / "checkpoint-2"), -1

    expected = weights(plain_job(saved, max_steps=2).ours(tmp_path / "first").model)
    trainer = plain_job(later).ours(tmp_path / "second", callbacks=[Naming()], **BEST)
    assert_same(trainer.model.state_dict(), expected)


@pytest.mark.also_paddleformers
def test_the_best_model_is_loaded_where_the_library_saves_by_itself(tmp_path, own_saves):
    job, best = plain_job("default") if FORMERS else job_of("vera", "default"), FirstIsBest()
    best.assert_loaded(job.ours(tmp_path, callbacks=[best], **own_saves, **BEST))


@pytest.mark.parametrize("name", ALL_FORMATS)
@pytest.mark.parametrize("damage", [lambda path: flip_bit(path, path.stat().st_size * 4), os.unlink])
def test_a_best_model_that_is_damaged_meanwhile_is_an_error(tmp_path, name, damage):
    class Damaging(FirstIsBest):
        def on_save(self, args, state, control, **others):
            if state.global_step == 4:
                damage(weights_file(tmp_path / "checkpoint-2"))

    with pytest.raises(ucx.CheckpointError, match=r"checksum|missing"):
        plain_job(name).ours(tmp_path, callbacks=[Damaging()], **BEST)


if FORMERS:

    @pytest.mark.also_paddleformers
    def test_a_flex_loader_that_writes_nothing_is_noticed(tmp_path, monkeypatch, own_saves):
        monkeypatch.setattr(paddle.distributed, "load_state_dict", lambda *arguments, **named: None)
        with pytest.raises(ucx.CheckpointError, match="checkpoint-2: the library's loader has not filled"):
            plain_job("default").ours(tmp_path, callbacks=[FirstIsBest()], **own_saves, **BEST)


@pytest.mark.parametrize("name", ALL_FORMATS)
@pytest.mark.also_paddleformers
def test_the_delivered_model_has_the_librarys_files_and_their_checksums(tmp_path, name):
    plain_job(name).upstream(tmp_path / "output").save_model(str(tmp_path / "upstream"))
    plain_job(name).ours(tmp_path / "output").save_model(output_dir=tmp_path / "final")
    assert listed(tmp_path / "final") == audit.files_in(tmp_path / "upstream").keys()
    assert not [name for name in os.listdir(tmp_path / "final") if name.startswith(".")]
    assert main(["verify", str(tmp_path / "final")]) == 0
    flip_bit(weights_file(tmp_path / "final"), 70_000)
    assert main(["verify", str(tmp_path / "final")]) == 1


def test_the_output_folder_takes_the_model_and_keeps_all_else(tmp_path, monkeypatch):
    trainer = SHORT.ours(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model_state.best.pdparams").write_text("mine")
    before = audit.files_in(tmp_path)
    trainer.save_model()
    trainer.save_state()
    assert before.items() <= audit.files_in(tmp_path).items()
    assert not listed(tmp_path) & before.keys()
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-2"
    with ucx.fast_loading():
        loaded = type(trainer.model).from_pretrained(str(tmp_path), **OPTIONS)
    assert_same(loaded.state_dict(), weights(trainer.model))


@pytest.mark.parametrize("inner", [".", "final"])
def test_a_delivered_model_is_no_checkpoint_to_resume_from(tmp_path, inner):
    untrained(tmp_path).save_model(str(tmp_path / inner))
    assert ucx.latest(tmp_path) is None
    SHORT.ours(tmp_path).save_model(str(tmp_path / "best"))
    (tmp_path / "best").rename(tmp_path / "checkpoint-9")
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-2"


def test_a_checkpoint_that_a_script_saves_after_training_is_complete(tmp_path):
    trainer = SHORT.ours(tmp_path, save_steps=9)
    trainer._save_checkpoint(trainer.model)
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-2"


@pytest.mark.parametrize("old", ALL_FORMATS)
@pytest.mark.parametrize("new", ALL_FORMATS)
@pytest.mark.also_paddleformers
def test_an_older_model_goes_in_any_format_and_passes_on_its_access(tmp_path, old, new):
    untrained(tmp_path / "output", 8, old).save_model(str(tmp_path / "final"))
    for name in audit.files_in(tmp_path / "final"):
        (tmp_path / "final" / name).chmod(0o640)
    for folder in "final", "empty":
        untrained(tmp_path / "output", 7, new).save_model(str(tmp_path / folder))
    stored, written = (
        set(filter(filenames.has_tensors, listed(tmp_path / name))) for name in ("final", "empty")
    )
    assert stored == set(filter(filenames.has_tensors, audit.files_in(tmp_path / "final")))
    if FORMERS and (old == "default") != (new == "default"):  # from_pretrained reads no flex_checkpoint
        assert stored > written
    else:
        assert stored == written
        assert {(tmp_path / "final" / name).stat().st_mode & 0o777 for name in stored} == {0o640}


def test_a_subclass_sees_the_real_folder_with_the_model_in_it(tmp_path):
    class Uploading(Recording):
        def save_model(self, output_dir=None):
            super().save_model(folder := output_dir or str(tmp_path / "default"))
            with open(f"{folder}/history.txt", "a") as history:
                print(len(ucx.load(folder)), file=history)

    trainer, plain = ucx.attach(Job(kind=Uploading).trainer(tmp_path)), library.Trainer.save_model
    trainer.save_model()
    trainer.save_model()
    assert (tmp_path / "default" / "history.txt").read_text() == 2 * f"{len(trainer.model.state_dict())}\n"
    assert listed(tmp_path / "default")
    assert library.Trainer.save_model is plain


@pytest.mark.parametrize("name", ALL_FORMATS)
@pytest.mark.also_paddleformers
def test_a_base_model_stays_beside_its_adapter(tmp_path, name):
    base = build_model()
    base.save_pretrained(str(tmp_path), safe_serialization=True)
    untrained(tmp_path / "output", name=name, lora=True).save_model(str(tmp_path))
    ucx.load_into(loaded := build_model(seed=8), tmp_path, **{"strict": False} if FORMERS else {})
    assert_same(loaded.get_input_embeddings().weight, base.get_input_embeddings().weight.numpy())
    assert {"adapter", "flex"} & set(map(filenames.role_of, listed(tmp_path)))


def test_a_checkpoint_or_a_protected_model_is_not_written_over(tmp_path):
    trainer = SHORT.ours(tmp_path, save_steps=1)
    trainer.save_model(str(tmp_path / "checkpoint-2"))  # which holds the same weights
    trainer.save_model(str(tmp_path / "final"))
    next((tmp_path / "final").glob("*.safetensors")).chmod(0o444)
    before = audit.files_in(tmp_path)
    for folder, cause in ("checkpoint-1", "a checkpoint to resume from"), ("final", "write-protected"):
        with pytest.raises(ucx.CheckpointError, match=cause):
            trainer.save_model(str(tmp_path / folder))
    assert audit.files_in(tmp_path) == before


@pytest.mark.parametrize("stride", slow_except([1, 6], 6))
def test_a_kill_at_any_moment_leaves_a_complete_model(tmp_path, stride):
    old, new, final = untrained(tmp_path / "output", 8), untrained(tmp_path / "output"), tmp_path / "final"
    loaded, outcomes = build_model(), set()
    for moment in count(1, stride):
        old.save_model(str(final))
        assert not [name for name in os.listdir(final) if name.startswith(".")]
        was_killed = in_child(lambda: new.save_model(str(final)), kill_at=moment)
        is_unfinished = (final / UNFINISHED).exists()
        if is_unfinished:
            with pytest.raises(ucx.CheckpointError, match=f"complete copy in {final / NEW_MODEL}"):
                ucx.load_into(loaded, final)
        ucx.load_into(loaded, final / NEW_MODEL if is_unfinished else final)
        is_new = np.array_equal(
            *(model.get_input_embeddings().weight.numpy() for model in (loaded, new.model))
        )
        assert_same(loaded.state_dict(), weights((new if is_new else old).model))
        outcomes.add(is_new)
        if not was_killed:
            break
    assert is_new
    assert outcomes == {False, True}


def test_a_callback_may_deliver_during_training(tmp_path):
    class Delivering(library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            trainers[0].save_model(str(tmp_path / "export"))
            trainers[0].save_model(str(tmp_path / "output" / f"checkpoint-{state.global_step}" / "export"))

    def prepare(trainer):
        trainers.append(ucx.attach(trainer))
        trainer.add_callback(Delivering())

    trainers = []
    SHORT.run(prepare, tmp_path / "output")
    assert ucx.latest(tmp_path / "output").name == "checkpoint-2"
    for folder in tmp_path / "export", tmp_path / "output" / "checkpoint-2" / "export":
        ucx.load_into(loaded := build_model(seed=8), folder)
        assert listed(folder)
        assert_same(loaded.state_dict(), weights(trainers[0].model))


def test_a_run_may_start_from_a_delivered_adapter_on_its_base_alone(tmp_path):
    trained = job_of("lora").ours(tmp_path / "first")
    trained.save_model(str(tmp_path / "final"))
    shutil.rmtree(tmp_path / "first")
    anew = {"ignore_load_lr_and_optim": True, "learning_rate": 0.0}
    started = job_of("lora").ours(tmp_path / "second", tmp_path / "final", **anew)
    assert_same(logits(started.model), logits(trained.model))
    assert not np.array_equal(logits(started.model), logits(build_adapter("lora")))
    with pytest.raises(ucx.CheckpointError, match="other frozen weights"):
        job_of("lora", base_seed=8).ours(tmp_path / "third", tmp_path / "final", **anew)
