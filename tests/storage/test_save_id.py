"""The placement for storage that cannot rename: `<path>/<save id>/`, and a conditional put."""

import errno
import json
import os
import shutil
from contextlib import closing
from functools import partial
from itertools import count
from unittest import mock

import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.cli import main
from paddle_ucx.state import retention
from paddle_ucx.storage import transaction
from paddle_ucx.storage.replacing import ReplacedFolder
from tests import faults
from tests.state.jobs import flip_bit
from tests.storage.test_every_storage import save, version_in

MANIFEST = "ucx_manifest.json"
WEIGHTS = "model-00001-of-00001.safetensors"


@pytest.fixture
def path(tmp_path):
    with faults.like_gcsfuse():
        yield tmp_path / "output" / "checkpoint-1"


def before_put(path, monkeypatch, action):
    mount = storage.storage_for(path)
    put_if = mount.put_if

    def delayed(*arguments):
        monkeypatch.setattr(mount, "put_if", put_if)
        return action(lambda: put_if(*arguments))

    monkeypatch.setattr(mount, "put_if", delayed)


def test_the_manifest_names_a_subfolder_that_is_a_checkpoint_by_itself(s3, tmp_path):
    save(path := storage.as_path(s3.url) / "last", 1)
    fields = json.loads(storage.read_bytes(path / MANIFEST))["state"]
    assert storage.names_in(path) == [fields["save_id"], MANIFEST] == [fields["directory"], MANIFEST]
    (download := tmp_path / "download").mkdir()
    for key in s3.keys(s3.files_prefix("last")):
        (download / key.rpartition("/")[2]).write_bytes(s3.read(key))
    assert version_in(download) == 1


def begin_and_die(path, in_place):
    checkpoint = PendingCheckpoint(path)
    checkpoint.begin_in_place({}) if in_place else checkpoint.stage(overwrite=False)
    os._exit(0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kill_while_a_mount_makes_the_first_folder_leaves_no_checkpoint(tmp_path, in_place):
    with faults.like_gcsfuse():
        for moment in count(1):
            path = tmp_path / str(moment) / "checkpoint-1"
            was_killed = faults.in_child(partial(begin_and_die, path, in_place), kill_at=moment)
            assert ucx.latest(path.parent) is None
            with transaction.claimed(path.with_name("checkpoint-2")):  # clears the leftovers
                assert ucx.latest(path.parent) is None
            assert not list(path.parent.glob(".*"))
            if not was_killed:
                break


@pytest.mark.parametrize("folder", ["checkpoint-1", "checkpoint-1/0123456789abcdef"])
def test_a_copy_that_has_only_its_folders_yet_is_not_taken_for_no_checkpoint(tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    with pytest.raises(ucx.CheckpointError, match="is usable"):
        ucx.latest(tmp_path)


def test_a_half_deleted_checkpoint_on_a_mount_does_not_pass_for_a_librarys(tmp_path):
    for moment in count(1):
        (path := tmp_path / str(moment)).mkdir()
        for name in MANIFEST, "ucx_data_0.json", *(f"{number}.safetensors" for number in range(3)):
            (path / name).touch()
        with faults.like_gcsfuse():
            if not faults.in_child(partial(storage.discard, path), kill_at=moment):
                break
        names = {name for name in os.listdir(path) if not name.startswith(".")}
        assert (
            len(names) in (0, 5) or "ucx_unfinished" in names or (len(names), MANIFEST in names) == (4, False)
        )


def test_a_save_that_begins_right_after_a_commit_keeps_its_files(path, monkeypatch):
    later = path / "0123456789abcdef" / ".ucx-uncommitted"

    def put_and_begin_another(put):
        is_put = put()
        storage.make_folder(later.parent)
        storage.put(later, b"")
        return is_put

    before_put(path, monkeypatch, put_and_begin_another)
    save(path, 1)
    assert storage.exists(later)


@pytest.mark.parametrize("took_effect", [False, True])
def test_a_put_whose_answer_is_lost_loses_no_checkpoint(path, monkeypatch, took_effect):
    def time_out(put):
        if took_effect:
            put()
        raise OSError(errno.ETIMEDOUT, "timed out")

    save(path, 1)
    before_put(path, monkeypatch, time_out)
    with pytest.raises(ucx.CheckpointError, match="timed out"):
        save(path, 2)
    assert version_in(path) == 1 + took_effect
    save(path, 3)
    assert len(storage.names_in(path)) == 2


def test_a_users_checkpoint_with_a_name_like_a_save_id_stays(output):
    save(output / "0123456789abcdef", 1)
    for version in 2, 3:
        save(output, version)
    assert version_in(output / "0123456789abcdef") == 1


def test_a_subfolder_that_was_copied_out_of_its_checkpoint_stays(tmp_path):
    with faults.like_gcsfuse():
        save(tmp_path / "last", 1)
    subfolder = storage.committed_folder(tmp_path / "last")
    copy = shutil.copytree(subfolder, tmp_path / "output" / subfolder.name)
    for version in 2, 3:
        save(tmp_path / "output", version)
    assert version_in(copy) == 1


def test_damage_is_noticed_and_saved_over(path):
    save(path, 1)
    flip_bit(storage.committed_folder(path) / WEIGHTS, 3000)
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        ucx.load(path)
    flip_bit(storage.committed_folder(path) / MANIFEST, 0)
    with pytest.raises(ucx.CheckpointError, match=r"is usable.*damaged"):
        ucx.latest(path.parent)
    save(path, 2)
    assert version_in(path) == 2
    assert len(storage.names_in(path)) == 2


def test_a_checkpoint_that_was_copied_to_the_other_kind_of_storage_is_saved_over(tmp_path):
    save(path := tmp_path / "last", 1)
    flat = set(os.listdir(path))
    with faults.like_gcsfuse():
        assert version_in(path) == 1
        save(path, 2)
    assert len(os.listdir(path)) == 2
    (storage.committed_folder(path) / "tokenizer.json").touch()
    assert version_in(path) == 2
    save(path, 3)
    assert version_in(path) == 3
    assert set(os.listdir(path)) == {*flat, "tokenizer.json"}


@pytest.fixture
def copied(tmp_path):
    """A checkpoint from such a mount, and its subfolder."""
    with faults.like_gcsfuse():
        save(path := tmp_path / "checkpoint-1", 1)
    return path, storage.committed_folder(path)


@pytest.mark.parametrize("lacking", ["ucx_*", "*"])
def test_a_partial_copy_is_not_read_unchecked(copied, lacking):
    path, subfolder = copied
    for file in subfolder.glob(lacking):
        file.unlink()
    for call in partial(ucx.load, path), partial(ucx.latest, path.parent):
        with pytest.raises(ucx.CheckpointError, match="checkpoint is incomplete"):
            call()
    assert main(["verify", str(path)]) == 1


def move_files_up(path, subfolder):
    (subfolder / MANIFEST).unlink()
    for file in subfolder.iterdir():
        file.rename(path / file.name)


@pytest.mark.parametrize(
    "mishap",
    [
        lambda path, _: (path / MANIFEST).unlink(),
        lambda path, _: (path / MANIFEST).write_text(""),
        lambda path, _: os.truncate(path / MANIFEST, 600),
        lambda _, subfolder: (subfolder / MANIFEST).unlink(),
        move_files_up,
    ],
    ids=["outer lost", "outer empty", "outer cut short", "inner lost", "files moved up"],
)
def test_accept_restores_one_manifest_from_the_other(copied, mishap):
    path, _ = copied
    before = (storage.committed_folder(path) / MANIFEST).read_bytes()
    mishap(*copied)
    assert [main([command, str(path)]) for command in ("verify", "accept", "verify")] == [1, 0, 0]
    assert (storage.committed_folder(path) / MANIFEST).read_bytes() == before
    assert version_in(ucx.latest(path.parent)) == 1


def test_weights_that_other_code_has_saved_over_it_are_not_ignored(copied):
    path, subfolder = copied
    shutil.copy(subfolder / WEIGHTS, path / "model.safetensors")
    assert main(["accept", str(path)]) == 2
    for call in ucx.load, version_in:
        with pytest.raises(ucx.CheckpointError, match="two versions"):
            call(path)
    assert version_in(subfolder) == 1


def test_a_kill_before_the_old_flat_files_are_deleted_leaves_the_new_save(tmp_path):
    def die(*_):
        os._exit(0)

    save(path := tmp_path / "last", 1)
    with faults.like_gcsfuse(), mock.patch.object(ReplacedFolder, "delete_state", die):
        faults.in_child(partial(save, path, 2))
    assert (path / WEIGHTS).exists()
    assert version_in(path) == 2


def test_rotation_leaves_a_write_protected_subfolder(copied):
    path, subfolder = copied
    save(newest := path.with_name("checkpoint-2"), 2)
    assert retention.plan(newest, None, False).deletable == [path]
    subfolder.chmod(0o555)
    assert not retention.plan(newest, None, False).deletable


def test_a_first_save_that_fails_on_a_mount_leaves_nothing(tmp_path):
    with faults.like_gcsfuse(), faults.room_for(500), pytest.raises(ucx.CheckpointError, match="free space"):
        save(tmp_path / "checkpoint-1", 1)
    assert not os.listdir(tmp_path)


def test_a_trainer_saves_on_such_a_mount_but_not_over_a_checkpoint(tmp_path):
    def save_in_place(name, commits):
        with closing(PendingCheckpoint(tmp_path / "checkpoint-1")) as checkpoint:
            checkpoint.begin_in_place({})
            (checkpoint.folder / name).touch()
            return commits and checkpoint.commit({})

    with faults.like_gcsfuse():
        save_in_place("model_state.pdparams", commits=False)
        assert ucx.latest(tmp_path) is None
        assert list(save_in_place(WEIGHTS, commits=True).files) == [WEIGHTS]
        with pytest.raises(ucx.CheckpointError, match="cannot rename"):
            save_in_place(WEIGHTS, commits=True)
    assert sorted(os.listdir(tmp_path / "checkpoint-1")) == [WEIGHTS, MANIFEST]


def test_a_trainers_own_code_cannot_write_to_a_bucket(s3):
    with pytest.raises(ucx.CheckpointError, match="only to a filesystem"):
        PendingCheckpoint(storage.as_path(s3.url) / "checkpoint-1").begin_in_place({})
