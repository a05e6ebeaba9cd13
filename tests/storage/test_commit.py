"""The placements that rename: a hidden sibling folder, and the final folder with its unfinished mark."""

import errno
import os
import shutil
from contextlib import closing

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import commit, manifest
from paddle_ucx.checkpoint.io import writer
from tests import faults
from tests.faults import room_for
from tests.processes import ROOT, python
from tests.samples import assert_same
from tests.state.jobs import adamw, build, train, weights


@pytest.mark.slow
@pytest.mark.parametrize("swap", ["exchange", "renames"])
def test_a_hundred_kills_never_leave_latest_at_an_incomplete_checkpoint(tmp_path, swap):
    script = ROOT / "tests" / "storage" / "killed_saves.py"
    assert "100 kills" in python(script, tmp_path, 100, swap, env={"OMP_NUM_THREADS": "1"}).stdout


@pytest.mark.parametrize("room", [0, 3_000, 5_000_000])
def test_a_write_that_fails_leaves_the_previous_checkpoint_complete(tmp_path, room):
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


def test_a_link_to_a_checkpoint_stays_a_link(tmp_path):
    ucx.save(tmp_path / "c", build(1), extra="old")
    (tmp_path / "link").symlink_to("c")
    ucx.save(tmp_path / "link", build(1), extra="new")
    assert (tmp_path / "link").is_symlink()
    assert ucx.resume(tmp_path / "c", build(2)) == "new"


@pytest.mark.parametrize("saved_by", ["this release", "an earlier one"])
def test_a_backup_comes_back_if_the_checkpoint_has_lost_files(tmp_path, saved_by):
    folder = tmp_path / "checkpoint-3"
    if saved_by == "this release":
        ucx.save(folder, build(1))
    else:
        shutil.copytree(ROOT / "tests/data/training/v1/checkpoint-3", folder)
    before = weights(ucx.load(folder))

    def delete_weights_and_die():
        with commit.backed_up(manifest.read(folder)):
            (folder / "model-00001-of-00001.safetensors").unlink()
            os._exit(0)

    faults.in_child(delete_weights_and_die)
    assert_same(ucx.load(folder), before)
    ucx.save(tmp_path / "checkpoint-4", build(2))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", "checkpoint-4"]
    assert_same(ucx.load(folder), before)


def test_a_checkpoint_that_was_moved_aside_is_found_and_put_back(tmp_path, caplog):
    model, folder = build(1), tmp_path / "checkpoint-3"
    ucx.save(folder, model, extra="old")
    with closing(commit.PendingCheckpoint(folder)) as transaction:
        transaction.begin_in_place({})
    (folder / "model.safetensors").touch()
    with pytest.raises(ucx.CheckpointError, match="has not finished"):
        manifest.read(folder)
    assert_same(ucx.load(folder), weights(model))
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


def test_a_disk_that_a_killed_save_has_filled_is_cleared_first(tmp_path, monkeypatch):
    (leftover := tmp_path / ".ucx-scratch.0123abcd.checkpoint-1").mkdir()
    mkdir = os.mkdir

    def mkdir_if_there_is_room(path, *arguments):
        if leftover.exists() and not os.path.exists(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", mkdir_if_there_is_room)
    ucx.save(tmp_path / "checkpoint-1", build(1))
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_the_next_save_clears_what_killed_ones_left_under_any_name(tmp_path):
    ucx.save(tmp_path / "step_1", build(1), extra="kept")
    (tmp_path / "step_1").rename(tmp_path / ".ucx-previous.step_1")
    (tmp_path / ".ucx-scratch.0123abcd.step_2").mkdir()
    (tmp_path / ".ucx-lock.step_2").touch()
    ucx.save(tmp_path / "step_3", build(1))
    assert sorted(os.listdir(tmp_path)) == ["step_1", "step_3"]
    assert ucx.resume(tmp_path / "step_1", build(2)) == "kept"
