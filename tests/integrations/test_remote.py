"""Trainers whose checkpoints lie in a real object store, and who resume from it on an empty disk."""

import json
import os
import shutil
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.checkpoint import filenames, history
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.integrations import library_files
from paddle_ucx.state import remote_upload
from tests.integrations import layouts
from tests.integrations.adapters import job_of, load_with_library, logits
from tests.integrations.layouts import MAIN, on_layouts
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    BEST,
    FORMATS,
    FORMERS,
    FirstIsBest,
    Job,
    Recording,
    Samples,
    assert_continues,
    checkpoints,
    library,
    models,
)
from tests.samples import assert_same
from tests.state.jobs import weights

pytestmark = [pytest.mark.mainly_paddlenlp, pytest.mark.usefixtures("temporary")]
slow = pytest.mark.slow
JOB = Job({"max_steps": 6, "save_steps": 2}, lambda: Samples(16, "global"))
ALL_FORMATS = dict(FORMATS)
if FORMERS:
    ALL_FORMATS["pickles"] = FORMATS["default"] | dict.fromkeys(
        ["save_checkpoint_format", "load_checkpoint_format"], "sharding_io"
    )


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """TMPDIR. The working directory is empty too."""
    for name in "tmp", "cwd":
        (tmp_path / name).mkdir(exist_ok=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path / "cwd")
    return tmp_path / "tmp"


@pytest.fixture
def url(s3):
    return f"{s3.url}/run"


@pytest.fixture
def downloads(monkeypatch):
    """The names of the files that were downloaded for the library."""
    names, download = [], library_files.download

    def noting(source, listed, wanted, target):
        names.extend(wanted)
        download(source, listed, wanted, target)

    monkeypatch.setattr(library_files, "download", noting)
    return names


class Killed(Exception):
    pass


class KillAt(library.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **others):
        if state.global_step == self.step:
            raise Killed


def train(job, output, resume=None, callbacks=(), arguments=None, **options):
    def prepare(trainer):
        for callback in callbacks:
            trainer.add_callback(callback)
        ucx.attach(trainer, **options)

    return job.run(prepare, output, resume, **arguments or {})


def killed(step, job, output, resume=None, callbacks=(), **options):
    with pytest.raises(Killed):
        train(job, output, resume, [*callbacks, KillAt(step)], **options)
    current_coordinator().barrier("test")


def saved(folder):
    """The steps of its committed checkpoints, without the abandoned ones."""
    entries = history.entries(storage.as_path(folder))
    return sorted(entry.step for entry in entries if not (entry.is_unfinished or entry.is_abandoned))


def misplaced():
    """The files in the current directory. The empty folder that a trainer makes there goes at the exit."""
    return [path for path in Path().rglob("*") if path.is_file()]


def with_format(name, **arguments):
    return replace(JOB, arguments=JOB.arguments | ALL_FORMATS[name] | arguments)


@pytest.mark.also_paddleformers
@pytest.mark.parametrize(
    ("name", "background"),
    slow_except([(name, way) for name in ALL_FORMATS for way in (False, True)], (MAIN_FORMAT, True)),
)
def test_an_empty_disk_resumes_from_the_remote_and_downloads_no_tensor(
    tmp_path, url, downloads, temporary, name, background
):
    job = with_format(name, save_total_limit=2)
    uninterrupted = job.ours(tmp_path / "uninterrupted", save_strategy="no")
    killed(3, job, tmp_path / "first", remote=url, background=background)
    resumed = train(job, tmp_path / "second", True, remote=url, background=background)
    assert_continues(resumed, uninterrupted, 2)
    assert saved(url) == [4, 6]
    assert "scheduler.pdparams" in downloads
    assert [name for name in downloads if filenames.has_tensors(name) and not name.endswith(".json")] == []
    assert not list(temporary.glob("*/download-*"))


@pytest.mark.also_paddleformers
def test_output_dir_may_be_a_url(tmp_path, s3, url, temporary):
    job = with_format(MAIN_FORMAT, **BEST, save_total_limit=2)
    uninterrupted = job.ours(tmp_path / "uninterrupted", callbacks=[FirstIsBest()])
    killed(5, job, url, callbacks=[FirstIsBest()])
    assert [path.name for path in temporary.glob("*/*/checkpoint-*")] == ["checkpoint-4"]
    shutil.rmtree(temporary)
    temporary.mkdir()
    with pytest.raises(ucx.TrainerError, match="it holds checkpoints, and train was given none"):
        job.ours(url)
    assert ucx.latest(url) == f"{url}/checkpoint-4"
    resumed = job.ours(url, ucx.latest(url), callbacks=[FirstIsBest()])
    assert_continues(resumed, uninterrupted, 4)  # which has the best checkpoint's weights
    assert resumed.state.best_model_checkpoint == f"{url}/checkpoint-2"
    assert saved(url) == [2, 6]
    assert ucx.latest(resumed.args.output_dir) == f"{url}/checkpoint-6"
    resumed.save_metrics("train", {"loss": 1.5})
    resumed.save_model()
    assert json.loads(s3.read("run/train_results.json")) == {"loss": 1.5}
    other = job.trainer(tmp_path / "other", seed=9).model
    ucx.load_into(other, url)
    assert_same(other.state_dict(), weights(resumed.model))
    assert misplaced() == list(temporary.glob("*/*/checkpoint-*")) == []


def test_what_a_killed_job_has_left_in_the_working_folder_is_no_checkpoint(s3, url):
    killed(3, JOB, url)
    for key in s3.keys("run/"):
        s3.delete(key)
    with pytest.raises(ucx.CheckpointError, match=f"{url}: it holds no complete checkpoint"):
        JOB.ours(url, True)


def test_the_newest_of_the_disk_and_the_remote_is_taken(tmp_path, url, downloads, monkeypatch):
    uninterrupted = JOB.ours(tmp_path / "uninterrupted", save_strategy="no")
    killed(3, JOB, tmp_path / "first", remote=url)
    with monkeypatch.context() as patch:
        patch.setattr(remote_upload, "copy_file", lambda *_: os.listdir("/dev/null"))
        with pytest.raises(ucx.CheckpointError, match="Not a directory"):
            train(JOB, tmp_path / "first", True, remote=url)
    assert (saved(tmp_path / "first"), saved(url), downloads) == ([2, 4], [2], [])
    killed(4, JOB, tmp_path / "first", ucx.latest(url), remote=url)
    assert (saved(url), downloads) == ([2, 4], [])
    assert_continues(train(JOB, tmp_path / "second", True, remote=url), uninterrupted, 4)
    # The first node comes back, and its script looks only at its own disk.
    assert train(JOB, tmp_path / "first", ucx.latest(tmp_path / "first"), remote=url).losses == []


def test_a_rollback_holds_at_the_remote_and_against_an_old_disk(tmp_path, url):
    train(JOB, tmp_path / "first", remote=url)
    slower = {"learning_rate": 0.01, "save_steps": 3}
    killed(4, JOB, tmp_path / "second", f"{url}/checkpoint-2", remote=url, arguments=slower)
    assert saved(url) == [2, 3]
    assert train(JOB, tmp_path / "first", True, remote=url).losses[0][0] == 3


def test_an_outage_is_an_error_even_beside_a_local_checkpoint(tmp_path, url, proxy, monkeypatch):
    killed(3, JOB, tmp_path / "output", remote=url)
    monkeypatch.setenv("PADDLE_UCX_STORE_TIMEOUT", "0.2")
    proxy.fault = lambda request: 503
    with pytest.raises(ucx.CheckpointError, match="503"):
        train(JOB, tmp_path / "output", True, remote=url)


@pytest.mark.parametrize("background", [False, slow_except([True])[0]])
def test_at_sigterm_the_job_ends_once_the_remote_has_the_step(tmp_path, url, background):
    class Preempting(library.TrainerCallback):
        def on_step_begin(self, args, state, control, **others):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        train(JOB, tmp_path / "first", callbacks=[Preempting()], remote=url, background=background)
    assert saved(url) == [2, 3]


def test_a_callbacks_file_and_the_final_model_reach_the_remote(tmp_path, s3, url):
    class Noting(library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "note.txt").write_text("noted")

    job = with_format("unified", max_steps=2)
    trainer = train(job, tmp_path / "output", callbacks=[Noting()], remote=url, background=True)
    assert s3.read(f"{s3.files_prefix('run/checkpoint-2')}/note.txt") == b"noted"
    trainer.save_model(str(tmp_path / "output" / "final"))
    assert_same(ucx.load(f"{url}/final"), weights(ucx.load(tmp_path / "output" / "final")))


@pytest.mark.also_paddleformers
@pytest.mark.parametrize("name", slow_except(ALL_FORMATS, "unified"))
def test_from_pretrained_reads_a_url_without_a_download(s3, url, downloads, temporary, name):
    trainer = with_format(name, max_steps=2).ours(url)
    trainer.save_model(f"{url}/final")
    is_flex = FORMERS and name == "default"
    for folder in "checkpoint-2", "final":
        with ucx.fast_loading():
            if is_flex:  # it has no config.json
                model = type(trainer.model).from_pretrained(f"{url}/{folder}", config=trainer.model.config)
            else:
                model = models.AutoModelForCausalLM.from_pretrained(url, subfolder=folder)
        assert_same(model.state_dict(), weights(trainer.model))
    assert all(name.endswith(".json") for name in downloads)
    assert not list(temporary.glob("*/pretrained-*"))


@slow
def test_from_pretrained_downloads_what_the_library_reads_itself(tmp_path, url, downloads):
    trainer = job_of("lora", "unified" if FORMERS else "default").ours(tmp_path / "output")
    trainer.save_model(url)
    with ucx.fast_loading():
        adapter = load_with_library("lora", trainer.model, url)
    assert_same(logits(adapter), logits(trainer.model))
    assert FORMERS or "lora_model_state.pdparams" in downloads


@slow
def test_a_subclasss_rotation_is_followed_at_the_remote(tmp_path, url):
    class KeepingFirst(Recording):
        def _save_checkpoint(self, *arguments, **named):
            super()._save_checkpoint(*arguments, **named)
            self._rotate_checkpoints(output_dir=self.args.output_dir)

        def _rotate_checkpoints(self, use_mtime=False, output_dir=None):
            for path in self._sorted_checkpoints(output_dir=output_dir)[1:-1]:
                shutil.rmtree(path)

    train(
        replace(with_format("unified", save_total_limit=1), kind=KeepingFirst), tmp_path / "out", remote=url
    )
    assert checkpoints(tmp_path / "out") == ["checkpoint-2", "checkpoint-6"]
    assert saved(url) == [2, 6]


KINDS = ["lora"] if FORMERS else ["lora", "vera", "lokr", "prefix", "reft"]


@pytest.mark.parametrize(
    ("kind", "name"), slow_except([(kind, name) for kind in KINDS for name in FORMATS], ("vera", "default"))
)
def test_adapters_resume_and_load_their_best_checkpoint_from_a_url(tmp_path, url, kind, name):
    if name == "unified" and kind not in ("lora", "prefix"):
        pytest.skip("the library has no unified format for it")
    job = job_of(kind, name)
    job = replace(job, arguments=job.arguments | BEST | {"max_steps": 6, "save_steps": 2})
    uninterrupted = job.ours(tmp_path / "uninterrupted", callbacks=[FirstIsBest()])
    killed(5, job, url, callbacks=[FirstIsBest()])
    assert_continues(job.ours(url, True, callbacks=[FirstIsBest()]), uninterrupted, 4)


def test_a_remote_is_refused_where_it_would_get_nothing(tmp_path, url, own_saves):
    with pytest.raises(ucx.TrainerError, match="no checkpoint can be copied there, since save_on_each_node"):
        train(JOB, tmp_path / "output", remote=url, arguments=own_saves)
    with pytest.raises(ucx.TrainerError, match="output_dir is a URL too"):
        train(JOB, url, remote=f"{url}2")


@on_layouts(MAIN)
@pytest.mark.also_paddleformers
@pytest.mark.parametrize("name", slow_except(FORMATS, MAIN_FORMAT))
def test_two_ranks_share_the_upload_and_resume_from_the_url(current_job, tmp_path, url, monkeypatch, name):
    job = with_format(name, **layouts.ARGUMENTS[current_job.arguments["layout"]])
    uninterrupted = job.ours(tmp_path / "uninterrupted", save_strategy="no")
    uploaded, copy_file = [], remote_upload.copy_file
    monkeypatch.setattr(
        remote_upload, "copy_file", lambda *call: uploaded.append(call[1]) or copy_file(*call)
    )
    killed(3, job, url, background=True)
    by_rank = current_coordinator().all_gather("test", uploaded)
    assert all(by_rank)
    assert not set(by_rank[0]) & set(by_rank[1])
    resumed = train(job, url, True, share_reads=True)
    assert_continues(resumed, uninterrupted, 2)
    resumed.save_model()
    current_coordinator().barrier("test")
    assert saved(url) == [2, 4, 6]
    assert ucx.load(url).keys() == ucx.load(f"{url}/checkpoint-6").keys()
    assert misplaced() == []
