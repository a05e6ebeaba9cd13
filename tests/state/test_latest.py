import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.state import verification
from paddle_ucx.state.upstream_validation import require_finished
from paddle_ucx.storage import failures
from tests import faults
from tests.samples import UPSTREAM, assert_same, noise, reference, write_checkpoint
from tests.state.jobs import adamw, build, flip_bit, train

WEIGHTS = "model-00001-of-00001.safetensors"


def save(folder):
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    ucx.save(folder, model, optimizer)
    return folder


def upstream(name):
    return lambda folder: shutil.copytree(UPSTREAM / name, folder)


def test_the_highest_step_counts_and_other_names_do_not(tmp_path):
    assert ucx.latest(tmp_path) is None
    assert ucx.latest(tmp_path / "not yet made") is None
    for name in "checkpoint-9", "checkpoint-10", "checkpoint-11.bak", "best":
        save(tmp_path / name)
    assert ucx.latest(str(tmp_path)) == tmp_path / "checkpoint-10"


@pytest.mark.parametrize(
    "make", [save, *map(upstream, ["nlp-base", "nlp2-tp", "nlp2-sh1", "pf-base", "pf2-dp"])]
)
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_checkpoint_with_any_file_missing_or_truncated_is_skipped(tmp_path, caplog, make, damage):
    older, newer = save(tmp_path / "checkpoint-1"), make(tmp_path / "checkpoint-2")
    assert ucx.latest(tmp_path) == newer
    for path in sorted(newer.iterdir()):
        if path.name == "config.json":
            continue
        content = path.read_bytes()
        damage(path)
        caplog.clear()
        assert ucx.latest(tmp_path, checksums=False) == older, path.name
        assert f"Skipping {newer}" in caplog.text
        path.write_bytes(content)


def test_a_flipped_bit_is_skipped_unless_checksums_are_off(tmp_path):
    older, newer = save(tmp_path / "checkpoint-1"), save(tmp_path / "checkpoint-2")
    file = newer / "optimizer-00001-of-00001.safetensors"
    flip_bit(file, 8 * file.stat().st_size - 1)
    assert ucx.latest(tmp_path) == older
    assert ucx.latest(tmp_path, checksums=False) == newer


def test_an_upstream_checkpoint_needs_no_optimizer_only_if_its_arguments_say_so(tmp_path):
    folder = upstream("nlp-base")(tmp_path / "checkpoint-3")
    for path in *folder.glob("optimizer*"), folder / "scheduler.pdparams":
        path.unlink()
    arguments = folder / "training_args.bin"
    arguments.write_bytes(pickle.dumps({"fp16": True, "ignore_save_lr_and_optim": False}))
    with pytest.raises(ucx.CheckpointError, match=r"scheduler\.pdparams: the file is missing"):
        ucx.latest(tmp_path)
    arguments.write_bytes(pickle.dumps({"fp16": True, "ignore_save_lr_and_optim": True}))
    assert ucx.latest(tmp_path) == folder


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    save(tmp_path / "checkpoint-1")
    path = save(tmp_path / "checkpoint-2") / "ucx_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ucx.CheckpointError, match="Upgrade paddle-ucx"):
        ucx.latest(tmp_path)


def test_checkpoints_of_which_none_is_usable_are_an_error(tmp_path):
    for step in 1, 2:
        flip_bit(save(tmp_path / f"checkpoint-{step}") / WEIGHTS, 3000)
    with pytest.raises(
        ucx.CheckpointError, match=r"none of .* is usable.*checkpoint-2.*checksum.*To start anew"
    ):
        ucx.latest(tmp_path)


def test_a_folder_whose_files_were_purged_is_no_first_run(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(ucx.CheckpointError, match="it has no weights"):
        ucx.latest(tmp_path)


def test_a_first_save_that_did_not_finish_leaves_a_first_run(tmp_path):
    with closing(PendingCheckpoint(tmp_path / "checkpoint-1")) as transaction:
        transaction.begin_in_place({})
    write_checkpoint(tmp_path / "base model", {"w": noise(2)})
    (tmp_path / "runs").mkdir()
    assert ucx.latest(tmp_path) is None


@pytest.mark.parametrize("make", [save, upstream("nlp-base"), upstream("pf-default")])
@pytest.mark.parametrize(
    "name", ["step_500", "checkpoint_500", "last", "checkpoint-500.bak", "checkpoint-\uff15"]
)
def test_names_that_give_no_order_are_an_error(tmp_path, make, name):
    make(tmp_path / name)
    with pytest.raises(ucx.CheckpointError, match=f"give no order: '{name}'"):
        ucx.latest(tmp_path)
    with pytest.raises(ucx.CheckpointError, match="itself a checkpoint"):
        ucx.latest(tmp_path / name)


@pytest.mark.parametrize("name", ["step_10/model.pdopt", "epoch_1/checkpoint-5/ucx_manifest.json"])
def test_paddles_own_files_and_checkpoints_one_folder_down_are_an_error(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).touch()
    with pytest.raises(ucx.CheckpointError, match="give no order"):
        ucx.latest(tmp_path)


@pytest.mark.parametrize("link", ["disk", "disk/run", "disk/run/checkpoint-2"])
def test_a_link_to_storage_that_is_not_mounted_is_an_error(tmp_path, link):
    for step in 1, 2:
        save(tmp_path / "disk" / "run" / f"checkpoint-{step}")
    shutil.rmtree(tmp_path / link)
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(ucx.CheckpointError, match="broken link"):
        ucx.latest(tmp_path / "disk" / "run")


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EACCES])
@pytest.mark.parametrize("call", faults.READS)
@pytest.mark.parametrize("make", [save, upstream("nlp-base")])
def test_an_io_error_never_goes_back_a_checkpoint(tmp_path, make, call, code):
    save(tmp_path / "run" / "checkpoint-1")
    newest = make(tmp_path / "run" / "checkpoint-2")
    with (
        faults.failing(call, newest, code),
        pytest.raises(ucx.CheckpointError, match=r"reading failed|permission"),
    ):
        ucx.latest(tmp_path / "run")
    if code != errno.EACCES:
        with faults.failing(call, newest, code, times=2) as left:
            assert ucx.latest(tmp_path / "run") == newest
        assert left == []


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOTCONN, errno.EACCES])
@pytest.mark.parametrize("name", ["", "not yet made"])
def test_a_folder_that_cannot_be_examined_is_not_taken_for_empty(tmp_path, code, name):
    with (
        faults.failing("stat", tmp_path, code),
        pytest.raises(ucx.CheckpointError, match=r"reading failed|permission"),
    ):
        ucx.latest(tmp_path / name)


def test_an_unreadable_checkpoint_stops_the_search_only_if_it_may_be_the_newest(tmp_path):
    older, newer = save(tmp_path / "checkpoint-1"), save(tmp_path / "checkpoint-2")
    with faults.failing("open", older, errno.EACCES):
        assert ucx.latest(tmp_path) == newer
    save(older)
    with faults.failing("open", older, errno.EACCES), pytest.raises(ucx.CheckpointError, match="permission"):
        ucx.latest(tmp_path)


def test_a_lease_is_waited_for(tmp_path, monkeypatch):
    folder = save(tmp_path / "checkpoint-1")
    monkeypatch.setattr(failures, "RETRY_PAUSES", ())
    holding = (
        "import fcntl, signal, sys, time; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO]);"
        "file = open(sys.argv[1], 'r+'); fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK);"
        "print(flush=True); asked = signal.sigtimedwait([signal.SIGIO], 60);"
        "time.sleep(0.3); sys.exit(not asked)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", holding, folder / WEIGHTS], stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        assert ucx.latest(tmp_path) == folder
    assert server.returncode == 0


@pytest.mark.parametrize("removes", [shutil.rmtree, lambda folder: (folder / WEIGHTS).unlink()])
def test_a_checkpoint_that_is_rotated_during_the_search_is_no_damage(tmp_path, monkeypatch, caplog, removes):
    save(tmp_path / "checkpoint-1")
    doomed, check = save(tmp_path / "checkpoint-2"), verification.check_ranges

    def rotate_first(*arguments):
        monkeypatch.setattr(verification, "check_ranges", check)
        save(tmp_path / "checkpoint-3")
        removes(doomed)
        check(*arguments)

    monkeypatch.setattr(verification, "check_ranges", rotate_first)
    assert ucx.latest(tmp_path) == tmp_path / "checkpoint-3"
    assert not caplog.text


def test_a_checkpoint_without_its_optimizer_files_keeps_its_weights(tmp_path):
    folder, model = save(tmp_path / "checkpoint-1"), build(2)
    for path in folder.glob("optimizer*"):
        path.unlink()
    for resume in partial(ucx.latest, tmp_path), partial(ucx.resume, folder, model, adamw(model)):
        with pytest.raises(ucx.CheckpointError, match=r"optimizer-00001.* missing.*without an optimizer"):
            resume()
    ucx.resume(folder, model)
    assert_same(model.state_dict(), reference(folder))
    assert_same(ucx.load(folder), reference(folder))


def test_a_checkpoint_that_has_lost_its_manifest_is_incomplete(tmp_path):
    older, newer = save(tmp_path / "checkpoint-1"), save(tmp_path / "checkpoint-2")
    (newer / "ucx_manifest.json").unlink()
    assert ucx.latest(tmp_path) == older
    for read in ucx.load, partial(ucx.load_into, build(1)), partial(ucx.resume, model=build(1)):
        with pytest.raises(ucx.CheckpointError, match=r"incomplete.*paddle-ucx accept"):
            read(newer)
    with pytest.raises(ucx.CheckpointError, match="incomplete"):
        ucx.load(newer / WEIGHTS)
    assert ucx.latest(save(newer).parent) == newer


@pytest.mark.parametrize("missing", ["model_state/0_0.distcp", "model_state/0.metadata"])
def test_a_flex_checkpoint_needs_its_metadata_and_the_files_that_it_names(tmp_path, missing):
    folder = upstream("pf-default")(tmp_path / "checkpoint-1")
    require_finished(folder, weights_only=True)
    shutil.copy(folder / "model_state" / "0_0.distcp", folder / "model_state" / "7_0.distcp")
    (folder / missing).unlink()
    with pytest.raises(ucx.CheckpointError, match=r"0_0\.distcp: the file is missing|no metadata"):
        require_finished(folder, weights_only=True)


def test_rng_save_never_damages_a_committed_checkpoint(tmp_path):
    ucx.save(path := tmp_path / "checkpoint-1", paddle.nn.Linear(2, 2))
    for _ in range(2):
        assert ucx.rng.save(path) == path / "ucx_rng_0.json"
    paddle.rand([2])
    with pytest.raises(ucx.RngError, match="belongs to a committed checkpoint"):
        ucx.rng.save(path)
    assert ucx.latest(tmp_path) == path
