"""Which checkpoint is the newest after a rollback, and which may be rotated away."""

import errno
import json
import os
import shutil
from contextlib import closing

import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.commit import Transaction
from paddle_ucx.training import retention
from tests import faults
from tests.samples import STOCK
from tests.training.jobs import adamw, build, flip_bit

SHARD = "model-00001-of-00001.safetensors"


def run(output, *steps, start=None):
    model = build(1)
    optimizer = adamw(model)
    if start:
        ucx.resume(output / f"checkpoint-{start}", model, optimizer)
    for step in steps:
        ucx.save(output / f"checkpoint-{step}", model, optimizer)


def newest(output):
    return int(ucx.latest(output).name.removeprefix("checkpoint-"))


def spoil(output, step):
    flip_bit(output / f"checkpoint-{step}" / SHARD, 3000)


def test_the_run_that_saved_last_continues_whatever_the_clocks_say(tmp_path, caplog):
    run(tmp_path, 2, 4, 6, 8)
    run(tmp_path, 4, start=2)
    for path in tmp_path / "checkpoint-4", *(tmp_path / "checkpoint-4").iterdir():
        os.utime(path, (0, 0))
    assert newest(tmp_path) == 4
    assert "'checkpoint-8', 'checkpoint-6', of a run that was rolled back" in caplog.text
    assert newest(shutil.copytree(tmp_path, tmp_path / "copy")) == 4
    run(tmp_path, 6, start=4)
    assert newest(tmp_path) == 6


@pytest.mark.parametrize(
    "damage", [spoil, lambda output, step: (output / f"checkpoint-{step}" / manifest.NAME).unlink()]
)
def test_damage_goes_back_within_that_run(tmp_path, damage):
    run(tmp_path, 2, 4, 6, 8)
    run(tmp_path, 7, start=2)
    damage(tmp_path, 7)
    assert newest(tmp_path) == 2
    spoil(tmp_path, 2)
    with pytest.raises(ucx.CheckpointError, match="A rollback has abandoned 'checkpoint-8'"):
        ucx.latest(tmp_path)


def test_nor_does_it_go_to_the_replaced_checkpoint_that_a_kill_has_left(tmp_path):
    run(tmp_path, 2, 4)
    shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "copy")
    run(tmp_path, 4, start=2)
    (tmp_path / "copy").rename(tmp_path / ".ucx-previous.checkpoint-4")
    spoil(tmp_path, 4)
    assert newest(tmp_path) == 2


def test_a_rollback_can_be_undone(tmp_path):
    run(tmp_path, 2, 4, 6)
    run(tmp_path, 3, start=2)
    run(tmp_path, 8, start=6)
    assert newest(tmp_path) == 8
    spoil(tmp_path, 8)
    assert newest(tmp_path) == 6


@pytest.mark.parametrize("sample", [STOCK / "nlp-base", STOCK.parent / "training" / "v1" / "checkpoint-3"])
def test_checkpoints_without_a_sequence_number_take_part(tmp_path, sample):
    shutil.copytree(sample, tmp_path / "checkpoint-50")
    run(tmp_path, 10)
    assert newest(tmp_path) == 10
    shutil.copytree(sample, tmp_path / "checkpoint-20")
    assert newest(tmp_path) == 20


def test_a_checkpoint_that_is_copied_in_is_not_taken_for_abandoned(tmp_path):
    run(tmp_path / "here", 1, 2, 3)
    run(tmp_path / "there", 50)
    shutil.copytree(tmp_path / "there" / "checkpoint-50", tmp_path / "here" / "checkpoint-50")
    assert newest(tmp_path / "here") == 50


def test_the_order_outlasts_an_editor(tmp_path):
    run(tmp_path, 1, 2, 3)
    path = tmp_path / "checkpoint-3" / manifest.NAME
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), encoding="utf-16")
    assert manifest.read_commit(path.parent).sequence == 3


def test_the_stored_sample_of_a_rollback_keeps_its_order():
    output = STOCK.parent / "training" / "rollback"
    assert newest(output) == 2
    assert manifest.ROLLBACK_FORMAT.read(output / "checkpoint-2" / manifest.ROLLBACK)["sequence"] == 3
    model = build(2)
    assert ucx.resume(output / "checkpoint-2", model, adamw(model)) == {"step": 2}


def plan(output, step, best=None, has_rolled_back=False):
    lists = retention.plan(
        output / f"checkpoint-{step}", best and output / f"checkpoint-{best}", has_rolled_back
    )
    return [[int(folder.name.removeprefix("checkpoint-")) for folder in folders] for folders in lists]


def test_rotation_keeps_the_newest_and_the_best_and_takes_incomplete_ones_first(tmp_path):
    run(tmp_path, 1, 2, 3, 4, 5)
    (tmp_path / "checkpoint-4" / SHARD).unlink()
    assert plan(tmp_path, 5, best=1) == [[1, 5], [3, 2, 4]]


def test_rotation_leaves_what_is_not_its_own_or_cannot_be_examined(tmp_path):
    run(tmp_path, 1, 2, 3, 4, 5)
    for name in "checkpoint-best", "checkpoint-1-old", "checkpoint-01", "elsewhere":
        shutil.copytree(tmp_path / "checkpoint-1", tmp_path / name)
    (tmp_path / "checkpoint-0").symlink_to("elsewhere")
    (tmp_path / "checkpoint-2").chmod(0o555)
    (tmp_path / "checkpoint-3" / SHARD).chmod(0o444)
    with faults.failing("open", tmp_path / "checkpoint-4", errno.EIO):
        run(tmp_path, 6)
        assert plan(tmp_path, 6) == [[6], [5, 1]]
    assert newest(tmp_path) == 6


def test_later_checkpoints_are_rotated_only_after_a_rollback(tmp_path):
    run(tmp_path, 1, 5000)
    run(tmp_path, 2)
    assert plan(tmp_path, 2) == [[2], [1]]
    assert plan(tmp_path, 2, has_rolled_back=True) == [[2], [1, 5000]]


@pytest.mark.parametrize(
    ("finite", "kept"),
    [
        ([True, True, False, False], [2, 4]),
        ([True, None, None, False], [1, 2, 3, 4]),
        ([True, False, True, True], [4]),
    ],
)
def test_the_last_finite_checkpoint_stays(tmp_path, finite, kept):
    for step, is_finite in enumerate(finite, 1):
        with closing(Transaction(tmp_path / f"checkpoint-{step}")) as transaction:
            (transaction.stage(overwrite=False) / "model_state.pdparams").write_bytes(b".")
            transaction.commit({}, finite=is_finite)
    assert plan(tmp_path, 4)[0] == kept
