"""Where a restarted trainer continues, and what it refuses to continue from."""

import errno
import os
import shutil
import signal
from dataclasses import replace

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import filenames
from paddle_ucx.cli import main
from tests import faults
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    FORMATS,
    FORMERS,
    Job,
    Recording,
    Samples,
    assert_continues,
    build_model,
    checkpoints,
    collate,
    library,
)
from tests.samples import assert_same
from tests.state.jobs import flip_bit, weights

pytestmark = pytest.mark.mainly_paddlenlp


@pytest.fixture(scope="module", params=slow_except(FORMATS, MAIN_FORMAT))
def finished(request, tmp_path_factory):
    job = Job(FORMATS[request.param] | {"max_steps": 3})
    return job, job.ours(output := tmp_path_factory.mktemp("uninterrupted")), output


@pytest.fixture
def job(finished):
    return finished[0]


@pytest.fixture
def uninterrupted(finished):
    return finished[1]


@pytest.fixture
def output(finished, tmp_path):
    """As after a kill in the third step."""
    shutil.rmtree(shutil.copytree(finished[2], tmp_path / "output") / "checkpoint-3")
    return tmp_path / "output"


def files(folder, is_wanted):
    paths = [
        path for path in folder.rglob("*") if path.is_file() and is_wanted(str(path.relative_to(folder)))
    ]
    return sorted(paths, key=lambda path: -path.stat().st_size)


def flip(folder, is_wanted=filenames.is_model_state):
    path = files(folder, is_wanted)[0]
    flip_bit(path, 4 * path.stat().st_size)


@pytest.mark.also_paddleformers
def test_the_readmes_lines_survive_kills_with_the_librarys_default_arguments(tmp_path):
    class Preempting(library.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    def train(output):
        needed_on_a_cpu = {"amp_master_grad": False} if FORMERS else {}
        args = library.TrainingArguments(
            str(output), device="cpu", max_steps=7, save_steps=2, report_to=[], **needed_on_a_cpu
        )
        with paddle.utils.unique_name.guard():
            trainer = library.Trainer(
                model=build_model(),
                args=args,
                train_dataset=Samples(40),
                data_collator=collate,
                callbacks=[Preempting()],
            )
            ucx.attach(trainer)
            trainer.train(resume_from_checkpoint=ucx.latest(output))
        return trainer.model.state_dict()

    for kill_at in 1, 3, 6:  # noqa: B007
        assert faults.in_child(lambda: train(tmp_path / "killed"))
    kill_at = None
    assert ucx.latest(tmp_path / "killed").name == "checkpoint-4"
    assert_same(train(tmp_path / "killed"), weights(train(tmp_path / "uninterrupted")))


def test_edits_of_the_configuration_and_the_tokenizer_change_nothing(job, uninterrupted, tmp_path, capsys):
    class Tokenizer:
        def save_pretrained(self, folder):
            for name in "tokenizer_config.json", "tokenizer.model", "vocab.txt", "generation_config.json":
                with open(f"{folder}/{name}", "w") as file:
                    file.write('{"length": 2048}')

    job.run(lambda trainer: setattr(ucx.attach(trainer), "tokenizer", Tokenizer()), tmp_path)
    folder = tmp_path / "checkpoint-2"
    shutil.rmtree(tmp_path / "checkpoint-3")
    for path in folder.glob("*config.json"):
        path.write_text(path.read_text().replace("2048", "4096").replace("16", "61"))
    (folder / "tokenizer.model").unlink()
    os.truncate(folder / "vocab.txt", 3)
    assert ucx.latest(tmp_path) == folder
    assert main(["verify", str(folder)]) == 0
    assert "vocab.txt was edited" in capsys.readouterr().out
    assert_continues(job.ours(tmp_path, True), uninterrupted, 2)


def test_true_neither_starts_anew_nor_goes_back_for_an_io_error(job, output):
    with (
        faults.failing("preadv", files(output / "checkpoint-2", filenames.is_model_state)[0], errno.EIO),
        pytest.raises(ucx.CheckpointError, match="reading failed"),
    ):
        job.ours(output, True)
    for step in 1, 2:
        flip(output / f"checkpoint-{step}")
    with pytest.raises(ucx.CheckpointError, match="none of its checkpoints"):
        job.ours(output, True)
    assert checkpoints(output) == ["checkpoint-1", "checkpoint-2"]


class KilledWhileSaving(Recording):
    def save_model(self, *arguments, **named):
        super().save_model(*arguments, **named)
        self.die()

    def die(self):
        os._exit(0)


class InterruptedWhileSaving(KilledWhileSaving):
    """As good as a kill for a trainer that is not attached, whose loader's threads do not survive a fork."""

    def die(self):
        raise KeyboardInterrupt


@pytest.mark.parametrize("was_attached", [True, False])
@pytest.mark.also_paddleformers
def test_an_unfinished_save_that_the_script_has_picked_is_skipped(job, uninterrupted, output, was_attached):
    if was_attached:
        faults.in_child(lambda: replace(job, kind=KilledWhileSaving).ours(output, True))
    else:
        with pytest.raises(KeyboardInterrupt):
            replace(job, kind=InterruptedWhileSaving).upstream(output, save_steps=3)
    picked = library.get_last_checkpoint(str(output))
    assert picked.endswith("checkpoint-3")
    with pytest.raises(ucx.CheckpointError):
        job.ours(output / "another run", picked)
    assert_continues(job.ours(output, picked), uninterrupted, 2)
    assert checkpoints(output) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


def test_if_it_was_the_first_save_the_run_starts_anew(job, uninterrupted, tmp_path):
    faults.in_child(lambda: replace(job, kind=KilledWhileSaving).ours(tmp_path))
    trainer = ucx.attach(job.trainer(tmp_path))
    trainer.train(resume_from_checkpoint=library.get_last_checkpoint(str(tmp_path)))
    assert_continues(trainer, uninterrupted, 0)


def test_after_a_rollback_the_abandoned_run_is_continued_only_on_purpose(job, output):
    job.ours(output, True, max_steps=4)
    job.ours(output, output / "checkpoint-1", max_steps=2)
    assert ucx.latest(output) == output / "checkpoint-2"

    def as_the_libraries_scripts_start(**arguments):
        return job.ours(output, library.get_last_checkpoint(str(output)), **arguments).losses[0][0]

    highest = str(output / "checkpoint-4")
    with pytest.raises(ucx.CheckpointError, match="a rollback has abandoned its run"):
        job.ours(output, highest, max_steps=5)
    assert as_the_libraries_scripts_start(max_steps=3) == 2
    assert as_the_libraries_scripts_start(max_steps=5, resume_from_checkpoint=highest) == 4


@pytest.mark.also_paddleformers
def test_without_its_optimizer_files_a_checkpoint_gives_its_weights(job, uninterrupted, output):
    expected = job.ours(output / "before", output / "checkpoint-2").first_weights
    for step in 1, 2:
        for path in files(output / f"checkpoint-{step}", filenames.is_optimizer_state):
            path.unlink()
    for wish in True, output / "checkpoint-2":
        with pytest.raises(
            ucx.CheckpointError, match=r"optimizer.* are missing.*ignore_load_lr_and_optim=True"
        ):
            job.ours(output, wish)
        started = job.ours(output, wish, ignore_load_lr_and_optim=True, save_steps=9)
        assert_same(started.first_weights, expected)


def test_a_save_of_weights_alone_gets_the_trainers_remedy(job, tmp_path):
    saved = job.ours(tmp_path, ignore_save_lr_and_optim=True)
    with pytest.raises(ucx.CheckpointError, match=r"without an optimizer.*ignore_load_lr_and_optim=True"):
        job.ours(tmp_path, True)
    assert_same(job.ours(tmp_path, True, ignore_load_lr_and_optim=True).first_weights, weights(saved.model))


@pytest.mark.also_paddleformers
def test_a_start_from_the_weights_checks_them_and_nothing_else(job, output):
    flip(output / "checkpoint-1", lambda name: name.startswith("optimizer"))
    job.ours(output / "run", output / "checkpoint-1", ignore_load_lr_and_optim=True, max_steps=1)
    flip(output / "checkpoint-1")
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        job.ours(output / "run", output / "checkpoint-1", ignore_load_lr_and_optim=True)


def test_state_that_was_added_to_a_checkpoint_is_not_read_unchecked(job, output):
    paddle.save({"scale": 1.0}, str(output / "checkpoint-2" / "scaler.pdparams"))
    with pytest.raises(ucx.CheckpointError, match=r"scaler\.pdparams: it was added after"):
        job.ours(output, True)


def test_a_trainer_whose_resume_has_failed_refuses_to_train(tmp_path):
    job = Job({"max_steps": 2}, model={"intermediate_size": 8192})  # more than the header's chunk
    uninterrupted = job.ours(tmp_path)
    flip(tmp_path / "checkpoint-2", filenames.is_optimizer_state)
    trainer = ucx.attach(job.trainer(tmp_path / "again"))
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        trainer.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    for use in trainer.train, lambda: trainer.model.save_pretrained(str(tmp_path / "export")):
        with pytest.raises(ucx.CheckpointError, match="failed midway"):
            use()
    trainer.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert_continues(trainer, uninterrupted, 1)


def with_optimizer(kind=paddle.optimizer.AdamW, chosen=slice(None)):
    class Other(Recording):
        def create_optimizer(self, lr_scheduler=None):
            self.optimizer = kind(self.lr_scheduler, parameters=self.model.parameters()[chosen])
            return self.optimizer

    return {"kind": Other}


class OtherAdamW(paddle.optimizer.AdamW):
    """PaddleFormers' default format takes no optimizer but AdamW."""


CHANGES = {
    "other_optimizer": ({}, with_optimizer(OtherAdamW)),
    "unused_optimizer_state": ({}, with_optimizer(chosen=slice(1, -1))),
    "missing_optimizer_state": (with_optimizer(chosen=slice(1, -1)), {}),
}


@pytest.mark.parametrize("word", CHANGES)
@pytest.mark.also_paddleformers
def test_state_that_cannot_be_restored_is_an_error_until_it_is_allowed(job, tmp_path, word):
    then, now = (replace(job, **change) for change in CHANGES[word])
    then.ours(tmp_path, max_steps=1)
    with pytest.raises(ucx.CheckpointError, match=rf"allow=\['{word}'\] to attach"):
        now.ours(tmp_path, True)
    assert [step for step, _ in now.ours(tmp_path, True, allow=[word]).losses] == [1, 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda trainer: trainer.model.to(dtype="bfloat16"), "rounded from float32 to bfloat16"),
        (lambda trainer: trainer.model.add_sublayer("more", paddle.nn.Linear(1, 1)), "'more.bias'"),
        (lambda trainer: delattr(trainer.model, "lm_head"), "the model lacks 'lm_head.weight'"),
    ],
)
@pytest.mark.also_paddleformers
def test_a_model_that_does_not_fit_is_refused(job, output, change, cause):
    with pytest.raises(ucx.CheckpointError, match=cause):
        job.run(lambda trainer: change(ucx.attach(trainer)), output, True)


def test_a_loss_scale_that_was_not_saved_is_refused(job, output):
    class Scaling(Recording):
        def _wrap_model(self, *arguments, **named):
            wrapped, self.do_grad_scaling = (
                super()._wrap_model(*arguments, **named),
                True,
            )  # the CPU has no fp16
            return wrapped

    with pytest.raises(ucx.CheckpointError, match="no loss scale"):
        replace(job, kind=Scaling).ours(output, True)


def test_reseed_false_is_no_seed(job, output):
    (output / "checkpoint-2" / "ucx_rng_0.json").unlink()
    with pytest.raises(ucx.UcxError, match="missing"):
        job.ours(output, output / "checkpoint-2", reseed=False)


def test_with_a_seed_the_librarys_newest_checkpoint_needs_no_rng_file(tmp_path):
    job = Job({"max_steps": 2})
    job.upstream(tmp_path)
    next(tmp_path.glob("checkpoint-2/rng_state*")).unlink()
    picked, options = library.get_last_checkpoint(str(tmp_path)), {"max_steps": 3, "save_steps": 9}
    assert job.ours(tmp_path, picked, **options).losses[0][0] == 1
    with pytest.warns(RuntimeWarning, match="Reseeding from 3"):
        assert job.ours(tmp_path, picked, reseed=3, **options).losses[0][0] == 2


def test_our_callback_comes_first_and_is_gone_after_training(tmp_path):
    class Watching(library.TrainerCallback):
        def on_train_begin(self, args, state, control, **others):
            seen.extend(trainer.callback_handler.callbacks)

    trainer, seen = ucx.attach(Job({"max_steps": 1}).trainer(tmp_path)), []
    trainer.add_callback(Watching())
    before = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert seen[1:] == before == trainer.callback_handler.callbacks


if FORMERS:

    @pytest.mark.also_paddleformers
    def test_a_bfloat16_job_on_one_device_loads_its_default_format(tmp_path):
        """The CPU has no 16-bit AdamW, so only the argument says bfloat16."""

        class Declared(Recording):
            def _wrap_model(self, *arguments, **named):
                wrapped, self.args.bf16 = super()._wrap_model(*arguments, **named), True
                return wrapped

        job = Job(FORMATS["default"] | {"max_steps": 3}, model={"tie_word_embeddings": True}, kind=Declared)
        uninterrupted = job.ours(tmp_path)
        assert_continues(job.ours(tmp_path, tmp_path / "checkpoint-2"), uninterrupted, 2)
