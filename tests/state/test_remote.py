"""A remote: the copy of a checkpoint, and the search of both folders."""

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.checkpoint import history, manifest
from paddle_ucx.state import discovery, remote_upload
from paddle_ucx.state.remote import Remote
from tests.state.jobs import flip_bit


@pytest.fixture(params=["folder", "url"])
def place(request, tmp_path, s3):
    return tmp_path / "remote" if request.param == "folder" else storage.as_path(f"{s3.url}/run")


def save(remote, step, value=0.0, uploads=True):
    path = remote.output_dir / f"checkpoint-{step}"
    ucx.save(path, {"weight": paddle.full([1000], step + value)})
    if uploads:
        remote.upload(path)
    return path


def damage(path):
    [name] = [name for name in storage.names_in(storage.files_folder(path)) if name.endswith(".safetensors")]
    content = storage.read_bytes(file := storage.files_folder(path) / name)
    storage.put(file, content[:-1] + bytes([content[-1] ^ 1]))


def latest(output_dir, place):
    return Remote(output_dir, place).find_latest().path


def test_damage_leads_to_the_other_copy_before_an_older_checkpoint(tmp_path, place):
    remote = Remote(output := tmp_path / "output", place)
    first, second = save(remote, 1), save(remote, 2)
    assert latest(output, place) == second
    damage(second)
    assert latest(output, place) == place / "checkpoint-2"
    damage(place / "checkpoint-2")
    assert latest(output, place) == first
    damage(first)
    assert latest(output, place) == place / "checkpoint-1"
    damage(place / "checkpoint-1")
    with pytest.raises(ucx.CheckpointError, match="none of its checkpoints"):
        latest(output, place)


def test_a_save_that_was_never_copied_yields_to_a_later_jobs(tmp_path, place):
    old = Remote(tmp_path / "old", place)
    save(old, 1)
    assert save(old, 5, uploads=False) == latest(tmp_path / "old", place)
    new = Remote(tmp_path / "new", place)
    assert not new.note_resume(new.find_latest())
    save(new, 2)
    assert latest(tmp_path / "old", place) == place / "checkpoint-2"
    damage(place / "checkpoint-2")
    assert latest(tmp_path / "old", place) == place / "checkpoint-1"


def test_a_rollback_abandons_the_remotes_later_checkpoints(tmp_path, place):
    first = Remote(tmp_path / "first", place)
    for step in 1, 2, 4:
        save(first, step)
    second = Remote(tmp_path / "second", place)
    assert second.note_resume(discovery.find(place / "checkpoint-1"))
    local = save(second, 3)
    assert [entry.step for entry in history.entries(place) if entry.is_abandoned] == [4, 2]
    assert manifest.read_commit(place / "checkpoint-3").sequence == manifest.read_commit(local).sequence == 4


def test_a_damaged_file_is_not_copied_and_the_old_copy_stays(tmp_path, place):
    remote = Remote(tmp_path / "output", place)
    save(remote, 1)
    path = save(remote, 1, 0.5, uploads=False)
    flip_bit(next(path.glob("*.safetensors")), 8 * 3000)
    with pytest.raises(ucx.CheckpointError, match="does not match its checksum"):
        remote.upload(path)
    np.testing.assert_array_equal(ucx.load(place / "checkpoint-1")["weight"], 1.0)
    save(remote, 1, 0.25)
    np.testing.assert_array_equal(ucx.load(place / "checkpoint-1")["weight"], 1.25)


def test_a_second_job_at_the_remote_is_noticed(tmp_path, place):
    first, second = Remote(tmp_path / "first", place), Remote(tmp_path / "second", place)
    save(first, 1)
    with pytest.raises(ucx.CheckpointError, match="another job has saved there"):
        save(second, 1, 0.5)
    np.testing.assert_array_equal(ucx.load(place / "checkpoint-1")["weight"], 1.0)


def test_files_go_to_the_least_busy_rank_whose_disk_has_them():
    sizes = {name: size << 30 for name, size in {"a": 4, "b": 3, "c": 2, "d": 2, "e": 1}.items()}
    assert remote_upload.assign(sizes, [0, 0], {0: sizes}) == [["a", "d"], ["b", "c", "e"]]
    assert remote_upload.assign(sizes, [0, 0, 2], {0: "abe", 2: "cde"}) == [["a"], ["b", "e"], ["c", "d"]]
