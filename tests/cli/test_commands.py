import json
import os
import shutil
import subprocess
import sys

import pytest

from paddle_ucx.cli import main
from tests.flex_samples import FLEX, commit
from tests.processes import environment, python
from tests.samples import DATA, UPSTREAM, noise, write_checkpoint, write_file


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return command


@pytest.fixture
def truncated(tmp_path):
    folder = shutil.copytree(UPSTREAM / "nlp2-tp", tmp_path / "truncated")
    os.truncate(folder / "optimizer-00002-of-00002.safetensors", 9000)
    return folder


@pytest.mark.parametrize(
    "name", [folder.name for folder in sorted(UPSTREAM.iterdir()) if folder.name != "pf-default"]
)
def test_upstream_checkpoints_verify_without_warnings(run, name):
    result = run("verify", "--json", UPSTREAM / name)
    assert result["ok"]
    assert len(result["parts"]) == len(list((UPSTREAM / name).glob("*.index.json")))
    assert all(part == {"ok": True, "warnings": []} for part in result["parts"].values())


def test_verify_says_what_it_did_not_check(run):
    assert "Tensor values were not checked" in run("verify", UPSTREAM / "nlp-base")


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_damage_is_status_1_and_names_the_file(run, truncated, command):
    text = run(command, truncated, status=1)
    assert "15 tensors" in text
    assert "optimizer-00002-of-00002.safetensors: the file is truncated" in text
    error = run(command, "--json", truncated, status=1)["parts"]["optimizer"]["error"]
    assert error["subject"] == str(truncated / "optimizer-00002-of-00002.safetensors")
    run(command, truncated, "--part", "model")


def test_missing_parts_are_noticed(run, tmp_path):
    folder = shutil.copytree(UPSTREAM / "nlp-bf16h", tmp_path / "copy")
    for prefix, status, text in ("master", 0, "announces master weights"), ("model", 1, "no model weights"):
        for file in folder.glob(f"{prefix}*"):
            file.unlink()
        assert text in run("verify", folder, status=status)


def test_output_that_cannot_be_written_is_not_damage():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "paddle_ucx", "verify", UPSTREAM / "nlp-base"]
        assert subprocess.run(command, stdout=full, env=environment(), timeout=60).returncode == 2


def test_files_without_their_index_are_damage(run, truncated):
    (truncated / "optimizer.safetensors.index.json").unlink()
    assert "the index is missing" in run("verify", truncated, status=1)


@pytest.mark.parametrize("command", ["verify", "inspect", "bench"])
def test_no_checkpoint_is_status_2(run, command, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert "PyTorch archive" in run(command, tmp_path, status=2)
    assert "no such file" in run(command, "--json", UPSTREAM / "typo", status=2)["error"]["cause"]


def test_a_flex_checkpoint(run, tmp_path):
    folder = shutil.copytree(FLEX / "pf2-sharding", tmp_path / "copy")
    parts = run("inspect", "--json", folder)["parts"]
    assert [len(part["files"]) for part in parts.values()] == [2, 2, 2]
    assert parts["model"]["tensors"]["lm_head.weight"]["shape"] == [64, 16]
    assert run("bench", "--json", "--threads=1", folder)["bytes"] == parts["model"]["bytes"]
    assert list(run("verify", "--json", folder / "optimizer_state")["parts"]) == ["optimizer"]
    os.truncate(folder / "optimizer_state" / "1_0.distcp", 9000)
    assert "optimizer: DAMAGED" in run("verify", folder, status=1)


def test_a_committed_flex_checkpoint_and_an_edit_of_it(run, tmp_path):
    folder = shutil.copytree(FLEX / "pf2-sharding", tmp_path / "copy")
    commit(folder)
    assert "checksums of 9 files match" in run("verify", folder)
    assert "checksums of 2 files match" in run("verify", folder / "model_state")
    os.truncate(folder / "model_state" / "1_0.distcp", 9000)
    assert "truncated" in run("verify", folder / "model_state", status=1)
    assert "truncated" in run("accept", folder, status=2)


def test_pickles(run):
    folder = DATA / "pickles" / "paddle-2.6.2"
    assert list(run("verify", "--json", folder / "optimizer.pdopt")["parts"]) == [
        "optimizer",
        "master_weights",
    ]
    assert "6 tensors of float32" in run("inspect", folder / "protocol2.pdparams")
    assert run("bench", "--json", "--threads=1", folder / "protocol2.pdparams")["bytes"] > 0


def test_files_that_cannot_be_merged_are_verified_one_by_one(run, tmp_path):
    for rank in "tp00", "tp01":
        write_file(tmp_path / f"optimizer.{rank}.safetensors", {"w/moment1_0": noise(2)})
    assert list(run("verify", "--json", tmp_path, "--part", "optimizer")["parts"]) == [
        "optimizer.tp00",
        "optimizer.tp01",
    ]


def test_inspect_shows_tensors_as_they_load(run):
    parts = run("inspect", "--json", UPSTREAM / "nlp2-O2")["parts"]
    assert parts["optimizer"]["tensors"]["lm_head.weight/moment1_0"] == {
        "shape": [32, 64],
        "dtype": "float32",
        "stored_dtype": "I8",
        "quantisation": "O2",
        "bytes": 2048,
        "file": "optimizer-00001-of-00001.safetensors",
    }
    text = run("inspect", "--tensors", UPSTREAM / "pf-bf16h")
    assert "model: 12 tensors, 10.5 kB in 1 file\n  12 tensors of bfloat16\n  PyTorch's layout" in text
    assert ["lm_head.weight", "bfloat16", "[64,", "16]"] in map(str.split, text.splitlines())


def test_keys_stay_text(run, tmp_path):
    key = '权重"\n\x1b[2J'
    path = write_file(tmp_path / "w", {key: noise(1)})
    assert '权重"\\n\\x1b[2J' in run("inspect", "--tensors", path)
    assert list(run("inspect", "--json", path)["parts"]["model"]["tensors"]) == [key]


def test_bench_tries_each_count_and_names_the_best(run, tmp_path):
    write_checkpoint(tmp_path, {"a": noise(1000, 1000)}, {"b": noise(1000, 1000)})
    result = run("bench", "--json", tmp_path, "--threads", "4,1", "--max-mb", 6)
    speeds = result["bytes_per_second"]
    assert (list(speeds), result["bytes"], result["cache"]) == (["default", "1", "4"], 6_000_000, "cold")
    assert result["best_threads"] == (1 if speeds["1"] >= 0.95 * speeds["4"] else 4)
    assert "Best thread count: 2" in run("bench", tmp_path, "--warm", "--threads", "2")


@pytest.mark.parametrize(
    ("command", "unused"), [("inspect", "numpy"), ("verify", "numpy"), ("bench", "paddle")]
)
def test_commands_do_not_import_paddle(command, unused):
    log = python("-X", "importtime", "-m", "paddle_ucx", command, UPSTREAM / "nlp-base").stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "paddle_ucx.cli" in imported
    assert not {"paddle", unused} & imported
