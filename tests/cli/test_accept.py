import json
import os
import shutil

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import manifest
from paddle_ucx.cli import main
from tests.samples import DATA, UPSTREAM, assert_same, noise, reference, write_file
from tests.state.jobs import adamw, build, train

WEIGHTS = "model-00001-of-00001.safetensors"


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
    write_file(folder / WEIGHTS, edited)
    (folder / "my notes.txt").touch()
    model = build(2)
    with pytest.raises(ucx.CheckpointError, match="paddle-ucx accept"):
        ucx.resume(folder, model)
    assert accept(folder, capsys) == {"path": str(folder), "added": [], "removed": [], "changed": [WEIGHTS]}
    ucx.resume(ucx.latest(folder.parent), model, adamw(model))
    assert_same(model.state_dict(), edited)


def test_a_lost_manifest_is_made_anew_and_the_order_kept(folder, capsys):
    (folder / "ucx_manifest.json").unlink()
    assert WEIGHTS in accept(folder, capsys)["added"]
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
        (lambda folder: os.truncate(folder / WEIGHTS, 700), "truncated"),
        (lambda folder: (folder / WEIGHTS).unlink(), "no weights"),
        (lambda folder: (folder / "ucx_unfinished").touch(), "has not finished"),
    ],
)
def test_damage_is_not_accepted(folder, capsys, damage, cause):
    before = (folder / "ucx_manifest.json").read_bytes()
    damage(folder)
    assert main(["accept", str(folder)]) == 2
    assert cause in capsys.readouterr().err
    assert (folder / "ucx_manifest.json").read_bytes() == before


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(DATA / "training" / "tensor-parallel-v2", tmp_path / "c")


def test_shards_may_go_only_with_their_whole_part(sharded, capsys):
    for rank, status in (1, 2), (0, 0):
        (sharded / f"optimizer.rank0000{rank}.safetensors").unlink()
        assert main(["accept", str(sharded)]) == status
    assert list(manifest.read(sharded).parts) == ["model"]


def test_the_loss_of_the_table_of_shards_is_told(sharded, capsys):
    (sharded / "ucx_manifest.json").unlink()
    assert main(["accept", str(sharded)]) == 0
    assert "saved parallel layout" in capsys.readouterr().out


def test_weights_that_were_saved_beside_shards_are_not_ignored(sharded):
    write_file(sharded / "model.safetensors", {"a": noise(2)})
    with pytest.raises(ucx.CheckpointError, match="added after"):
        ucx.load(sharded)


def test_a_folder_that_we_did_not_save_is_left_alone(tmp_path):
    folder = shutil.copytree(UPSTREAM / "nlp-base", tmp_path / "c")
    assert main(["accept", str(folder)]) == 2
    assert not (folder / "ucx_manifest.json").exists()
