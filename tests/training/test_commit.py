import os
import resource
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import commit, writer
from tests.processes import ROOT, python
from tests.samples import assert_same
from tests.training.jobs import adamw, build, train, weights


@contextmanager
def room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("swap", ["exchange", "renames"])
def test_a_hundred_kills_never_leave_latest_at_a_torn_checkpoint(tmp_path, swap):
    script = ROOT / "tests" / "training" / "killed_saves.py"
    assert "100 kills" in python(script, tmp_path, 100, swap, env={"OMP_NUM_THREADS": "1"}).stdout


@pytest.mark.parametrize("room", [0, 3_000, 5_000_000])
def test_a_write_that_fails_leaves_the_previous_checkpoint_whole(tmp_path, room):
    ucx.save(tmp_path / "c", {"w": paddle.ones([2_000_000])}, extra="old")
    state = {"w": paddle.zeros([2_000_000])}
    with pytest.raises(ucx.CheckpointError, match="free space"), room_for(room):
        ucx.save(tmp_path / "c", state, extra="new")
    assert os.listdir(tmp_path) == ["c"]
    assert ucx.resume(tmp_path / "c", state) == "old"
    assert state["w"].all()


def test_every_file_and_folder_is_synced_before_the_checkpoint_has_its_name(tmp_path, monkeypatch):
    synced, fsync = {}, os.fsync

    def note(descriptor):
        fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = (tmp_path / "c").exists()

    monkeypatch.setattr(os, "fsync", note)
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    ucx.save(tmp_path / "c", model, optimizer)
    for path in tmp_path / "c", *(tmp_path / "c").iterdir():
        assert synced[path.stat().st_ino] is False
    assert synced[tmp_path.stat().st_ino] is True


def test_saving_again_drops_the_old_state_and_keeps_other_files(tmp_path):
    model, folder = build(1), tmp_path / "c"
    optimizer = adamw(model)
    train(model, optimizer, 1)
    ucx.save(folder, model, optimizer)
    (folder / "notes").mkdir()
    (folder / "notes" / "a.txt").write_text("mine")
    for name in "tokenizer.json", "model-ema.safetensors", "ucx_batches_1.safetensors":
        (folder / name).write_text("{}")
    (tmp_path / "link").symlink_to("c")
    ucx.save(tmp_path / "link", model)
    assert (tmp_path / "link").is_symlink()
    assert (folder / "notes" / "a.txt").read_text() == "mine"
    assert (folder / "tokenizer.json").exists()
    assert (folder / "model-ema.safetensors").exists()
    assert not [*folder.glob("optimizer*"), *folder.glob("scheduler*"), *folder.glob("ucx_batches*")]


def test_a_checkpoint_that_was_moved_aside_is_found_and_put_back(tmp_path, caplog):
    model, folder = build(1), tmp_path / "checkpoint-3"
    ucx.save(folder, model, extra="old")
    with closing(commit.Transaction(folder)) as transaction:
        transaction.begin_in_place({})
    (folder / "model.safetensors").touch()
    with pytest.raises(ucx.CheckpointError, match="has not finished"):
        ucx.load(folder)
    resumed = build(2)
    assert ucx.resume(ucx.latest(tmp_path), resumed) == ucx.resume(folder, resumed) == "old"
    assert_same(resumed.state_dict(), weights(model))
    assert "cut short" in caplog.text
    ucx.save(folder, model, extra="new")
    assert os.listdir(tmp_path) == ["checkpoint-3"]


def test_a_folder_that_cannot_be_replaced_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ucx.CheckpointError, match="it is a file"):
        ucx.save(tmp_path / "file", build(1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ucx.CheckpointError, match="working directory"):
        ucx.save(".", build(1))
    assert os.listdir(tmp_path) == ["file"]


def test_a_save_beside_one_in_progress_leaves_it_alone(tmp_path, monkeypatch):
    ucx.save(tmp_path / "checkpoint-1", build(1), extra="old")
    write_files = writer.write_files

    def save_others_meanwhile(*arguments):
        sums = write_files(*arguments)
        monkeypatch.setattr(writer, "write_files", write_files)
        ucx.save(tmp_path / "checkpoint-2", build(2))
        with pytest.raises(ucx.CheckpointError, match="already saving it"):
            ucx.save(tmp_path / "checkpoint-1", build(2))
        return sums

    monkeypatch.setattr(writer, "write_files", save_others_meanwhile)
    ucx.save(tmp_path / "checkpoint-1", build(1), extra="new")
    assert ucx.resume(tmp_path / "checkpoint-1", build(3)) == "new"


def test_the_next_save_clears_what_killed_ones_left_under_any_name(tmp_path):
    ucx.save(tmp_path / "step_1", build(1), extra="kept")
    (tmp_path / "step_1").rename(tmp_path / ".ucx-previous.step_1")
    (tmp_path / ".ucx-scratch.0123abcd.step_2").mkdir()
    (tmp_path / ".ucx-lock.step_2").touch()
    ucx.save(tmp_path / "step_3", build(1))
    assert sorted(os.listdir(tmp_path)) == ["step_1", "step_3"]
    assert ucx.resume(tmp_path / "step_1", build(2)) == "kept"


@pytest.mark.parametrize(
    "url", ["s3://bucket/c", Path("gs://bucket/c"), "hdfs:///c", "simplecache::bos://b/c"]
)
def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    calls = [ucx.latest, ucx.load, ucx.rng.save, ucx.rng.load]
    for call in *calls, partial(ucx.save, model=build(1)), partial(ucx.resume, model=build(1)):
        with pytest.raises(ucx.UcxError, match="URLs are not supported"):
            call(url)
    assert not os.listdir(tmp_path)
    ucx.save("run:1/c", build(1))
    assert os.listdir(tmp_path) == ["run:1"]
