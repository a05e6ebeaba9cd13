"""Trainers under `paddle-ucx run`. Its patches are made in this process, and undone after each test."""

import shutil
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx._util import patching
from paddle_ucx._util.run_options import RunOptions
from paddle_ucx.integrations import attach_all, run_remote
from paddle_ucx.integrations.run_records import StartRecord, TrainCalls
from tests.integrations import layouts, pausing, unedited_job
from tests.integrations.runs import (
    FORMERS,
    LIBRARY,
    Job,
    Recording,
    assert_continues,
    build_model,
    checkpoints,
    library,
)
from tests.integrations.test_hook_points import Replacements
from tests.launching import runs_on
from tests.processes import ROOT
from tests.samples import assert_same
from tests.state.jobs import weights

pytestmark = pytest.mark.mainly_paddlenlp
JOB = Job({"max_steps": 5, "save_steps": 2})
starts = count()
slow = partial(pytest.param, marks=pytest.mark.slow)


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def start(monkeypatch):
    """A function that runs a script as a new start of the command would, and kills it before a step."""
    import_module(f"{LIBRARY}.peft.lora.lora_model")
    with monkeypatch.context() as recording:

        def replace(owner, **attributes):
            for name, value in attributes.items():
                monkeypatch.setattr(owner, name, value)

        recording.setattr(patching, "replace", replace)
        attach_all.install.__wrapped__(LIBRARY)

    def start(script, *arguments, killed_at=None, is_same_start=False, **named):
        steps, upstream = count(), library.Trainer.training_step

        def training_step(*arguments):
            if next(steps) == killed_at:
                raise Killed
            return upstream(*arguments)

        start_id = attach_all._calls.start_id if is_same_start else str(next(starts))
        monkeypatch.setattr(attach_all, "_calls", TrainCalls(start_id))
        ending = nullcontext() if killed_at is None else pytest.raises(Killed)
        with monkeypatch.context() as patch, paddle.utils.unique_name.guard(), ending:
            patch.setattr(library.Trainer, "training_step", training_step)
            return script(*arguments, **named)

    return start


def script(output, *resume, kind=Recording, **arguments):
    trainer = Job(JOB.arguments, kind=kind).trainer(output, **arguments)
    trainer.train(*resume)
    return trainer


def like_the_libraries(output, **arguments):
    return unedited_job.main(output, **JOB.arguments | arguments)


def steps_of(trainer):
    return [step for step, _ in trainer.losses]


@pytest.mark.parametrize("resume", [(), slow((None,)), (True,)], ids=str)
def test_a_restart_continues_whatever_train_is_given(start, tmp_path, resume):
    uninterrupted = start(script, tmp_path / "a", *resume)
    assert steps_of(uninterrupted) == [0, 1, 2, 3, 4]
    start(script, tmp_path / "b", *resume, killed_at=3)
    assert_continues(start(script, tmp_path / "b", *resume), uninterrupted, 2)


@pytest.mark.also_paddleformers
@pytest.mark.parametrize("overwrites", [False, slow(True)])
def test_a_script_like_the_libraries_survives_each_kill_and_ends_once(start, tmp_path, overwrites):
    uninterrupted, output = start(like_the_libraries, tmp_path / "a"), tmp_path / "b"
    options = {"overwrite_output_dir": overwrites}
    start(like_the_libraries, output, killed_at=1, **options)
    (output / "log.txt").touch()
    start(like_the_libraries, output, killed_at=3, **options)
    (output / "checkpoint-2" / "ucx_manifest.json").rename(output / "checkpoint-2" / "ucx_unfinished")
    assert library.get_last_checkpoint(str(output)) is None
    start(like_the_libraries, output, killed_at=3, **options)
    assert_continues(start(like_the_libraries, output, **options), uninterrupted, 2)
    assert_continues(start(like_the_libraries, output, **options), uninterrupted, 5)
    assert (output / "ucx_manifest.json").exists()


def test_a_shell_script_that_gets_sigterm_loses_no_step(start, tmp_path):
    (tmp_path / "job.sh").write_text(f'"{sys.executable}" "{unedited_job.__file__}" "$@"; touch next')
    pausing.run(tmp_path, "job.sh", "b", pause_at=3)
    [saved] = checkpoints(tmp_path / "b")
    resumed = start(unedited_job.main, tmp_path / "b", max_steps=14)
    assert_continues(
        resumed, start(unedited_job.main, tmp_path / "a", max_steps=14), int(saved.rpartition("-")[2])
    )
    assert steps_of(resumed)[0] >= 3
    assert not (tmp_path / "next").exists()


def test_a_folder_with_files_of_others_is_still_refused_by_the_script(start, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="is not empty"):
        start(like_the_libraries, tmp_path)


def test_overwrite_output_dir_neither_continues_nor_replaces_another_experiment(start, tmp_path):
    start(script, tmp_path, killed_at=3)
    with pytest.raises(ucx.CheckpointError, match="a run with another 'learning_rate'"):
        start(script, tmp_path, overwrite_output_dir=True, learning_rate=0.5)
    shutil.rmtree(tmp_path / ".ucx-run")
    with pytest.raises(ucx.CheckpointError, match="not saved under paddle-ucx run"):
        start(script, tmp_path, overwrite_output_dir=True)
    assert steps_of(start(script, tmp_path)) == [2, 3, 4]


@pytest.mark.parametrize("option", [slow(None), "ignore_load_lr_and_optim", slow("ignore_data_skip")])
@pytest.mark.parametrize("place", ["elsewhere", "in output_dir"])
def test_only_the_first_start_begins_from_a_fixed_checkpoint(start, tmp_path, option, place):
    start(like_the_libraries, tmp_path / "base", save_steps=1, max_steps=2)

    def job(name, **more):
        output = base = tmp_path / name
        if place == "elsewhere":
            base = tmp_path / "base"
        elif not output.exists():
            shutil.copytree(tmp_path / "base", output)
        more |= {option: True} if option else {}
        fixed = str(base / "checkpoint-1")
        return start(like_the_libraries, output, resume_from_checkpoint=fixed, save_steps=3, **more)

    uninterrupted = job("a")
    first = 0 if option == "ignore_load_lr_and_optim" else 1
    assert steps_of(uninterrupted)[0] == first
    job("b", killed_at=1)  # before its first save
    job("b", killed_at=4 - first)
    assert_continues(job("b"), uninterrupted, 3)


@pytest.mark.slow
def test_a_path_in_the_script_that_was_the_newest_at_first_rolls_nothing_back(start, tmp_path):
    start(script, tmp_path, killed_at=3)
    start(script, tmp_path, tmp_path / "checkpoint-2", killed_at=2)
    assert steps_of(start(script, tmp_path, tmp_path / "checkpoint-2")) == [4]


def test_a_run_from_another_checkpoint_is_refused_and_a_mistyped_one_changes_nothing(start, tmp_path):
    start(script, tmp_path / "base")
    first, other, output = tmp_path / "base/checkpoint-2", tmp_path / "base/checkpoint-4", tmp_path / "out"
    start(script, output, first, killed_at=2)
    with pytest.raises(ucx.CheckpointError, match="not known to have started from"):
        start(script, output, other)
    with pytest.raises(ucx.CheckpointError, match="checkpoint-77"):
        start(script, output, output / "checkpoint-77")
    assert steps_of(start(script, output, first)) == [4]


def test_an_option_that_is_added_later_holds_until_the_next_save(start, tmp_path):
    start(script, tmp_path, killed_at=4)
    start(script, tmp_path, ignore_load_lr_and_optim=True, killed_at=1)
    start(script, tmp_path, ignore_load_lr_and_optim=True, killed_at=3)
    assert steps_of(start(script, tmp_path, ignore_load_lr_and_optim=True)) == [2, 3, 4]


@pytest.mark.slow
def test_an_added_option_does_not_bring_the_first_starts_back(start, tmp_path):
    start(script, tmp_path, max_steps=1)
    first = {"resume_from_checkpoint": str(tmp_path / "checkpoint-1"), "ignore_load_lr_and_optim": True}
    start(like_the_libraries, tmp_path, killed_at=3, **first)
    assert steps_of(start(like_the_libraries, tmp_path, ignore_data_skip=True, **first)) == [2, 3, 4]


@pytest.mark.slow
def test_a_run_that_saves_nothing_says_that_it_begins_anew(start, tmp_path, caplog):
    start(like_the_libraries, tmp_path, save_strategy="no").save_state()
    assert checkpoints(tmp_path) == []
    assert steps_of(start(like_the_libraries, tmp_path, save_strategy="no")) == [0, 1, 2, 3, 4]
    assert "An earlier start has left no checkpoint" in caplog.text


def test_version_1_of_the_records_is_read(monkeypatch):
    folder = ROOT / "tests" / "data" / "run" / "v1"
    record = StartRecord.read(folder)
    assert (record.checkpoint, record.goes_back) == ("output/checkpoint-2", True)
    monkeypatch.setattr(sys, "argv", ["second.py"])
    assert TrainCalls("another").earlier_folders(folder) == [folder]


def two_trainers(output):
    first = script(output)
    between = weights(first.model)
    return between, script(output, learning_rate=0.1)


def two_calls(output):
    trainer = script(output, lr_scheduler_type="constant")
    between, trainer.args.max_steps = weights(trainer.model), 9
    trainer.train(resume_from_checkpoint=library.get_last_checkpoint(str(output)))
    return between, trainer


@pytest.mark.parametrize(("stages", "step"), [slow(two_trainers, 2), (two_calls, 8)])
def test_each_call_of_train_continues_its_own_run(start, tmp_path, stages, step):
    between, uninterrupted = start(stages, tmp_path / "a")
    start(stages, tmp_path / "b", killed_at=3)
    start(stages, tmp_path / "b", killed_at=6)
    again, resumed = start(stages, tmp_path / "b")
    assert all((again[key] == between[key]).all() for key in between)
    assert_continues(resumed, uninterrupted, step)
    assert checkpoints(tmp_path / "b") == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    assert ucx.latest(tmp_path / "b/train-2").name == f"checkpoint-{resumed.state.max_steps}"


@pytest.mark.slow
def test_two_scripts_of_one_command_have_their_own_runs_also_if_one_is_tried_again(
    start, tmp_path, monkeypatch
):
    def stage(name, **named):
        monkeypatch.setattr(sys, "argv", [name])
        return start(script, tmp_path, **named)

    stage("first.py", killed_at=3)
    assert steps_of(stage("first.py", is_same_start=True)) == [2, 3, 4]
    stage("second.py", is_same_start=True, killed_at=3)
    assert steps_of(stage("second.py")) == [2, 3, 4]  # a shell script that skips what is done
    assert steps_of(stage("first.py")) == []


@pytest.mark.slow
def test_a_script_may_skip_a_call_that_is_done(start, tmp_path):
    trainers = []

    def stages(skips_first):
        if not skips_first:
            script(tmp_path)
        trainers.append(script(tmp_path, max_steps=6))

    for skips_first, killed_at in (False, 8), (True, None):
        start(stages, skips_first, killed_at=killed_at)
    assert steps_of(*trainers) == [2, 3, 4, 5]


class WithoutArgument(Recording):
    def train(self):
        return super().train()


class Forgetful(Recording):
    def train(self, resume_from_checkpoint=None):
        return super().train()


class PassingBy(Recording):
    def fit(self):
        return super().train()


@pytest.mark.parametrize("kind", [WithoutArgument, slow(Forgetful), PassingBy])
def test_a_subclass_cannot_lose_the_checkpoint(start, tmp_path, kind):
    def job(output):
        trainer = Job(JOB.arguments, kind=kind).trainer(output)
        trainer.fit() if kind is PassingBy else trainer.train()
        return trainer

    uninterrupted = start(job, tmp_path / "a")
    start(job, tmp_path / "b", killed_at=3)
    assert_continues(start(job, tmp_path / "b"), uninterrupted, 2)
    assert (tmp_path / "b/checkpoint-4/ucx_manifest.json").exists()


def test_a_subclass_that_would_begin_anew_or_mix_two_runs_is_stopped(start, tmp_path):
    class OwnLoop(Recording):
        def train(self):
            self.training_step(self.model, next(iter(self.get_train_dataloader())))

    class Twice(Recording):
        def train(self):
            super().train()
            super().train()

    with pytest.raises(ucx.TrainerError, match="calls the library's train twice"):
        start(script, tmp_path, kind=Twice)
    with pytest.raises(ucx.TrainerError, match="it begins at step 0, and not from"):
        start(script, tmp_path, kind=OwnLoop)


def test_where_the_library_saves_by_itself_a_restart_continues_too(start, tmp_path, own_saves):
    start(script, tmp_path, killed_at=3, **own_saves)
    (tmp_path / "checkpoint-3").mkdir()
    assert steps_of(start(script, tmp_path, **own_saves)) == [2, 3, 4]


@pytest.mark.parametrize("way", ["output_dir", slow("option"), slow("attach")])
def test_a_restart_on_an_empty_disk_continues_from_a_url(start, tmp_path, s3, monkeypatch, way):
    def two_calls(output):
        trainer = JOB.trainer(f"{s3.url}/run" if way == "output_dir" else output)
        if way == "attach":
            ucx.attach(trainer, remote=f"{s3.url}/run")
        trainer.train()
        trainer.args.max_steps = 3
        trainer.train()
        return trainer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        attach_all, "_options", RunOptions(remote=f"{s3.url}/run" if way == "option" else None)
    )
    for name, killed_at, steps in ("a", 3, None), ("b", 5, None), ("c", None, [2]), ("a", None, []):
        (tmp_path / f"tmp-{name}").mkdir(exist_ok=True)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / f"tmp-{name}"))
        trainer = start(two_calls, tmp_path / name / "output", killed_at=killed_at)
        assert killed_at or steps_of(trainer) == steps
    assert ucx.latest(f"{s3.url}/run/train-2") == f"{s3.url}/run/train-2/checkpoint-3"
    assert not [path for path in tmp_path.glob("s3:/**/*") if path.is_file()]


def test_a_search_of_the_working_folder_does_not_roll_the_url_back(start, tmp_path, s3, monkeypatch):
    def searching():
        train = (trainer := JOB.trainer(f"{s3.url}/run")).train
        train(max(Path(trainer.args.output_dir).glob("checkpoint-*"), default=None))
        return trainer

    monkeypatch.chdir(tmp_path)
    for node, killed_at in ("a", 3), ("b", 2), ("a", None):
        (tmp_path / node).mkdir(exist_ok=True)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / node))
        trainer = start(searching, killed_at=killed_at)
    assert steps_of(trainer) == [4]


def test_each_output_dir_of_a_command_has_its_own_folder_at_the_remote(start, tmp_path, s3, monkeypatch):
    def folds(root, names):
        trainers = []
        for name in names:
            with paddle.utils.unique_name.guard():
                trainers.append(script(root / name, max_steps=3, learning_rate=0.01 * len(name)))
            trainers[-1].save_model()
        return trainers

    monkeypatch.setattr(attach_all, "_options", RunOptions(remote=(url := f"{s3.url}/run")))
    start(folds, tmp_path / "a", ["first", "second"], killed_at=5)
    [second] = start(folds, tmp_path / "b", ["second"])  # on a new node, and without what is done
    assert steps_of(second) == [2]
    first, again = start(folds, tmp_path / "c", ["first", "second"])
    assert steps_of(first) == steps_of(again) == []
    for trainer, folder in (first, url), (second, f"{url}/second"):
        model = JOB.trainer(tmp_path / "other", seed=9).model
        ucx.load_into(model, folder)
        assert_same(model.state_dict(), weights(trainer.model))
    with pytest.raises(ucx.TrainerError, match="may or may not be the same run"):
        start(folds, tmp_path / "d", ["third"])


def test_output_dirs_of_one_name_are_told_apart(tmp_path):
    def place(start_id, output_dir):
        return run_remote.place(start_id, tmp_path, Path(output_dir)).relative_to(tmp_path).as_posix()

    assert [place("1", f"/a/{fold}/out") for fold in "xy"] == [".", "y/out"]
    assert [place("2", f"/b/{fold}/out") for fold in "yx"] == ["y/out", "."]
    with pytest.raises(ucx.TrainerError, match="may or may not be the same run"):
        place("3", "/b/z/out")
    assert [place("4", f"/c/{name}") for name in ("y/out", "new")] == ["y/out", "new"]


def test_the_outputs_of_version_1_are_read():
    assert run_remote.read(ROOT / "tests/data/run/v1") == {
        ".": {"output_dir": "/data/fold0", "start_id": "0123456789abcdef"},
        "fold1": {"output_dir": "/data/fold1", "start_id": "0123456789abcdef"},
    }


@runs_on(slow=[layouts.DATA])
def test_a_restart_continues_though_the_first_nodes_disk_is_new(start, tmp_path):
    start(script, tmp_path / f"disk{paddle.distributed.get_rank()}", killed_at=3)
    assert steps_of(start(script, tmp_path / f"disk{2 - paddle.distributed.get_rank()}")) == [2, 3, 4]


def test_the_options_reach_attach_and_a_script_keeps_its_own_arguments(start, tmp_path, monkeypatch):
    def attaching(**named):
        trainer = JOB.trainer(tmp_path)
        ucx.attach(trainer, **named).train()

    start(attaching, state={"extra": paddle.nn.Linear(1, 1)}, killed_at=3)
    with pytest.raises(ucx.CheckpointError, match=r"unused_state.* that is --allow WORD"):
        start(script, tmp_path)
    monkeypatch.setattr(attach_all, "_options", RunOptions(allow=["unused_state"]))
    with pytest.raises(ucx.CheckpointError, match=r"drop that state\.$"):
        start(attaching)
    assert steps_of(start(script, tmp_path)) == [2, 3, 4]


@pytest.mark.also_paddleformers
@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_from_pretrained_checks_checksums_with_and_without_a_block(start, tmp_path, lora):
    trainer = Job(model={"lora": lora}).trainer(tmp_path)
    trainer.save_model()
    options = {"load_checkpoint_format": "unified_checkpoint"} if FORMERS and not lora else {}

    def load():
        return type(trainer.model).from_pretrained(*[build_model()] * lora, str(tmp_path), **options)

    with ucx.fast_loading():
        assert_same(load().state_dict(), weights(trainer.model))
    assert_same(load().state_dict(), weights(trainer.model))
    [file] = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        load()


@pytest.mark.slow
def test_it_replaces_only_what_the_table_lists(start, tmp_path):
    replacements = Replacements()
    with replacements.noted():
        start(two_calls, tmp_path, killed_at=6)
        start(two_calls, tmp_path)
    assert not replacements.unlisted()
