import json
import os
import shutil

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.cli import main
from tests.samples import STOCK, assert_same, noise, reference, write_file
from tests.training.jobs import adamw, build, train

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture
def folder(tmp_path):
    """The newest, after a rollback."""
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    for step in 9, 2:
        ucx.save(tmp_path / f"checkpoint-{step}", model, optimizer)
    return tmp_path / "checkpoint-2"


def accept(folder, capsys):
    assert main(["accept", "--json", str(folder)]) == 0
    return json.loads(capsys.readouterr().out)


def test_an_edit_is_refused_until_it_is_accepted(folder, capsys):
    edited = reference(folder) | {"0.bias": noise(8)}
    write_file(folder / SHARD, edited)
    (folder / "my notes.txt").touch()
    model = build(2)
    with pytest.raises(ucx.CheckpointError, match="paddle-ucx accept"):
        ucx.resume(folder, model)
    assert accept(folder, capsys) == {"path": str(folder), "added": [], "removed": [], "changed": [SHARD]}
    ucx.resume(ucx.latest(folder.parent), model, adamw(model))
    assert_same(model.state_dict(), edited)


def test_a_lost_manifest_is_made_anew_and_the_order_kept(folder, capsys):
    (folder / "ucx_manifest.json").unlink()
    assert SHARD in accept(folder, capsys)["added"]
    assert ucx.latest(folder.parent) == folder


def test_a_checkpoint_can_be_cut_down_to_its_weights(folder, capsys):
    for path in folder.glob("optimizer*"):
        path.unlink()
    assert len(accept(folder, capsys)["removed"]) == 2
    assert main(["verify", str(folder)]) == 0


def test_a_part_that_was_added_later_is_read_only_once_it_is_accepted(folder, capsys):
    write_file(folder / "peft_model.safetensors", {"a": noise(2)})
    with pytest.raises(ucx.CheckpointError, match="added after"):
        ucx.load(folder, "peft_model")
    assert accept(folder, capsys)["added"] == ["peft_model.safetensors"]
    assert isinstance(ucx.load(folder, "peft_model")["a"], paddle.Tensor)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: os.truncate(folder / SHARD, 700), "truncated"),
        (lambda folder: (folder / SHARD).unlink(), "no weights"),
        (lambda folder: (folder / "ucx_unfinished").touch(), "has not finished"),
    ],
)
def test_damage_is_no_edit(folder, capsys, damage, cause):
    before = (folder / "ucx_manifest.json").read_bytes()
    damage(folder)
    assert main(["accept", str(folder)]) == 2
    assert cause in capsys.readouterr().err
    assert (folder / "ucx_manifest.json").read_bytes() == before


def test_a_folder_that_we_did_not_save_is_left_alone(tmp_path):
    folder = shutil.copytree(STOCK / "nlp-base", tmp_path / "c")
    assert main(["accept", str(folder)]) == 2
    assert not (folder / "ucx_manifest.json").exists()
