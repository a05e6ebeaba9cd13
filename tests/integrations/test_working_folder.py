"""What scripts do beside `train`, when a trainer keeps its checkpoints at a URL."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import filenames, history
from paddle_ucx.integrations import working_folder
from paddle_ucx.storage import as_path
from tests import processes
from tests.integrations.runs import BEST, FORMERS, FirstIsBest, Rotating, library, models
from tests.integrations.test_remote import JOB, KillAt, Killed, killed, saved, train, with_format
from tests.integrations.test_remote import temporary as temporary
from tests.integrations.test_remote import url as url
from tests.samples import assert_same
from tests.state.jobs import weights

pytestmark = [pytest.mark.mainly_paddlenlp, pytest.mark.usefixtures("temporary")]
slow = pytest.mark.slow


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    def move(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))

    return move


def doubled(model):
    for parameter in model.parameters():
        parameter.set_value(parameter * 2)
    return weights(model)


def pretrained(folder):
    with ucx.fast_loading():
        return models.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_a_killed_jobs_checkpoint_in_the_working_folder_means_the_newest(url, on_node):
    def first_step(pick, **arguments):
        trainer = ucx.attach(JOB.trainer(url, **arguments))
        trainer.add_callback(KillAt(5))
        with pytest.raises(Killed):
            trainer.train(pick(trainer.args.output_dir))
        return trainer.losses[0][0]

    on_node("a")
    killed(3, JOB, url)
    on_node("b")
    killed(5, JOB, url, True)
    on_node("a")
    assert first_step(library.get_last_checkpoint) == 4
    assert saved(url) == [2, 4]
    assert first_step(lambda output: os.path.join(output, "checkpoint-2")) == 2  # no search gives that


@pytest.mark.parametrize("weights_only", [False, pytest.param(True, marks=slow)])
def test_a_new_node_does_not_begin_again_from_the_base_checkpoint(tmp_path, url, weights_only):
    JOB.ours(tmp_path / "base", max_steps=2)
    base, arguments = tmp_path / "base/checkpoint-2", {"ignore_load_lr_and_optim": weights_only}
    killed(5, JOB, tmp_path / "first", base, remote=url, arguments=arguments)
    before = history.entries(as_path(url))
    with pytest.raises(ucx.TrainerError, match="checkpoint-2, which is none of them"):
        train(JOB, tmp_path / "second", base, remote=url, arguments=arguments)
    assert history.entries(as_path(url)) == before


def test_the_model_that_was_saved_last_is_the_one_at_the_url(url):
    trainer = with_format("unified" if FORMERS else "default", max_steps=2).ours(url)
    model, output = trainer.model, trainer.args.output_dir
    trainer.save_model()
    for folder in output, url:  # under paddle-ucx run, a script may have either
        expected = doubled(model)
        model.save_pretrained(folder)
        assert_same(pretrained(folder), expected)
        model.save_pretrained(folder)
        expected = doubled(model)
        trainer.save_model()
        working_folder.around(Path(output)).sync()
        assert_same(pretrained(folder), expected)
        assert not any(map(filenames.role_of, os.listdir(folder)))  # which the library alone would load
    trainer.save_model(os.path.join(output, "final"))
    assert os.path.isdir(os.path.join(output, "final"))


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=slow)])
def test_a_script_may_name_its_own_folders_as_checkpoints_are(s3, url, background):
    def write(*parts):
        Path(*parts[:-1]).mkdir(parents=True, exist_ok=True)
        Path(*parts).write_text(parts[-1])

    class Exporting(library.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 1:
                write(args.output_dir, "checkpoint-1", "own")
                write(args.output_dir, "exports", "checkpoint-2", "nested")
                write(args.output_dir, "checkpoint-4", "early")

        def on_train_end(self, args, state, control, **others):
            write(args.output_dir, "checkpoint-4", "late")
            shutil.copytree(Path(args.output_dir, "checkpoint-4"), Path(args.output_dir, "kept/checkpoint-4"))

    train(JOB, url, callbacks=[Exporting()], background=background, arguments={"max_steps": 4})
    for key in "checkpoint-1/own", "exports/checkpoint-2/nested", "checkpoint-4/late":
        assert s3.read(f"run/{key}").decode() == Path(key).name
    assert s3.read(f"{s3.files_prefix('run/checkpoint-4')}/early") == b"early"
    assert not s3.keys("run/checkpoint-4/early")
    assert ucx.latest(url) == f"{url}/checkpoint-4"
    assert ucx.latest(f"{url}/kept") == f"{url}/kept/checkpoint-4"


@slow
def test_a_callback_loads_the_checkpoint_that_is_not_uploaded_yet(url):
    class Loading(library.TrainerCallback):
        def on_save(self, args, state, control, model, **others):
            assert_same(pretrained(os.path.join(args.output_dir, "checkpoint-2")), weights(model))
            loaded.append(state.global_step)

    loaded = []
    with_format("unified", max_steps=2).ours(url, callbacks=[Loading()])
    assert loaded == [2]


def test_another_output_dir_has_its_own_folder_at_the_remote(tmp_path, url):
    trainer = train(JOB, tmp_path / "first", remote=url, arguments={"max_steps": 2})
    before = history.entries(as_path(url))
    trainer.args.output_dir = str(tmp_path / "second")
    trainer.train()
    assert (history.entries(as_path(url)), saved(f"{url}/second")) == (before, [2])


@pytest.mark.parametrize("way", ["remote", pytest.param("output_dir", marks=slow)])
def test_a_run_that_moves_to_a_url_takes_its_best_checkpoint_along(tmp_path, url, way):
    job, first = with_format("default", **BEST, max_steps=8, save_total_limit=2), FirstIsBest()
    killed(5, job, tmp_path / "a", callbacks=[first])
    if way == "remote":
        killed(4, job, tmp_path / "a", True, callbacks=[first], remote=url)
    else:
        killed(7, job, url, tmp_path / "a/checkpoint-4", callbacks=[first])
    assert saved(url) == [2, 4 if way == "remote" else 6]
    shutil.rmtree(tmp_path / "a")
    resumed = train(job, tmp_path / "b", True, callbacks=[first], remote=url)
    first.assert_loaded(resumed)
    assert saved(url) == [2, 8]


@slow
def test_a_subclasss_rotation_also_gets_what_other_nodes_have_saved(url, on_node):
    class KeepingTwo(Rotating):
        def _rotate_checkpoints(self, use_mtime=False, output_dir=None):
            for path in self._sorted_checkpoints(output_dir=output_dir)[:-2]:
                shutil.rmtree(path)

    job = replace(with_format("default", max_steps=8, save_total_limit=2), kind=KeepingTwo)
    killed(5, job, url)
    on_node("b")
    killed(7, job, url, True)
    assert saved(url) == [4, 6]
    job.ours(url, True)
    assert saved(url) == [6, 8]


def test_a_job_that_only_evaluates_adds_to_the_metrics(s3, url):
    s3.write("run/all_results.json", b'{"train_loss": 1}')
    trainer = ucx.attach(JOB.trainer(url))
    trainer.save_metrics("eval", {"eval_loss": 2})
    working_folder.around(Path(trainer.args.output_dir)).sync()
    assert json.loads(s3.read("run/all_results.json")) == {"train_loss": 1, "eval_loss": 2}


def start(script, url, *launcher, **options):
    command = [sys.executable, *launcher, "-c", f"import os, sys; url = sys.argv[1]\n{script}", url]
    environment = os.environ | {"TMPDIR": tempfile.gettempdir(), "PYTHONPATH": str(processes.ROOT)}
    return subprocess.Popen(command, env=environment, text=True, **options)


JOIN = """
from paddle_ucx.integrations import working_folder
from paddle_ucx.storage import as_path
folder = working_folder.for_origin(as_path(url)).path
"""


@slow
def test_under_run_files_that_are_written_to_the_url_as_a_path_arrive(s3, url):
    s3.write("run/all_results.json", b'{"train_loss": 1}')
    script = """
from tests.integrations.runs import Job
os.makedirs(url); open(f"{url}/before", "w").close()
trainer = Job().trainer(url)
trainer.save_metrics("eval", {"eval_loss": 2})
trainer.model.save_pretrained(f"{url}/merged")
"""
    assert start(script, url, "-m", "paddle_ucx", "run", sys.executable).wait(120) == 0
    assert json.loads(s3.read("run/all_results.json")) == {"train_loss": 1, "eval_loss": 2}
    assert s3.keys("run/before")
    assert ucx.load(f"{url}/merged")
    assert os.listdir() == []


@slow
def test_a_rank_that_writes_after_the_first_has_ended_loses_nothing(s3, url):
    script = """
with open(folder / "model.tp01.pdparams", "w") as file:
    print("one", end="", file=file, flush=True); print("writing", flush=True); input(); file.write("two")
"""
    with start(JOIN + script, url, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as late:
        assert "writing\n" in late.stdout
        assert start(JOIN, url).wait(60) == 0
        late.communicate("\n", 60)
    assert s3.read("run/model.tp01.pdparams") == b"onetwo"
    assert not list(Path(tempfile.gettempdir()).glob("*/output-*/*"))


@slow
def test_an_outage_at_the_exit_fails_the_job(url, proxy, monkeypatch):
    monkeypatch.setenv("PADDLE_UCX_STORE_TIMEOUT", "0.2")
    proxy.fault = lambda request: 503
    job = start(JOIN + '(folder / "merged").write_text("1")', url, stderr=subprocess.PIPE)
    assert "could not be copied" in job.communicate(timeout=60)[1]
    assert job.returncode == 1
