"""Trainers on two ranks, each with a disk of its own."""

import shutil
from pathlib import Path

import paddle
import pytest
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.integrations import loader_choice
from tests.integrations import layouts
from tests.integrations.layouts import DATA, MAIN, on_layouts
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    BEST,
    FORMATS,
    FORMERS,
    FirstIsBest,
    assert_continues,
    checkpoints,
    library,
)
from tests.integrations.test_remote import killed, saved, temporary, train, url, with_format  # noqa: F401
from tests.launching import runs_on
from tests.samples import assert_same
from tests.state.jobs import weights

pytestmark = pytest.mark.mainly_paddlenlp


@pytest.fixture
def job_with(current_job):
    def make(name=MAIN_FORMAT, **arguments):
        job = with_format(name, **layouts.ARGUMENTS[current_job.arguments["layout"]], **arguments)
        job.model = {"vocab_size": 20_000}  # files this large stay on their nodes until they are needed
        return job

    return make


@pytest.fixture
def disks(tmp_path, monkeypatch):
    """This rank's first, and then the other's."""
    monkeypatch.setenv("PADDLE_RANK_IN_NODE", "0")
    return tmp_path / f"disk{get_rank()}", tmp_path / f"disk{1 - get_rank()}"


@on_layouts(MAIN)
@pytest.mark.also_paddleformers
@pytest.mark.parametrize(
    ("name", "background"),
    slow_except([(name, way) for name in FORMATS for way in (False, True)], (MAIN_FORMAT, False)),
)
def test_nodes_resume_with_their_ranks_swapped_or_one_disk_lost(job_with, disks, tmp_path, name, background):
    job = job_with(name, **BEST, save_on_each_node=True, save_total_limit=2)
    uninterrupted = job.ours(tmp_path / "uninterrupted", callbacks=[FirstIsBest()])
    killed(3, job, disks[0], callbacks=[FirstIsBest()], background=background)
    killed(5, job, disks[1], True, [FirstIsBest()], background=background)
    if get_rank() == 0:
        shutil.rmtree(disks[0])
    last = library.get_last_checkpoint(str(disks[0])) if disks[0].exists() else None  # as scripts do
    resumed = train(job, disks[0], last, [FirstIsBest()], background=background)
    assert_continues(resumed, uninterrupted, 4)
    assert checkpoints(disks[0]) == ["checkpoint-2", "checkpoint-6"][1 - get_rank() :]
    assert resumed.args.save_on_each_node
    resumed.save_model()
    uninterrupted.save_model()
    current_coordinator().barrier("test")
    assert manifest.read(tmp_path / "disk0")
    for folder in filter(manifest.read, disks):
        assert_same(ucx.load(folder), weights(ucx.load(tmp_path / "uninterrupted")))


@on_layouts(MAIN)
def test_a_callbacks_files_are_committed_on_both_nodes(job_with, disks):
    class Noting(library.TrainerCallback):
        def on_save(self, args, state, control, **others):
            Path(args.output_dir, f"checkpoint-{state.global_step}", f"note{get_rank()}").write_text("noted")

    job = job_with(max_steps=2)
    trainer = train(job, disks[0], callbacks=[Noting()])
    assert {"note0", "note1"} <= manifest.read(disks[0] / "checkpoint-2").files.keys()
    assert (disks[0] / "checkpoint-2" / f"note{1 - get_rank()}").read_text() == "noted"
    assert_same(train(job, disks[1], True).model.state_dict(), weights(trainer.model))


@on_layouts()
def test_an_objects_large_tensors_come_from_the_other_node(job_with, disks):
    def table(value):
        layer = paddle.nn.Embedding(100_000, 8)
        layer.weight.set_value(paddle.full([100_000, 8], value))
        return layer

    job, restored = job_with(max_steps=2), table(0.0)
    train(job, disks[0], state={"table": table(1.5)})
    train(job, disks[1], True, state={"table": restored})
    assert (restored.weight.numpy() == 1.5).all()


@runs_on(slow=[DATA])
@pytest.mark.parametrize("place", ["nodes", "url"])
def test_the_librarys_own_loader_gets_its_files(job_with, disks, tmp_path, url, monkeypatch, place):  # noqa: F811
    job = job_with(**BEST)
    uninterrupted = job.ours(tmp_path / "uninterrupted", callbacks=[FirstIsBest()])
    killed(5, job, disks[0] if place == "nodes" else url, callbacks=[FirstIsBest()])
    monkeypatch.setattr(loader_choice, "why_upstream", lambda *_: "the test says so")
    resumed = job.ours(disks[1] if place == "nodes" else url, True, callbacks=[FirstIsBest()])
    assert_continues(resumed, uninterrupted, 4)


@on_layouts()
def test_a_save_that_missed_the_remote_is_copied_from_the_nodes_that_are_left(job_with, disks, url):  # noqa: F811
    job = job_with(max_steps=2)
    train(job, disks[0])
    assert train(job, disks[0] if get_rank() else disks[0] / "new", True, remote=url).losses == []
    assert ucx.latest(url) == f"{url}/checkpoint-2"


@on_layouts()
def test_a_step_may_be_saved_twice(job_with, disks):
    class SavingAgain(library.TrainerCallback):
        def on_epoch_end(self, args, state, control, **others):
            control.should_save = True

    job = job_with(max_steps=2)
    trainer = train(job, disks[0], callbacks=[SavingAgain()])
    assert manifest.read(disks[0] / "checkpoint-2").commit.sequence == 2
    assert_same(train(job, disks[1], True).model.state_dict(), weights(trainer.model))


@on_layouts()
@pytest.mark.parametrize("options", ["", "async_save"])
def test_new_nodes_take_the_remotes_copy(job_with, disks, tmp_path, url, options):  # noqa: F811
    job = job_with("unified", unified_checkpoint_config=options)
    uninterrupted = job.ours(tmp_path / "uninterrupted", save_strategy="no")
    train(job, disks[0], remote=url)
    assert saved(url) == [2, 4, 6]
    killed(5, job, disks[0] / "new", f"{url}/checkpoint-2", remote=url)
    assert_continues(train(job, disks[1] / "new", True, remote=url), uninterrupted, 4)


@on_layouts()
def test_a_url_serves_hosts_that_share_no_folder(job_with, disks, tmp_path, url, temporary, monkeypatch):  # noqa: F811
    job = job_with()
    uninterrupted = job.ours(tmp_path / "uninterrupted", save_strategy="no")
    disks[0].mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(disks[0]))
    killed(3, job, url)
    assert_continues(job.ours(url, True), uninterrupted, 2)


@runs_on(slow=[DATA])
def test_what_the_library_has_saved_on_the_first_disk_alone_still_resumes(job_with, disks, caplog):
    if FORMERS:
        pytest.skip("its loader needs a GPU to send tensors between the ranks")
    job = job_with("default")
    job.upstream(disks[0], max_steps=2)
    assert job.ours(disks[0], str(disks[0] / "checkpoint-2")).losses[0][0] == 2
    assert "the library alone has saved the checkpoint on separate disks" in caplog.text
