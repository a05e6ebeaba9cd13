"""Others that write into a trainer's checkpoints: callbacks, earlier runs and a second job."""

import os
import shutil
from pathlib import Path

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import audit, manifest
from tests import faults
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import FORMATS, Job, Rotating, assert_continues, checkpoints, library

pytestmark = pytest.mark.mainly_paddlenlp


@pytest.fixture(scope="module", params=slow_except(FORMATS, MAIN_FORMAT))
def job(request):
    return Job(FORMATS[request.param] | {"max_steps": 3}, kind=Rotating)


@pytest.fixture(scope="module")
def uninterrupted(job, tmp_path_factory):
    return job.ours(tmp_path_factory.mktemp("uninterrupted"))


def writing(event, write):
    def method(self, args, state, control, model=None, **others):
        write(Path(args.output_dir, f"checkpoint-{state.global_step}"), model)

    return type("Writing", (library.TrainerCallback,), {event: method})()


def callback_state(folder, model):
    paddle.save(paddle.ones([4]), str(folder / "ema_state" / "0_0.distcp"))
    (folder / "mine.json").write_text("{}")


def export(folder, model):
    model.save_pretrained(str(folder), safe_serialization=True)


def export_other_weights(folder, model):
    """As a moving average is exported."""
    parameter = model.parameters()[-2]
    before = parameter.numpy()
    parameter.set_value(before + 1)
    model.save_pretrained(str(folder))
    parameter.set_value(before)


def assert_covers_everything(folder):
    committed = manifest.read(folder)
    assert committed.files.keys() == audit.files_in(folder).keys()
    audit.check(committed, committed.files)


@pytest.mark.parametrize(
    ("event", "write"),
    [
        ("on_step_end", callback_state),
        ("on_save", callback_state),
        pytest.param("on_save", export, marks=pytest.mark.slow),
        ("on_save", export_other_weights),
        pytest.param("on_save", ucx.save, marks=pytest.mark.slow),
    ],
)
@pytest.mark.also_paddleformers
def test_a_callbacks_files_are_covered_and_the_checkpoint_resumes(job, uninterrupted, tmp_path, event, write):
    written = set()

    def write_and_note(folder, model):
        before = audit.files_in(folder) if folder.exists() else {}
        write(folder, model)
        if folder.name == "checkpoint-2":
            changed = dict(audit.files_in(folder).items() - before.items())
            written.update(
                (folder / name).read_bytes() for name in changed if not name.endswith("config.json")
            )

    job.ours(tmp_path, callbacks=[writing(event, write_and_note)], max_steps=3)
    folder = tmp_path / "checkpoint-2"
    assert_covers_everything(folder)
    assert set() < written <= {(folder / name).read_bytes() for name in manifest.read(folder).files}
    assert_continues(job.ours(tmp_path / "resumed", folder), uninterrupted, 2)


@pytest.mark.parametrize("error", slow_except([SystemExit, KeyboardInterrupt, ValueError], ValueError))
def test_a_callbacks_files_are_covered_if_it_ends_the_job(job, uninterrupted, tmp_path, error):
    def export_and_stop(folder, model):
        export(folder, model)
        raise error

    with pytest.raises(error):
        job.ours(tmp_path, callbacks=[writing("on_save", export_and_stop)])
    assert_covers_everything(tmp_path / "checkpoint-1")
    assert_continues(job.ours(tmp_path, True), uninterrupted, 1)


def test_a_kill_in_on_save_comes_before_the_rotation(job, uninterrupted, tmp_path):
    def spoil_and_die(folder, model):
        if folder.name == "checkpoint-2":
            (folder / "scheduler.pdparams").unlink()
            os._exit(0)

    faults.in_child(
        lambda: job.ours(tmp_path, callbacks=[writing("on_save", spoil_and_die)], save_total_limit=1)
    )
    assert_continues(job.ours(tmp_path, True), uninterrupted, 1)


@pytest.mark.parametrize("write", slow_except([export, callback_state], export))
@pytest.mark.parametrize("wish", slow_except([ucx.latest, library.get_last_checkpoint], ucx.latest))
def test_even_the_first_checkpoint_outlasts_a_kill_in_on_save(job, uninterrupted, tmp_path, write, wish):
    faults.in_child(
        lambda: job.ours(tmp_path, callbacks=[writing("on_save", lambda *both: (write(*both), os._exit(0)))])
    )
    assert_continues(job.ours(tmp_path, wish(str(tmp_path))), uninterrupted, 1)
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert_continues(job.ours(tmp_path / "again", tmp_path / "checkpoint-1"), uninterrupted, 1)


def test_an_export_before_the_save_does_not_hide_one_after_it(job, uninterrupted, tmp_path):
    job.ours(
        tmp_path, callbacks=[writing(event, export_other_weights) for event in ("on_step_end", "on_save")]
    )
    assert_continues(job.ours(tmp_path / "resumed", tmp_path / "checkpoint-2"), uninterrupted, 2)


@pytest.mark.also_paddleformers
def test_a_step_may_be_saved_twice_over_an_older_runs(job, tmp_path):
    class SavingAgain(library.TrainerCallback):
        def on_epoch_end(self, args, state, control, **others):
            control.should_save = True

    for _ in range(2):
        job.ours(tmp_path, callbacks=[SavingAgain(), writing("on_step_end", callback_state)], max_steps=1)
        assert_covers_everything(tmp_path / "checkpoint-1")
        assert (tmp_path / "checkpoint-1" / "ema_state" / "0_0.distcp").exists()


def test_subfolders_keep_their_mode(job, tmp_path):
    for mode in None, 0o700:
        job.ours(tmp_path, callbacks=[writing("on_step_end", callback_state)], max_steps=1)
        inner = [path for path in (tmp_path / "checkpoint-1").iterdir() if path.is_dir()]
        assert mode is None or {path.stat().st_mode & 0o777 for path in inner} == {mode}
        for path in inner:
            path.chmod(0o700)


def test_a_callback_may_move_the_checkpoint_away(job, tmp_path):
    (tmp_path / "archive").mkdir()
    job.ours(
        tmp_path, callbacks=[writing("on_save", lambda folder, _: shutil.move(folder, tmp_path / "archive"))]
    )
    assert checkpoints(tmp_path) == []
    assert ucx.latest(tmp_path / "archive").name == "checkpoint-3"


@pytest.mark.parametrize("old_format", FORMATS)
@pytest.mark.parametrize("run", slow_except([Job.upstream, Job.ours], Job.ours))
@pytest.mark.also_paddleformers
def test_a_save_over_another_runs_leaves_none_of_its_state(job, tmp_path, run, old_format):
    old_callback = writing(
        "on_save", lambda folder, _: paddle.save(1, str(folder / "ema_state" / "1_0.distcp"))
    )
    old = Job(FORMATS[old_format] | {"max_steps": 1})
    old.run(
        lambda trainer: (ucx.attach(trainer) if run is Job.ours else trainer).add_callback(old_callback),
        tmp_path / "a",
    )
    (tmp_path / "a" / "checkpoint-1" / "notes.txt").touch()
    for name in "a", "b":
        job.ours(
            tmp_path / name,
            callbacks=[writing("on_step_end", callback_state)],
            max_steps=1,
            ignore_save_lr_and_optim=True,
        )
    replaced, fresh = (manifest.read(tmp_path / name / "checkpoint-1") for name in ("a", "b"))
    assert replaced.files.keys() == fresh.files.keys() > {"ema_state/0_0.distcp", "mine.json"}
    extra = audit.files_in(replaced.folder).keys() - fresh.files.keys()
    assert extra - {"generation_config.json"} == {"notes.txt"}
    assert checkpoints(tmp_path / "a") == ["checkpoint-1"]


def test_a_second_job_is_refused_before_it_trains(job, uninterrupted, tmp_path):
    def second_job():
        trainer = ucx.attach(job.trainer(tmp_path))
        for write in trainer.train, lambda: ucx.save(tmp_path / "checkpoint-9", trainer.model):
            with pytest.raises(ucx.CheckpointError, match="another job is saving there"):
                write()
        assert trainer.losses == []

    def start_it(folder, model):
        if folder.name == "checkpoint-0":
            faults.in_child(second_job)

    assert_continues(job.ours(tmp_path, callbacks=[writing("on_step_begin", start_it)]), uninterrupted, 0)
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
