import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

import paddle_ucx as ucx
from tests.samples import STOCK
from tests.training.jobs import adamw, build, flip_bit, train


def save(folder):
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    ucx.save(folder, model, optimizer)
    return folder


def stock(name):
    return lambda folder: shutil.copytree(STOCK / name, folder)


def test_the_highest_step_counts_and_other_names_do_not(tmp_path):
    assert ucx.latest(tmp_path) is None
    assert ucx.latest(tmp_path / "not yet made") is None
    for name in "checkpoint-10", "checkpoint-9", "checkpoint-11.bak", "best":
        save(tmp_path / name)
    assert ucx.latest(str(tmp_path)) == tmp_path / "checkpoint-10"


@pytest.mark.parametrize(
    "make", [save, *map(stock, ["nlp-base", "nlp2-tp", "nlp2-sh1", "pf-base", "pf2-dp"])]
)
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_checkpoint_with_any_file_missing_or_cut_short_is_passed_over(tmp_path, caplog, make, damage):
    older, newer = save(tmp_path / "checkpoint-1"), make(tmp_path / "checkpoint-2")
    assert ucx.latest(tmp_path) == newer
    for path in sorted(newer.iterdir()):
        if path.name == "config.json" or (path.name, damage) == ("ucx_manifest.json", os.unlink):
            continue
        content = path.read_bytes()
        damage(path)
        caplog.clear()
        assert ucx.latest(tmp_path, checksums=False) == older, path.name
        assert f"Passing over {newer}" in caplog.text
        path.write_bytes(content)


def test_a_flipped_bit_is_passed_over_unless_checksums_are_off(tmp_path):
    older, newer = save(tmp_path / "checkpoint-1"), save(tmp_path / "checkpoint-2")
    shard = newer / "optimizer-00001-of-00001.safetensors"
    flip_bit(shard, 8 * shard.stat().st_size - 1)
    assert ucx.latest(tmp_path) == older
    assert ucx.latest(tmp_path, checksums=False) == newer


def test_a_stock_checkpoint_needs_no_optimizer_only_if_its_arguments_say_so(tmp_path):
    folder = stock("nlp-base")(tmp_path / "checkpoint-3")
    for path in *folder.glob("optimizer*"), folder / "scheduler.pdparams":
        path.unlink()
    for meant in False, True:
        (folder / "training_args.bin").write_bytes(
            pickle.dumps({"fp16": True, "ignore_save_lr_and_optim": meant})
        )
        assert ucx.latest(tmp_path) == (folder if meant else None)


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    save(tmp_path / "checkpoint-1")
    path = save(tmp_path / "checkpoint-2") / "ucx_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(ucx.CheckpointError, match="Upgrade paddle-ucx"):
        ucx.latest(tmp_path)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize("reader", [(os, "preadv"), (Path, "read_bytes")])
def test_a_checkpoint_that_merely_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch, code, reader):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    save(tmp_path / "checkpoint-1")
    monkeypatch.setattr(*reader, fail)
    with pytest.raises(ucx.CheckpointError, match=r"(?i)stale|permission"):
        ucx.latest(tmp_path)
