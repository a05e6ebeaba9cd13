"""Which checkpoint is the newest after a rollback."""

import json
import os
import shutil

import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from paddle_ucx.storage.names import MANIFEST
from tests.samples import UPSTREAM
from tests.state.jobs import adamw, build, flip_bit

WEIGHTS = "model-00001-of-00001.safetensors"


def run(output, *steps, start=None):
    model = build(1)
    optimizer = adamw(model)
    if start:
        ucx.resume(output / f"checkpoint-{start}", model, optimizer)
    for step in steps:
        ucx.save(output / f"checkpoint-{step}", model, optimizer)


def newest(output):
    return int(ucx.latest(output).name.removeprefix("checkpoint-"))


def damage_weights(output, step):
    flip_bit(output / f"checkpoint-{step}" / WEIGHTS, 3000)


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
    "damage", [damage_weights, lambda output, step: (output / f"checkpoint-{step}" / MANIFEST).unlink()]
)
def test_damage_goes_back_within_that_run(tmp_path, damage):
    run(tmp_path, 2, 4, 6, 8)
    run(tmp_path, 7, start=2)
    damage(tmp_path, 7)
    assert newest(tmp_path) == 2
    damage_weights(tmp_path, 2)
    with pytest.raises(ucx.CheckpointError, match="A rollback has abandoned 'checkpoint-8'"):
        ucx.latest(tmp_path)


def test_damage_does_not_bring_back_a_replaced_checkpoint_that_a_kill_has_left(tmp_path):
    run(tmp_path, 2, 4)
    shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "copy")
    run(tmp_path, 4, start=2)
    (tmp_path / "copy").rename(tmp_path / ".ucx-previous.checkpoint-4")
    damage_weights(tmp_path, 4)
    assert newest(tmp_path) == 2


def test_a_rollback_can_be_undone(tmp_path):
    run(tmp_path, 2, 4, 6)
    run(tmp_path, 3, start=2)
    run(tmp_path, 8, start=6)
    assert newest(tmp_path) == 8
    damage_weights(tmp_path, 8)
    assert newest(tmp_path) == 6


@pytest.mark.parametrize(
    "sample", [UPSTREAM / "nlp-base", UPSTREAM.parent / "training" / "v1" / "checkpoint-3"]
)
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
    path = tmp_path / "checkpoint-3" / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), encoding="utf-16")
    assert manifest.read_commit(path.parent).sequence == 3


def test_the_stored_sample_of_a_rollback_keeps_its_order():
    output = UPSTREAM.parent / "training" / "rollback"
    assert newest(output) == 2
    assert manifest.ROLLBACK_FORMAT.read(output / "checkpoint-2" / manifest.ROLLBACK)["sequence"] == 3
    model = build(2)
    assert ucx.resume(output / "checkpoint-2", model, adamw(model)) == {"step": 2}
